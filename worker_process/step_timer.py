"""Measures the duration and size of each engine step, for the metrics."""

from collections import deque
from collections.abc import Callable

from baton.messages import IterationStats
from model_engine.scheduler.scheduler import Scheduler
from model_engine.step_plan import StepPlan


class StepTimer:
    """A timer for the steps in flight, which end in the order that they were launched."""

    def __init__(self, scheduler: Scheduler, clock: Callable[[], float]) -> None:
        self._scheduler = scheduler
        self._clock = clock
        self._launched: deque[tuple[float, StepPlan]] = deque()
        self._last_end = clock()

    def on_launch(self, plan: StepPlan) -> None:
        self._launched.append((self._clock(), plan))

    def on_end(self) -> IterationStats:
        """Returns the stats of the oldest step in flight, which has just ended."""
        launched_at, plan = self._launched.popleft()
        now = self._clock()
        limits = self._scheduler.limits
        began_at = max(launched_at, self._last_end)  # it may have waited behind another step
        self._last_end = now
        num_tokens = sum([len(chunk.token_ids) for chunk in plan.chunks])
        num_sequences = sum([not chunk.is_draft for chunk in plan.chunks])
        return IterationStats(
            seconds=now - began_at,
            num_sequences=num_sequences,
            num_tokens=num_tokens,
            max_batch_size=limits.batch_size,
            max_num_tokens=limits.num_tokens,
        )
