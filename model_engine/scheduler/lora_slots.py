"""Decides which adapters are on the device. One keeps its slot while a request in the batch uses it."""

from baton.messages import LoraWeights
from model_engine.request import EngineRequest
from model_engine.step_plan import NO_LORA


class LoraSlots:
    """Steps run in order, so a slot can be filled again while the last steps that read it are in flight."""

    def __init__(self, num_slots: int = 0) -> None:
        self._users = [0] * num_slots
        self._slots: dict[bytes, int] = {}  # by digest, the least recently taken first
        self._loads: dict[int, LoraWeights] = {}

    def has_room_for(self, request: EngineRequest) -> bool:
        lora = request.tokenized.lora
        return lora is None or lora.digest in self._slots or 0 in self._users

    def take(self, request: EngineRequest) -> None:
        if (lora := request.tokenized.lora) is None:
            return
        if (slot := self._slots.pop(lora.digest, None)) is None:
            slot = len(self._slots) if len(self._slots) < len(self._users) else self._evict()
            self._loads[slot] = lora
        self._slots[lora.digest] = request.lora_slot = slot
        self._users[slot] += 1

    def release(self, request: EngineRequest) -> None:
        if request.lora_slot != NO_LORA:
            self._users[request.lora_slot] -= 1
            request.lora_slot = NO_LORA

    def take_loads(self) -> tuple[tuple[int, LoraWeights], ...]:
        """For the next step."""
        loads = self._loads
        self._loads = {}
        return tuple(loads.items())

    def _evict(self) -> int:
        return self._slots.pop(
            next(digest for digest, slot in self._slots.items() if not self._users[slot])
        )
