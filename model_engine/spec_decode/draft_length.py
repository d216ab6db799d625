"""How many tokens are worth guessing: those that give the most tokens a second, by their chances and a step's cost."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

_LEAST_GAIN = 1.03  # below it, the estimates' errors and the bookkeeping eat it up


class StepCosts:
    """A model's seconds for a step of so many rows, along straight lines between measured points."""

    def __init__(self, seconds: dict[int, float]) -> None:
        self._rows = [0, *seconds]
        self._seconds = [seconds[1], *accumulate(seconds.values(), max)]

    def __call__(self, rows: int) -> float:
        after = bisect_left(self._rows, rows, 1, len(self._rows) - 1)
        low, high = self._rows[after - 1 : after + 1]
        low_s, high_s = self._seconds[after - 1 : after + 1]
        return low_s + (high_s - low_s) * (rows - low) / (high - low)


def choose_lengths(
    chances: Sequence[Sequence[float]],
    rows: int,
    room: int,
    costs: StepCosts,
    drafting: Sequence[StepCosts],
) -> tuple[list[int], float]:
    """For a step that has so many `rows` anyway, and `room` for more. Also gives the gain in speed, as a factor.

    `drafting` has the costs of the steps that a sequence's first guesses need, one each.
    """
    guesses = [
        (chance, depth, index)
        for index, each in enumerate(chances)
        for depth, chance in enumerate(each)
    ]
    guesses.sort(key=lambda guess: -guess[0])
    plain_rate = rows / costs(rows)
    best_gain = _LEAST_GAIN
    best_count = 0
    tokens = float(rows)
    drafting_s = 0.0
    at_depth = Counter[int]()
    for count, (chance, depth, _) in enumerate(guesses[:room], 1):
        tokens += chance
        if depth < len(drafting):
            drafting_s += drafting[depth](at_depth[depth] + 1) - (
                at_depth[depth] and drafting[depth](at_depth[depth])
            )
            at_depth[depth] += 1
        if (gain := tokens / (costs(rows + count) + drafting_s) / plain_rate) > best_gain:
            best_gain = gain
            best_count = count
    lengths = Counter(index for _, _, index in guesses[:best_count])
    return [lengths[index] for index in range(len(chances))], best_gain if best_count else 1.0
