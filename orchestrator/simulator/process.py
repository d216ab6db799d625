"""What an operating system can do to a worker."""

from collections.abc import Callable
from typing import Any

from orchestrator.simulator.clock import Clock, Timer


class SimulatedProcess:
    """Everything that a worker's threads do goes through `run`."""

    def __init__(self, clock: Clock) -> None:
        self.is_dead = False
        self.is_frozen = False
        self._clock = clock
        self._held_up: list[tuple[Callable[..., object], tuple[Any, ...]]] = []

    def run(self, action: Callable[..., object], *arguments: Any) -> None:
        if self.is_dead:
            return
        if self.is_frozen:
            self._held_up.append((action, arguments))
        else:
            action(*arguments)

    def after(self, delay_s: float, action: Callable[..., object], *arguments: Any) -> Timer:
        return self._clock.at(self._clock.now + delay_s, self.run, action, *arguments)

    def thaw(self) -> None:
        held_up = self._held_up
        self._held_up = []
        self.is_frozen = False
        for action, arguments in held_up:
            self.run(action, *arguments)
