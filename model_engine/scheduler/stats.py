"""The scheduler's progress events, from which the orchestrator gets timings, stats and loads."""

from collections.abc import Iterable

from baton.messages import Admitted, BlocksAdded, Preempted, PrefillProgress, ProgressEvent
from model_engine.kv_cache.manager import KvCacheManager
from model_engine.request import EngineRequest


class SchedulerStats:
    """Collects progress events until the worker's next report takes them."""

    def __init__(self, cache: KvCacheManager) -> None:
        self._cache = cache
        self._events: list[ProgressEvent] = []

    def on_queued(self, request: EngineRequest) -> None:
        request.queued_at = self._cache.clock()

    def on_admitted(self, request: EngineRequest) -> None:
        [sequence] = request.sequences
        event = Admitted(
            request.key,
            waited_s=self._cache.clock() - request.queued_at,
            num_tokens=len(sequence.token_ids),
            cached_tokens=sequence.num_computed,
            num_new_blocks=_take_num_new_blocks(request),
        )
        self._events.append(event)

    def on_preempted(self, request: EngineRequest) -> None:
        self._events.append(Preempted(request.key))

    def on_prefilled(self, request: EngineRequest, position: int) -> None:
        """Records that a prompt is computed up to `position`, unless that is its end."""
        if position < len(request.tokenized.prompt_token_ids):
            self._events.append(PrefillProgress(request.key, position))

    def record_new_blocks(self, running: Iterable[EngineRequest]) -> None:
        """Records the blocks that each request has grown by, if it asked to have them counted."""
        for request in running:
            if request.tokenized.reports_added_blocks:
                num_blocks = _take_num_new_blocks(request)
                if num_blocks:
                    self._events.append(BlocksAdded(request.key, num_blocks))

    def take_events(self) -> list[ProgressEvent]:
        events = self._events
        self._events = []
        return events


def _take_num_new_blocks(request: EngineRequest) -> int:
    """Returns how many blocks a request has been allocated since the last call."""
    total = sum(sequence.num_new_blocks for sequence in request.all_sequences)
    for sequence in request.all_sequences:
        sequence.num_new_blocks = 0
    return total
