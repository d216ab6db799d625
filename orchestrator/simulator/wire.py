"""One direction of the connection between the orchestrator and a worker."""

from collections.abc import Callable

from orchestrator.simulator.clock import Clock


class Wire:
    """Messages keep their order, and those that are on their way are lost when it closes."""

    def __init__(self, clock: Clock, delay_s: Callable[[], float], deliver: Callable[[bytes], None]) -> None:
        self.is_closed = False
        self.empty_at = 0.0
        self._clock, self._delay_s, self._deliver = clock, delay_s, deliver

    def send(self, message: bytes) -> None:
        self.empty_at = max(self.empty_at, self._clock.now + self._delay_s())
        self._clock.at(self.empty_at, self._arrive, message)

    def stall(self, duration_s: float) -> None:
        self.empty_at = max(self.empty_at, self._clock.now + duration_s)

    def _arrive(self, message: bytes) -> None:
        if not self.is_closed:
            self._deliver(message)
