"""What a scheduler has done, for the orchestrator's timings, stats and estimates of load."""

from collections.abc import Iterable

from baton.messages import Admitted, BlocksAdded, Preempted, Prefilled, ProgressEvent
from model_engine.kv_cache.manager import KvCacheManager
from model_engine.request import EngineRequest


class SchedulerStats:
    def __init__(self, cache: KvCacheManager) -> None:
        self._cache = cache
        self._notes: list[ProgressEvent] = []

    def on_queued(self, request: EngineRequest) -> None:
        request.queued_at = self._cache.clock()

    def on_admitted(self, request: EngineRequest) -> None:
        [sequence] = request.sequences
        waited_s = self._cache.clock() - request.queued_at
        num_tokens = len(sequence.token_ids)
        self._notes.append(
            Admitted(request.key, waited_s, num_tokens, sequence.num_computed, _new_blocks(request))
        )

    def on_paused(self, request: EngineRequest) -> None:
        self._notes.append(Preempted(request.key))

    def on_prefilled(self, request: EngineRequest, position: int) -> None:
        if position < len(request.tokenized.prompt):
            self._notes.append(Prefilled(request.key, position))

    def count_growth(self, running: Iterable[EngineRequest]) -> None:
        for request in running:
            if request.tokenized.counts_blocks and (num_blocks := _new_blocks(request)):
                self._notes.append(BlocksAdded(request.key, num_blocks))

    def take_notes(self) -> list[ProgressEvent]:
        notes = self._notes
        self._notes = []
        return notes


def _new_blocks(request: EngineRequest) -> int:
    """Since the last call."""
    total = sum(sequence.num_new_blocks for sequence in request.all_sequences)
    for sequence in request.all_sequences:
        sequence.num_new_blocks = 0
    return total
