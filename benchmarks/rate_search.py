"""Finds the highest rate that a server sustains, a trial at a time, so that several searches can take turns."""

from dataclasses import dataclass, field

MAX_RATES = 6


@dataclass
class RateSearch:
    """Walks up or down from `start` by a factor of `step`, until a rate that holds is next to one that does not.

    A rate holds if the median of `repeats` trials passes, so it is left as soon as a majority is certain.
    """

    start: float
    step: float
    repeats: int
    max_rates: int = MAX_RATES
    _trials: dict[int, list[bool]] = field(default_factory=dict)  # whether each passed, by level
    _level: int = 0  # the current rate is start * step**level

    @property
    def rate(self) -> float:
        """Of the next trial."""
        return self._rate_at(self._level)

    @property
    def repeat(self) -> int:
        """How many trials that rate has had."""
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
        self._trials.setdefault(self._level, []).append(passed)
        verdict = self._verdict(self._trials[self._level])
        if verdict is not None:
            self._level += 1 if verdict else -1

    def _verdict(self, trials: list[bool]) -> bool | None:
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
