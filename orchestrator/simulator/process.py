"""A stand-in for a worker's operating system process, which can be killed or frozen."""

from collections.abc import Callable
from typing import Any

from orchestrator.simulator.clock import Clock, Timer


class SimulatedProcess:
    """The gate that all the work of a worker's threads goes through."""

    def __init__(self, clock: Clock) -> None:
        self.is_dead = False
        self.is_frozen = False
        self._clock = clock
        self._deferred: list[tuple[Callable[..., object], tuple[Any, ...]]] = []

    def run(self, action: Callable[..., object], *arguments: Any) -> None:
        """Runs an action now. A frozen process defers it until `thaw`, and a dead one drops it."""
        if self.is_dead:
            return
        if self.is_frozen:
            self._deferred.append((action, arguments))
        else:
            action(*arguments)

    def after(self, delay_s: float, action: Callable[..., object], *arguments: Any) -> Timer:
        return self._clock.at(self._clock.now + delay_s, self.run, action, *arguments)

    def thaw(self) -> None:
        """Unfreezes the process, and runs the deferred actions in order."""
        deferred = self._deferred
        self._deferred = []
        self.is_frozen = False
        for action, arguments in deferred:
            self.run(action, *arguments)
