"""Checks retries: a request is given up after exactly `max_request_tries` failed attempts.

So a request that kills workers is given up in time, and no other request is failed by it.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from baton.config import MAX_DRAFT_LENGTH, ClusterConfig
from baton.messages import (
    Cancel,
    Failed,
    Generate,
    Prefill,
    RequestKey,
    RequestReceived,
    Reserve,
    Token,
    WorkerCommand,
    WorkerReport,
)
from baton.response import Response
from benchmarks.simulation.checks.violation import require
from benchmarks.simulation.toy_model import LethalSampleError
from orchestrator.dispatch.poison_guard import TOKENS_TO_CLEAR
from orchestrator.simulator.clock import Clock
from orchestrator.simulator.cluster import ClusterHooks
from orchestrator.simulator.worker import SimulatedWorker


@dataclass
class _AttemptRecord:
    """What the messages show of one request's attempts."""

    running_as: tuple[str, RequestKey] | None = None  # the worker that runs it, and the key there
    is_prefill: bool = False
    # Each worker and key that it was sent to maps to whether the worker has confirmed receipt.
    given_to: dict[tuple[str, RequestKey], bool] = field(default_factory=dict)
    num_tokens: int = 0
    last_active_at: float = 0.0  # when it last got a token, or was on a context worker
    num_failures: int = 0  # since it was last cleared
    tokens_since_start: int = 0  # of its latest attempt
    tokens_to_clear: int = TOKENS_TO_CLEAR
    latest_key: RequestKey | None = None
    num_kills: int = 0  # workers that it has killed
    # These failures were cleared. A worker can die with tokens unreported, which the next worker
    # then generates, so even a lethal request can be cleared.
    num_forgiven: int = 0
    num_moves: int = 0  # attempts that were cancelled, though their workers may still run them

    def clear(self) -> None:
        """Forgives the failures so far, as the dispatcher does when a request makes progress."""
        self.num_forgiven += self.num_failures
        self.num_failures = 0


class AttemptCheck:
    """A second count of each request's attempts and failures, built from the messages."""

    def __init__(
        self, config: ClusterConfig, clock: Clock, hooks: ClusterHooks, seen: Counter[str]
    ) -> None:
        # If a lethal request is the run's only fault, this is its seed. No other may then fail.
        self.sole_lethal_seed: int | None = None
        self._max_tries = config.max_request_tries
        self._clock = clock
        self._seen = seen
        self._records: dict[int, _AttemptRecord] = defaultdict(_AttemptRecord)
        self._global_ids: dict[int, int] = {}  # by seed
        hooks.commanded.add(self._on_commands)
        hooks.reported.add(self._on_report)
        hooks.responded.add(self._on_response)
        hooks.lost.add(self._on_lost)
        hooks.crashed.add(self._on_crash)

    def num_tokens(self, global_id: int) -> int:
        """Returns how many of a request's tokens have been reported to the orchestrator."""
        return self._records[global_id].num_tokens

    def last_active_at(self, global_id: int) -> float:
        return self._records[global_id].last_active_at

    def running_on(self, name: str) -> list[int]:
        """Returns the global IDs of the requests that a worker is running."""
        return [
            global_id
            for global_id, record in self._records.items()
            if record.running_as and record.running_as[0] == name
        ]

    def require_exhausted(self, global_id: int, error: str) -> None:
        """Requires that a request which got an error had used up its attempts."""
        num_failures = self._records[global_id].num_failures
        require(
            num_failures == self._max_tries,
            "{} got an error after {} failures: {}",
            global_id,
            num_failures,
            error,
        )
        if self.sole_lethal_seed is not None:
            is_guilty = self._global_ids.get(self.sole_lethal_seed) == global_id
            require(is_guilty, "{} was failed by another request that kills workers", global_id)

    def _on_commands(self, name: str, commands: list[WorkerCommand]) -> None:
        for command in commands:
            if isinstance(command, Prefill | Reserve | Generate):
                self._records[command.key.global_id].given_to.setdefault((name, command.key), False)
            if isinstance(command, Prefill | Generate):
                global_id = command.key.global_id
                self._global_ids[command.tokenized.sampling.seed] = global_id
                record = self._records[global_id]
                require(
                    record.num_failures < self._max_tries,
                    "{} was tried more than max_request_tries times",
                    global_id,
                )
                if record.running_as and record.running_as[1] != command.key:
                    record.num_moves += 1
                if command.key != record.latest_key:
                    record.latest_key = command.key
                    record.tokens_since_start = 0
                record.running_as = (name, command.key)
                record.is_prefill = isinstance(command, Prefill)
                if draft := command.tokenized.draft:
                    num_draft_tokens = min(len(draft.token_ids), MAX_DRAFT_LENGTH)
                    record.tokens_to_clear = TOKENS_TO_CLEAR + num_draft_tokens
            elif isinstance(command, Cancel):
                record = self._records[command.key.global_id]
                record.given_to.pop((name, command.key), None)
                if record.running_as == (name, command.key):
                    self._stop(record)
                    record.num_moves += 1

    def _on_report(self, name: str, report: WorkerReport) -> None:
        for event in report.events:
            if isinstance(event, RequestReceived):
                given_to = self._records[event.key.global_id].given_to
                if (name, event.key) in given_to:
                    given_to[name, event.key] = True
            elif isinstance(event, Token | Failed):
                record = self._records[event.key.global_id]
                if record.running_as != (name, event.key):
                    continue
                if isinstance(event, Failed):
                    self._seen["non-finite logits"] += 1
                    record.num_failures += 1
                    self._stop(record)
                    continue
                if record.is_prefill or event.finish_reason:
                    self._stop(record)
                if event.position == record.num_tokens:
                    record.num_tokens += 1
                    record.last_active_at = self._clock.now
                    record.tokens_since_start += 1
                    if record.tokens_since_start >= record.tokens_to_clear:
                        record.clear()

    def _on_response(self, response: Response) -> None:
        if response.result and response.result.context_phase_params:
            self._records[response.global_id].clear()

    def _on_lost(self, name: str, cause: str) -> None:
        """Counts a failure for each request that the lost worker had confirmed receiving."""
        for record in self._records.values():
            confirmed = [
                record.given_to.pop(given) for given in list(record.given_to) if given[0] == name
            ]
            record.num_failures += any(confirmed)
            if record.running_as and record.running_as[0] == name:
                # A frozen worker that was given up can still thaw and run the request.
                record.num_moves += not any(confirmed)
                self._stop(record)

    def _stop(self, record: _AttemptRecord) -> None:
        assert record.running_as
        record.given_to.pop(record.running_as, None)
        record.running_as = None
        if record.is_prefill:
            record.last_active_at = self._clock.now

    def _on_crash(self, worker: SimulatedWorker, error: Exception) -> None:
        """Requires that a lethal request kills no more workers than it is allowed attempts."""
        assert isinstance(error, LethalSampleError)
        global_id = self._global_ids[error.seed]
        record = self._records[global_id]
        record.num_kills += 1
        self._seen["a request kills its worker"] += 1
        allowed = self._max_tries
        if self.sole_lethal_seed is None:
            allowed += record.num_moves + record.num_forgiven
        require(
            record.num_kills <= allowed, "{} has killed {} workers", global_id, record.num_kills
        )
