"""Moving estimates of how often draft tokens are accepted, for a worker and for each sequence."""

from model_engine.step_plan import DraftTree

# The estimates remember about this many draft tokens.
_WORKER_MEMORY = 200
_SEQUENCE_MEMORY = 50
_WORKER_WEIGHT = 6  # a sequence counts the worker's rate as this many draft tokens of its own
_RETURN_TO_PRIOR_TOKENS = 2000


class WorkerAcceptanceRate:
    """The acceptance rate of one kind of draft token, over all of a worker's sequences."""

    def __init__(self, prior: float) -> None:
        self.rate = prior
        self._prior = prior

    def record(self, accepted: float) -> None:
        self.rate += (accepted - self.rate) / _WORKER_MEMORY

    def decay(self) -> None:
        """Moves the rate towards the prior, after a token that had no draft token.

        So a proposer that did badly is tried again in the end.
        """
        self.rate += (self._prior - self.rate) / _RETURN_TO_PRIOR_TOKENS


class AcceptanceRate:
    """The acceptance rate of one sequence: its own record, with the worker's rate as a prior."""

    def __init__(self, worker_rate: WorkerAcceptanceRate) -> None:
        self._worker_rate = worker_rate
        self._num_accepted = 0.0
        self._num_proposed = 0.0

    @property
    def rate(self) -> float:
        num_accepted = self._num_accepted + _WORKER_WEIGHT * self._worker_rate.rate
        return num_accepted / (self._num_proposed + _WORKER_WEIGHT)

    def record(self, accepted: float) -> None:
        """Counts a draft token, here and for the worker. `accepted` is from 0 to 1."""
        self._worker_rate.record(accepted)
        self._update(accepted, num_proposed=1)

    def decay(self) -> None:
        """Fades the record, after a token that had no draft token."""
        self._worker_rate.decay()
        self._update(accepted=0, num_proposed=0)

    def _update(self, accepted: float, num_proposed: int) -> None:
        self._num_accepted += accepted - self._num_accepted / _SEQUENCE_MEMORY
        self._num_proposed += num_proposed - self._num_proposed / _SEQUENCE_MEMORY


def match_tree(tree: DraftTree, new_token_ids: list[int]) -> list[bool]:
    """Returns, for each node of a tree, whether the sequence's new tokens begin with its path."""
    return [path == tuple(new_token_ids[: len(path)]) for path in tree.paths]
