"""A request is given up only after `max_request_tries` failures, and one that kills workers is given up in time."""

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
from benchmarks.simulation.toy_model import LethalDrawError
from orchestrator.dispatch.poison_guard import TOKENS_TO_CLEAR
from orchestrator.simulator.clock import Clock
from orchestrator.simulator.cluster import ClusterHooks
from orchestrator.simulator.worker import SimulatedWorker


@dataclass
class _Record:
    running_as: tuple[str, RequestKey] | None = None
    is_prefill: bool = False
    # and whether that is confirmed
    given_to: dict[tuple[str, RequestKey], bool] = field(default_factory=dict)
    num_tokens: int = 0
    last_active_at: float = 0.0  # when it last got a token, or was in a context worker's care
    failures: int = 0  # since it was last cleared
    tokens_since_start: int = 0
    tokens_to_clear: int = TOKENS_TO_CLEAR
    latest_key: RequestKey | None = None
    kills: int = 0
    # earlier failures. A worker can die with tokens unreported, which the next one then gives.
    forgiven: int = 0
    moves: int = 0  # tries that were called off, though their workers may still run them

    def clear(self) -> None:
        self.forgiven = self.forgiven + self.failures
        self.failures = 0


class TryCheck:
    def __init__(
        self, config: ClusterConfig, clock: Clock, hooks: ClusterHooks, seen: Counter[str]
    ) -> None:
        # the seed of a lethal request that is a run's only fault
        self.spares_all_but: int | None = None
        self._max_tries = config.max_request_tries
        self._clock = clock
        self._seen = seen
        self._records: dict[int, _Record] = defaultdict(_Record)
        self._global_ids: dict[int, int] = {}  # by seed
        hooks.commanded.add(self._on_commands)
        hooks.reported.add(self._on_report)
        hooks.responded.add(self._on_response)
        hooks.lost.add(self._on_lost)
        hooks.crashed.add(self._on_crash)

    def num_tokens(self, global_id: int) -> int:
        return self._records[global_id].num_tokens

    def last_active_at(self, global_id: int) -> float:
        return self._records[global_id].last_active_at

    def running_on(self, name: str) -> list[int]:
        return [
            key
            for key, each in self._records.items()
            if each.running_as and each.running_as[0] == name
        ]

    def require_exhausted(self, global_id: int, error: str) -> None:
        failures = self._records[global_id].failures
        require(
            failures == self._max_tries,
            "{} got an error after {} failures: {}",
            global_id,
            failures,
            error,
        )
        if self.spares_all_but is not None:
            is_guilty = self._global_ids.get(self.spares_all_but) == global_id
            require(is_guilty, "{} was failed by another request that kills workers", global_id)

    def _on_commands(self, name: str, commands: list[WorkerCommand]) -> None:
        for command in commands:
            if isinstance(command, Prefill | Reserve | Generate):
                self._records[command.key.global_id].given_to.setdefault((name, command.key), False)
            if isinstance(command, Prefill | Generate):
                self._global_ids[command.tokenized.sampling.seed] = global_id = (
                    command.key.global_id
                )
                record = self._records[global_id]
                require(
                    record.failures < self._max_tries,
                    "{} was tried more than max_request_tries times",
                    global_id,
                )
                if record.running_as and record.running_as[1] != command.key:
                    record.moves += 1
                if command.key != record.latest_key:
                    record.latest_key = command.key
                    record.tokens_since_start = 0
                record.running_as = (name, command.key)
                record.is_prefill = isinstance(command, Prefill)
                if draft := command.tokenized.draft:
                    record.tokens_to_clear = TOKENS_TO_CLEAR + min(
                        len(draft.token_ids), MAX_DRAFT_LENGTH
                    )
            elif isinstance(command, Cancel):
                record = self._records[command.key.global_id]
                record.given_to.pop((name, command.key), None)
                if record.running_as == (name, command.key):
                    self._stop(record)
                    record.moves += 1

    def _on_report(self, name: str, report: WorkerReport) -> None:
        for event in report.events:
            if isinstance(event, RequestReceived):
                if (name, event.key) in (given_to := self._records[event.key.global_id].given_to):
                    given_to[name, event.key] = True
            elif isinstance(event, Token | Failed):
                record = self._records[event.key.global_id]
                if record.running_as != (name, event.key):
                    continue
                if isinstance(event, Failed):
                    self._seen["non-finite logits"] += 1
                    record.failures += 1
                    self._stop(record)
                    continue
                if record.is_prefill or event.finish_reason:
                    self._stop(record)
                if event.position == record.num_tokens:
                    record.num_tokens = record.num_tokens + 1
                    record.last_active_at = self._clock.now
                    record.tokens_since_start += 1
                    if record.tokens_since_start >= record.tokens_to_clear:
                        record.clear()

    def _on_response(self, response: Response) -> None:
        if response.result and response.result.context_phase_params:
            self._records[response.global_id].clear()

    def _on_lost(self, name: str, cause: str) -> None:
        for record in self._records.values():
            confirmed = [
                record.given_to.pop(place) for place in list(record.given_to) if place[0] == name
            ]
            record.failures += any(confirmed)
            if record.running_as and record.running_as[0] == name:
                # a frozen worker that was given up can still thaw and run it
                record.moves += not any(confirmed)
                self._stop(record)

    def _stop(self, record: _Record) -> None:
        assert record.running_as
        record.given_to.pop(record.running_as, None)
        record.running_as = None
        if record.is_prefill:
            record.last_active_at = self._clock.now

    def _on_crash(self, worker: SimulatedWorker, error: Exception) -> None:
        assert isinstance(error, LethalDrawError)
        global_id = self._global_ids[error.seed]
        record = self._records[global_id]
        record.kills += 1
        self._seen["a request kills its worker"] += 1
        allowed = self._max_tries
        if self.spares_all_but is None:
            allowed += record.moves + record.forgiven
        require(record.kills <= allowed, "{} has killed {} workers", global_id, record.kills)
