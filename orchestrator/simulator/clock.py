"""The simulator's clock and event queue. Time jumps from one event to the next."""

import heapq
from collections.abc import Callable
from itertools import count
from typing import Any


class Timer:
    """An action that the clock will run, and the handle by which it is cancelled."""

    __slots__ = ("action", "arguments", "is_poll", "is_spent")

    def __init__(
        self, action: Callable[..., object], arguments: tuple[Any, ...], is_poll: bool
    ) -> None:
        self.action = action
        self.arguments = arguments
        self.is_poll = is_poll
        self.is_spent = False  # it has run, or was cancelled


class OutOfEventsError(Exception):
    """The simulation has run more events than it was allowed."""


class Clock:
    """A fake clock that runs timers in order of time. Calling it returns the time.

    Timers that are due at the same time run in the order that they were set.
    """

    def __init__(self, max_events: float = float("inf")) -> None:
        self.now = 0.0
        self.num_events = 0
        self._max_events = max_events
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = count()
        self._num_pending = 0  # timers that have yet to run, not counting polls

    def __call__(self) -> float:
        return self.now

    def at(self, time: float, action: Callable[..., object], *arguments: Any) -> Timer:
        self._num_pending += 1
        timer = Timer(action, arguments, is_poll=False)
        heapq.heappush(self._timers, (time, next(self._order), timer))
        return timer

    def after(self, delay_s: float, action: Callable[..., object], *arguments: Any) -> Timer:
        return self.at(self.now + delay_s, action, *arguments)

    def poll_after(self, delay_s: float, action: Callable[..., object], *arguments: Any) -> Timer:
        """Sets a timer for a periodic check, which `run_until_quiet` does not wait for."""
        timer = Timer(action, arguments, is_poll=True)
        heapq.heappush(self._timers, (self.now + delay_s, next(self._order), timer))
        return timer

    def cancel(self, timer: Timer | None) -> None:
        if timer and not timer.is_spent:
            timer.is_spent = True
            self._num_pending -= not timer.is_poll

    def run_for(self, duration_s: float) -> None:
        end = self.now + duration_s
        while self._timers and self._timers[0][0] <= end:
            self._run_next()
        self.now = end

    def run_until_quiet(self) -> None:
        """Runs timers until only polls are left."""
        while self._num_pending:
            self._run_next()

    def skip(self, duration_s: float) -> None:
        """Moves the time on without running anything. What was due meanwhile runs once, late."""
        self.now += duration_s

    def _run_next(self) -> None:
        time, _, timer = heapq.heappop(self._timers)
        if timer.is_spent:
            return
        self.cancel(timer)
        if time > self.now:
            self.now = time
        self.num_events += 1
        if self.num_events > self._max_events:
            raise OutOfEventsError(f"the cluster is still busy after {self._max_events:g} events")
        timer.action(*timer.arguments)
