"""Estimates how often a kind of guess is right."""

from model_engine.step_plan import DraftTree

_WORKER_MEMORY = 200  # guesses
_SEQUENCE_MEMORY = 50
_WORKER_WEIGHT = 6  # in a sequence's estimate, as so many of its own guesses
_HOPE_RETURNS_AFTER = 2000  # tokens


class WorkerAcceptanceRate:
    def __init__(self, hope: float) -> None:
        self.chance = self._hope = hope

    def learn(self, was_right: float) -> None:
        self.chance += (was_right - self.chance) / _WORKER_MEMORY

    def rest(self) -> None:
        """After a token with no guess. A drafter that was given up is thus tried again some time."""
        self.chance += (self._hope - self.chance) / _HOPE_RETURNS_AFTER


class AcceptanceRate:
    """Of one sequence: its own record, leaning on the worker's."""

    def __init__(self, of_worker: WorkerAcceptanceRate) -> None:
        self._of_worker = of_worker
        self._right = self._tried = 0.0

    @property
    def chance(self) -> float:
        return (self._right + _WORKER_WEIGHT * self._of_worker.chance) / (
            self._tried + _WORKER_WEIGHT
        )

    def learn(self, was_right: float) -> None:
        self._of_worker.learn(was_right)
        self._fade(was_right, 1)

    def rest(self) -> None:
        self._of_worker.rest()
        self._fade(0, 0)

    def _fade(self, right: float, tried: int) -> None:
        self._right += right - self._right / _SEQUENCE_MEMORY
        self._tried += tried - self._tried / _SEQUENCE_MEMORY


def standing(tree: DraftTree, new_token_ids: list[int]) -> list[bool]:
    """For each guess, whether the sequence has gone that way."""
    return [path == tuple(new_token_ids[: len(path)]) for path in tree.paths]
