"""Decides which waiting request gets blocks and a place in the batch."""

import math
from collections import Counter
from collections.abc import Callable

from model_engine.kv_cache.manager import KvCacheManager
from model_engine.request import EngineRequest, RequestStatus
from model_engine.scheduler.batch_limits import BatchLimits
from model_engine.scheduler.capacity_policy import Capacity
from model_engine.scheduler.lora_slots import LoraSlots
from model_engine.scheduler.stats import SchedulerStats
from model_engine.scheduler.token_budget import MUCH_SHORTER
from model_engine.scheduler.waiting_queue import (
    Line,
    SortedRequests,
    Turns,
    WaitingQueue,
    by_age,
)


class HeldRequests:
    def __init__(self) -> None:
        self.num_awaited_by: Counter[str] = Counter()
        self._awaited = SortedRequests(by_age)
        self._leased = SortedRequests(by_age)
        self._on_given_up: dict[EngineRequest, Callable[[], object]] = {}

    @property
    def awaited(self) -> list[EngineRequest]:
        """Those whose pull is sure to come, oldest first."""
        return self._awaited.requests

    @property
    def leased(self) -> list[EngineRequest]:
        """Those that nobody may ever collect, oldest first."""
        return self._leased.requests

    def add(self, request: EngineRequest, on_given_up: Callable[[], object]) -> None:
        self._on_given_up[request] = on_given_up
        if request.awaited_by:
            self._awaited.add(request)
            self.num_awaited_by[request.awaited_by] += 1
        else:
            self._leased.add(request)

    def discard(self, request: EngineRequest) -> None:
        if self._on_given_up.pop(request, None) is None:
            return
        if request.awaited_by:
            self._awaited.remove(request)
            self.num_awaited_by[request.awaited_by] -= 1
        else:
            self._leased.remove(request)

    def give_up(self, request: EngineRequest) -> None:
        """Its holder must end the request."""
        self._on_given_up[request]()


Statuses = frozenset[RequestStatus]
LOCAL: Statuses = frozenset({RequestStatus.WAITING, RequestStatus.PREEMPTED})
REMOTE: Statuses = frozenset({RequestStatus.WAITING_TO_RESERVE})
ANY: Statuses = LOCAL | REMOTE


class Admission:
    """The request whose turn it is goes first. While it cannot, much shorter ones may take what it will not need.

    The line of prompts for another worker stops while `max_batch_size` of them are held for it: that is the
    back-pressure from a full generation pool.
    """

    def __init__(
        self,
        cache: KvCacheManager,
        capacity: Capacity,
        limits: BatchLimits,
        activity: SchedulerStats,
        loras: LoraSlots,
    ) -> None:
        self._loras = loras
        self._cache = cache
        self._capacity = capacity
        self._limits = limits
        self._activity = activity
        self._queue = WaitingQueue()
        self._holds = HeldRequests()
        self._turns = Turns()
        self._passing_turns = Turns()
        # with their places in the batch, one for each live sequence
        self._active: dict[EngineRequest, int] = {}
        self._num_places = 0  # the last request to get in may take more than are left
        self._owners: set[EngineRequest] = set()  # these have blocks
        # owners that were admitted since the last one whose turn it was
        self._passers: set[EngineRequest] = set()
        # there is no use in trying these again until something changes
        self._refused: set[Statuses] = set()
        self._batch_has_begun = False

    @property
    def num_queued(self) -> int:
        return len(self._queue)

    @property
    def num_owners(self) -> int:
        return len(self._owners)

    def enqueue(self, request: EngineRequest) -> None:
        self._activity.on_queued(request)
        self._queue.add(request)
        self.reconsider()

    def admit(self, statuses: Statuses, max_length: int | None = None) -> EngineRequest | None:
        """Gives blocks to one request with one of these statuses, if one may have them now."""
        if statuses in self._refused or not self._queue or not self._has_place():
            return None
        request = self._allocate_next(statuses, max_length)
        if request is None:
            if max_length is None:
                self._refused.add(statuses)
            return None
        self._queue.discard(request)
        if not self._active:
            self._batch_has_begun = False
        self._take_places(request)
        self._owners.add(request)
        self._activity.on_admitted(request)
        self.reconsider()
        return request

    def note_step(self) -> None:
        self._batch_has_begun = True

    def reconsider(self) -> None:
        self._refused.clear()

    def recount(self, request: EngineRequest) -> None:
        """After sequences have ended, whose places and blocks are free."""
        if request in self._active:
            self._leave_batch(request)
            self._take_places(request)
        self.reconsider()

    def hold(self, request: EngineRequest, on_given_up: Callable[[], object]) -> None:
        self._leave_batch(request)
        self._holds.add(request, on_given_up)
        if not request.awaited_by:  # it is in nobody's way
            self._passers.discard(request)
        self.reconsider()

    def give_up_lease(self) -> bool:
        """Frees the blocks of the oldest hold that nobody awaits, if there is one."""
        if not self._holds.leased:
            return False
        self._holds.give_up(self._holds.leased[0])
        return True

    def withdraw(self, request: EngineRequest) -> None:
        """Takes a request out of the queue, the batch or the holds. It keeps its blocks until `free`."""
        self._queue.discard(request)
        self._leave_batch(request)
        self._holds.discard(request)
        self.reconsider()

    def free(self, request: EngineRequest) -> None:
        for sequence in request.sequences:
            self._cache.free(sequence)
        self._owners.discard(request)
        self._passers.discard(request)
        self.reconsider()

    def _take_places(self, request: EngineRequest) -> None:
        self._active[request] = request.num_places
        self._num_places += self._active[request]
        self._loras.take(request)

    def _leave_batch(self, request: EngineRequest) -> None:
        self._num_places -= self._active.pop(request, 0)
        self._loras.release(request)

    def _has_place(self) -> bool:
        if self._capacity.admits_together and self._batch_has_begun and self._active:
            return False
        batch_size = self._limits.batch_size
        if self._num_places < batch_size:
            return True
        # The widest request counts for at most half of the batch, so that it cannot keep all others out by itself.
        excess = max(self._active.values()) - max(1, batch_size // 2)
        return self._num_places - max(0, excess) < batch_size

    def _room_to_hold(self, line: Line) -> float:
        return self._limits.max_batch_size - self._holds.num_awaited_by[line] if line else math.inf

    def _allocate_next(self, statuses: Statuses, max_length: int | None) -> EngineRequest | None:
        lines = {line for line in self._queue.lines() if self._room_to_hold(line) > 0}
        if (first := self._queue.first(self._turns.order(lines), ANY, lines)) is None:
            return None
        may_begin = first.status in statuses and (
            max_length is None or first.num_tokens <= max_length
        )
        if may_begin and self._allocate(first):
            self._turns.advance(lines)
            self._passers.clear()
            return first
        much_shorter = first.num_tokens // MUCH_SHORTER
        return self._allocate_passer(
            first,
            statuses,
            lines,
            much_shorter if max_length is None else min(much_shorter, max_length),
        )

    def _allocate_passer(
        self, first: EngineRequest, statuses: Statuses, lines: set[Line], max_length: int
    ) -> EngineRequest | None:
        """Passers together leave `first` a place, a token of each step, a hold and all the blocks that it needs.

        So it begins at the latest when the requests that were there before them have gone. While it waits for an
        adapter's slot, none that needs a slot passes.
        """
        max_decodes = min(self._limits.batch_size, self._limits.num_tokens)
        if self._num_places + 1 >= max_decodes:
            return None
        if self._room_to_hold(first.awaited_by) <= len(self._active) + 1:
            lines = lines - {first.awaited_by}
        claim = self._capacity.claim
        while passer := self._queue.first(
            self._passing_turns.order(lines), statuses, lines, max_length
        ):
            leaves_blocks = self._cache.could_hold(
                (each.tokenized, claim(each)) for each in (first, passer, *self._passers)
            )
            leaves_place = self._num_places + passer.tokenized.width < max_decodes
            leaves_slot = passer.tokenized.lora is None or self._loras.has_room_for(first)
            if leaves_blocks and leaves_place and leaves_slot and self._allocate(passer):
                self._passing_turns.advance(lines)
                self._passers.add(passer)
                return passer
            max_length = min(max_length // 2, passer.num_tokens // MUCH_SHORTER)
        return None

    def _allocate(self, request: EngineRequest) -> bool:
        if not self._loras.has_room_for(request):
            return False
        spare_blocks = self._capacity.spare_blocks(request, self._active)
        [sequence] = request.sequences
        num_growing = self._num_places + request.tokenized.width
        while not self._cache.allocate(
            sequence, spare_blocks, not request.scores_prompt, num_growing
        ):
            if not (self.give_up_lease() or self._give_up_hold_in_cycle()):
                return False
        request.cached_tokens = min(request.cached_tokens, sequence.num_computed)
        return True

    def _give_up_hold_in_cycle(self) -> bool:
        """Workers that send to each other could fill their pools with holds, each waiting for room at the other.

        So when holds are all that a worker has, they yield to an older reservation. The oldest of all always moves.
        """
        awaited = self._holds.awaited
        if not awaited or len(awaited) < len(self._owners):
            return False
        reservation = self._queue.first(by_age, REMOTE, lines=[None])
        if reservation is None or awaited[-1].key < reservation.key:
            return False
        self._holds.give_up(awaited[-1])
        return True
