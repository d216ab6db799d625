"""Decides what each step computes."""

from collections import deque
from collections.abc import Iterator
from itertools import chain

from baton.messages import Failed, Token
from model_engine.kv_cache.manager import KvCacheManager
from model_engine.request import EngineRequest, Sequence
from model_engine.sampling.rules import finish_of, next_draw
from model_engine.step_plan import Chunk, StepPlan

_Work = tuple[EngineRequest, Sequence, Chunk]


class Scheduler:
    """In-flight batching under a token budget, with chunked prompts and preemption by recompute.

    Several steps may be in flight; they are applied in the order they were scheduled. A block is hashed or freed only
    once the steps that touch it have been applied. With `looks_ahead`, a sequence's next decode is scheduled while the
    step that draws its token still runs. If that token ends the sequence, the decode's result is dropped.
    """

    def __init__(
        self, cache: KvCacheManager, max_batch_size: int, max_num_tokens: int, looks_ahead: bool = False
    ) -> None:
        self.cache = cache
        self.prefill_tokens = 0
        self._max_batch_size = max_batch_size
        self._max_num_tokens = max_num_tokens
        self._looks_ahead = looks_ahead
        self._waiting: deque[EngineRequest] = deque()  # these have no blocks
        self._running: list[EngineRequest] = []  # oldest first
        self._reserved: set[EngineRequest] = set()  # these have blocks, and wait for KV from elsewhere
        self._refused: EngineRequest | None = None  # the last one that found no room to reserve, until it does
        self._in_flight: deque[list[_Work]] = deque()

    def add(self, request: EngineRequest) -> None:
        self._waiting.append(request)

    def reserve(self, request: EngineRequest) -> bool:
        """Takes blocks and a place in the batch for a request whose KV comes from elsewhere, if there is room.

        Such requests and the waiting ones are served in order of global ID, so that neither kind starves the other.
        """
        if (self._waiting and self._waiting[0].key <= request.key) or not self._allocate(request):
            self._refused = request
            return False
        self._reserved.add(request)
        return True

    def start_reserved(self, request: EngineRequest, num_landed: int) -> None:
        """The first `num_landed` tokens have their KV. Whatever is missing gets computed."""
        self._reserved.remove(request)
        for sequence in request.sequences:
            usable = min(num_landed, len(sequence.token_ids) - 1)  # the last token's logits are needed
            self.cache.mark_computed(sequence, max(usable, sequence.num_computed))
            sequence.num_scheduled = sequence.num_computed
        self._running.append(request)

    def suspend(self, request: EngineRequest) -> None:
        """Stops running a request. It keeps its blocks until `end`."""
        self._running.remove(request)

    def pin(self, request: EngineRequest) -> None:
        """Keeps the blocks of a request that does not decode until `unpin`, even if it ends first."""
        request.is_pinned = True

    def unpin(self, request: EngineRequest) -> None:
        request.is_pinned = False
        if request.ended:
            self.end(request)

    def end(self, request: EngineRequest) -> None:
        """Forgets a request, whatever its state."""
        request.ended = True
        self._reserved.discard(request)
        if request is self._refused:
            self._refused = None
        for queue in (self._running, self._waiting):
            if request in queue:
                queue.remove(request)
                break
        if request.steps_in_flight == 0 and not request.is_pinned:
            self._free(request)

    def schedule(self) -> StepPlan | None:
        # Decodes go first, so that a long prompt never stalls a stream for more than one step.
        ready = sorted(self._make_room(), key=lambda request: request.sequences[0].num_unscheduled > 1)
        budget = self._max_num_tokens
        being_drawn = self._being_drawn()
        work: list[_Work] = []
        for request in chain(ready, self._admissions()):
            for sequence in request.sequences:
                if budget and sequence in being_drawn and self.cache.grow(sequence, extra_tokens=1):
                    chunk = _take_chunk(sequence, [0], carried_from=being_drawn[sequence])
                elif count := min(sequence.num_unscheduled, budget):
                    start = sequence.num_scheduled
                    chunk = _take_chunk(sequence, sequence.token_ids[start : start + count])
                else:
                    continue
                work.append((request, sequence, chunk))
                request.steps_in_flight += 1
                budget -= len(chunk.token_ids)
            if budget == 0:
                break
        if not work:
            return None
        self._in_flight.append(work)
        return StepPlan([chunk for _, _, chunk in work])

    def apply(self, token_ids: list[int | None]) -> list[Token | Failed]:
        """Takes the oldest step's result: a token for each chunk with a draw, or None where there is none to be had."""
        drawn = iter(token_ids)
        events = []
        for request, sequence, chunk in self._in_flight.popleft():
            token_id = next(drawn) if chunk.draw else None
            end = min(chunk.start + len(chunk.token_ids), len(sequence.token_ids))  # a cancel drops a carried token
            self.prefill_tokens += max(0, min(end, len(request.task.prompt)) - chunk.start)
            self.cache.mark_computed(sequence, end)
            request.steps_in_flight -= 1
            if request.ended:
                self.end(request)
            elif chunk.draw and not sequence.finished:
                events.append(self._append(request, sequence, token_id))
        return events

    def _append(self, request: EngineRequest, sequence: Sequence, token_id: int | None) -> Token | Failed:
        if token_id is None:
            self.end(request)
            return Failed(request.key, "the logits are not finite, or the sampling settings allow no token")
        sequence.token_ids.append(token_id)
        reason, stop_word = finish_of(sequence)
        sequence.finished = reason is not None
        if all(each.finished for each in request.sequences):
            self.end(request)
        position = sequence.num_outputs - 1
        return Token(request.key, sequence.index, position, token_id, reason, stop_word, request.cached_tokens)

    def _being_drawn(self) -> dict[Sequence, int]:
        """The sequences that can go on from a draw of the newest step, and that draw's number."""
        if not (self._looks_ahead and self._in_flight):
            return {}
        drawing = [(request, sequence) for request, sequence, chunk in self._in_flight[-1] if chunk.draw]
        return {
            sequence: number
            for number, (request, sequence) in enumerate(drawing)
            if request.decodes
            and not sequence.finished
            and sequence.num_scheduled == len(sequence.token_ids)
            and sequence.num_outputs + 1 < request.task.max_tokens
        }

    def _make_room(self) -> list[EngineRequest]:
        """The running requests that have blocks for all their tokens. The newest give theirs up for the oldest.

        One that does not decode is never preempted. It needs no more blocks, and another pool may be waiting for it.
        """
        ready: list[EngineRequest] = []
        while len(ready) < len(self._running):
            request = self._running[len(ready)]
            if all(self.cache.grow(sequence) for sequence in request.sequences):
                ready.append(request)
                continue
            newest = next(each for each in reversed(self._running) if each.decodes)
            if newest.steps_in_flight:
                break
            self._free(newest)
            self._running.remove(newest)
            self._waiting.appendleft(newest)
        return ready

    def _admissions(self) -> Iterator[EngineRequest]:
        """Lazy, so that a request takes blocks only in a step that has budget left for it."""
        while self._waiting:
            if (self._refused and self._refused.key < self._waiting[0].key) or not self._allocate(self._waiting[0]):
                return
            self._running.append(self._waiting.popleft())
            yield self._running[-1]

    def _allocate(self, request: EngineRequest) -> bool:
        active = len(self._running) + len(self._reserved)
        if active >= self._max_batch_size:
            return False
        # A spare block for each active request, or their next tokens would preempt the newcomer at once.
        if not all(self.cache.allocate(sequence, spare_blocks=active) for sequence in request.sequences):
            self._free(request)
            return False
        if request is self._refused:
            self._refused = None
        request.cached_tokens = min(request.cached_tokens, request.sequences[0].num_computed)
        return True

    def _free(self, request: EngineRequest) -> None:
        for sequence in request.sequences:
            self.cache.free(sequence)


def _take_chunk(sequence: Sequence, token_ids: list[int], carried_from: int | None = None) -> Chunk:
    start = sequence.num_scheduled
    sequence.num_scheduled += len(token_ids)
    return Chunk(
        token_ids=token_ids,
        start=start,
        block_tables=[list(table) for table in sequence.block_tables],
        draw=None if sequence.num_unscheduled else next_draw(sequence),
        carried_from=carried_from,
    )
