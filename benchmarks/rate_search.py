"""The search for the highest request rate that a server sustains.

The caller runs the trials one at a time, so that several servers' searches can take turns.
"""

from dataclasses import dataclass, field

MAX_RATES = 6


@dataclass
class RateSearch:
    """One server's search, which ends when a rate that passes is next to one that fails.

    It walks up or down from `start` by factors of `step`, and gives up after `max_rates` rates. A
    rate passes if most of its `repeats` trials do, so the search moves on as soon as that is
    certain.
    """

    start: float
    step: float
    repeats: int
    max_rates: int = MAX_RATES
    _trials: dict[int, list[bool]] = field(default_factory=dict)  # whether each passed, by level
    _level: int = 0  # the current rate is start * step**level

    @property
    def rate(self) -> float:
        """The rate of the next trial."""
        return self._rate_at(self._level)

    @property
    def repeat(self) -> int:
        """The number of trials that the current rate has had."""
        return len(self._trials.get(self._level, []))

    @property
    def highest_passed(self) -> float | None:
        return max(self._rates(passed=True), default=None)

    @property
    def lowest_failed(self) -> float | None:
        return min(self._rates(passed=False), default=None)

    @property
    def is_done(self) -> bool:
        return (
            bool(self.highest_passed and self.lowest_failed) or abs(self._level) >= self.max_rates
        )

    def record(self, passed: bool) -> None:
        """Records a trial at the current rate, and moves to the next rate once it is decided."""
        self._trials.setdefault(self._level, []).append(passed)
        verdict = self._verdict(self._trials[self._level])
        if verdict is not None:
            self._level += 1 if verdict else -1

    def _verdict(self, trials: list[bool]) -> bool | None:
        """Returns whether a rate with these trials passes, or None if that is still open."""
        if 2 * trials.count(True) > self.repeats:
            return True
        if 2 * trials.count(False) >= self.repeats:
            return False
        return None

    def _rates(self, passed: bool) -> list[float]:
        return [
            self._rate_at(level)
            for level, trials in self._trials.items()
            if self._verdict(trials) is passed
        ]

    def _rate_at(self, level: int) -> float:
        return self.start * self.step**level
