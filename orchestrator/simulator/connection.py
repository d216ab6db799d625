"""One direction of the connection between the orchestrator and a worker."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from orchestrator.simulator.clock import Clock

Message = TypeVar("Message")
Codec = tuple[Callable[[Message], Any], Callable[[Any], Message]]


class SimulatedConnection(Generic[Message]):
    """Messages keep their order, and those that are on their way are lost when it closes."""

    def __init__(
        self,
        clock: Clock,
        delay_s: Callable[[], float],
        deliver: Callable[[Message], None],
        codec: Codec[Message] | None,
    ) -> None:
        self.is_closed = False
        self.empty_at = 0.0
        self._clock = clock
        self._delay_s = delay_s
        self._deliver = deliver
        self._codec = codec

    def send(self, message: Message) -> None:
        self.empty_at = max(self.empty_at, self._clock.now + self._delay_s())
        self._clock.at(
            self.empty_at, self._arrive, self._codec[0](message) if self._codec else message
        )

    def stall(self, duration_s: float) -> None:
        self.empty_at = max(self.empty_at, self._clock.now + duration_s)

    def _arrive(self, data: Any) -> None:
        if not self.is_closed:
            self._deliver(self._codec[1](data) if self._codec else data)
