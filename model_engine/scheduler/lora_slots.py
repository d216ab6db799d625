"""Decides which LoRA adapters are on the device, in its `max_loras` slots."""

from baton.messages import LoraWeights
from model_engine.request import EngineRequest
from model_engine.step_plan import NO_LORA


class LoraSlots:
    """An LRU cache of adapters. One keeps its slot while a request in the batch uses it.

    Steps run in order, so a slot can be refilled while the last steps that read it are in flight.
    """

    def __init__(self, num_slots: int = 0) -> None:
        self._num_users = [0] * num_slots
        self._slots: dict[bytes, int] = {}  # by digest, the least recently acquired first
        self._loads: dict[int, LoraWeights] = {}  # by slot

    def has_slot_for(self, request: EngineRequest) -> bool:
        lora = request.tokenized.lora
        return lora is None or lora.digest in self._slots or 0 in self._num_users

    def acquire(self, request: EngineRequest) -> None:
        """Sets a request's `lora_slot`, and queues a load if its adapter is not on the device."""
        lora = request.tokenized.lora
        if lora is None:
            return
        slot = self._slots.pop(lora.digest, None)
        if slot is None:
            slot = len(self._slots) if len(self._slots) < len(self._num_users) else self._evict()
            self._loads[slot] = lora
        self._slots[lora.digest] = slot
        self._num_users[slot] += 1
        request.lora_slot = slot

    def release(self, request: EngineRequest) -> None:
        if request.lora_slot != NO_LORA:
            self._num_users[request.lora_slot] -= 1
            request.lora_slot = NO_LORA

    def take_loads(self) -> tuple[tuple[int, LoraWeights], ...]:
        """Returns the slots that the next step must fill first, and forgets them."""
        loads = self._loads
        self._loads = {}
        return tuple(loads.items())

    def _evict(self) -> int:
        """Forgets the least recently acquired adapter that is not in use, and returns its slot."""
        unused = (digest for digest, slot in self._slots.items() if not self._num_users[slot])
        return self._slots.pop(next(unused))
