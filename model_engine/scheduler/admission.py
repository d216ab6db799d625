"""Admission: decides which queued request gets KV blocks and batch slots next.

It also keeps the held requests, whose blocks it can take back when another request needs them.
"""

import math
from collections import Counter
from collections.abc import Callable
from itertools import chain

from model_engine.kv_cache.manager import KvCacheManager
from model_engine.request import EngineRequest, RequestStatus
from model_engine.scheduler.batch_limits import BatchLimits
from model_engine.scheduler.capacity_policy import Capacity
from model_engine.scheduler.chunked_prefill import MUCH_SHORTER
from model_engine.scheduler.lora_slots import LoraSlots
from model_engine.scheduler.stats import SchedulerStats
from model_engine.scheduler.waiting_queue import (
    Destination,
    SortedRequests,
    TurnOrder,
    WaitingQueue,
    by_age,
)

# The queued requests that a caller is prepared to admit.
Statuses = frozenset[RequestStatus]
LOCAL: Statuses = frozenset({RequestStatus.WAITING, RequestStatus.PREEMPTED})
REMOTE: Statuses = frozenset({RequestStatus.WAITING_TO_RESERVE})
ALL_QUEUED: Statuses = LOCAL | REMOTE


class HeldRequests:
    """The prefilled requests that keep their blocks until another worker pulls them."""

    def __init__(self) -> None:
        self.num_awaited_by: Counter[str] = Counter()  # by the worker that will pull them
        self._awaited = SortedRequests(by_age)
        self._leased = SortedRequests(by_age)
        self._on_dropped: dict[EngineRequest, Callable[[], object]] = {}

    @property
    def awaited(self) -> list[EngineRequest]:
        """The holds whose pull is sure to come, oldest first."""
        return self._awaited.requests

    @property
    def leased(self) -> list[EngineRequest]:
        """The holds that may never be pulled, oldest first."""
        return self._leased.requests

    def add(self, request: EngineRequest, on_dropped: Callable[[], object]) -> None:
        self._on_dropped[request] = on_dropped
        if request.awaited_by:
            self._awaited.add(request)
            self.num_awaited_by[request.awaited_by] += 1
        else:
            self._leased.add(request)

    def discard(self, request: EngineRequest) -> None:
        if self._on_dropped.pop(request, None) is None:
            return
        if request.awaited_by:
            self._awaited.remove(request)
            self.num_awaited_by[request.awaited_by] -= 1
        else:
            self._leased.remove(request)

    def drop(self, request: EngineRequest) -> None:
        """Tells the role that made a hold to end the request now."""
        self._on_dropped[request]()


class Admission:
    """Owns the waiting queue and the holds, and counts the batch's slots.

    The *head* of the queue, the request whose turn it is, goes first. While it does not fit, much
    shorter requests may *backfill*: they overtake it, and use only what it will not need.

    No more prompts are admitted for a destination while `max_batch_size` of them are held for it.
    That is the back-pressure from a full generation worker.
    """

    def __init__(
        self,
        cache: KvCacheManager,
        capacity: Capacity,
        limits: BatchLimits,
        stats: SchedulerStats,
        loras: LoraSlots,
    ) -> None:
        self._cache = cache
        self._capacity = capacity
        self._limits = limits
        self._stats = stats
        self._loras = loras
        self._queue = WaitingQueue()
        self._holds = HeldRequests()
        self._turns = TurnOrder()
        self._backfill_turns = TurnOrder()
        self._batch: dict[EngineRequest, int] = {}  # each request's number of batch slots
        self._num_batch_slots = 0  # in use; the last request admitted may take more than were free
        self._with_blocks: set[EngineRequest] = set()
        # These have blocks, and were admitted by backfilling since the last head was.
        self._backfilled: set[EngineRequest] = set()
        # `admit` found nothing for these, and need not search again before `reconsider`.
        self._refused: set[Statuses] = set()
        self._batch_has_begun = False

    @property
    def num_queued(self) -> int:
        return len(self._queue)

    @property
    def num_with_blocks(self) -> int:
        return len(self._with_blocks)

    def enqueue(self, request: EngineRequest) -> None:
        self._stats.on_queued(request)
        self._queue.add(request)
        self.reconsider()

    def admit(self, statuses: Statuses, max_length: int | None = None) -> EngineRequest | None:
        """Gives blocks and batch slots to one queued request, if any may have them now.

        The request has one of these `statuses`, which the caller then changes, and at most
        `max_length` tokens.
        """
        if statuses in self._refused or not self._queue or not self._has_free_batch_slot():
            return None
        request = self._allocate_next(statuses, max_length)
        if request is None:
            if max_length is None:
                self._refused.add(statuses)
            return None
        self._queue.discard(request)
        if not self._batch:
            self._batch_has_begun = False
        self._join_batch(request)
        self._with_blocks.add(request)
        self._stats.on_admitted(request)
        self.reconsider()
        return request

    def on_step_scheduled(self) -> None:
        self._batch_has_begun = True

    def reconsider(self) -> None:
        """Makes `admit` search the queue again. Any change that may let a request in calls this."""
        self._refused.clear()

    def recount_batch_slots(self, request: EngineRequest) -> None:
        """Frees the batch slots of a request's sequences that have finished."""
        if request in self._batch:
            self._leave_batch(request)
            self._join_batch(request)
        self.reconsider()

    def hold(self, request: EngineRequest, on_dropped: Callable[[], object]) -> None:
        """Moves a request from the batch to the holds."""
        self._leave_batch(request)
        self._holds.add(request, on_dropped)
        if not request.awaited_by:
            # A leased hold can be dropped at any time, so it cannot delay the head.
            self._backfilled.discard(request)
        self.reconsider()

    def drop_oldest_lease(self) -> bool:
        """Ends the oldest hold that no worker awaits, and returns whether there was one."""
        if not self._holds.leased:
            return False
        self._holds.drop(self._holds.leased[0])
        return True

    def withdraw(self, request: EngineRequest) -> None:
        """Takes a request out of the queue, the batch or the holds. Its blocks stay till `free`."""
        self._queue.discard(request)
        self._leave_batch(request)
        self._holds.discard(request)
        self.reconsider()

    def free(self, request: EngineRequest) -> None:
        """Frees a request's blocks."""
        for sequence in request.sequences:
            self._cache.free(sequence)
        self._with_blocks.discard(request)
        self._backfilled.discard(request)
        self.reconsider()

    def _join_batch(self, request: EngineRequest) -> None:
        self._batch[request] = request.num_batch_slots
        self._num_batch_slots += self._batch[request]
        self._loras.acquire(request)

    def _leave_batch(self, request: EngineRequest) -> None:
        self._num_batch_slots -= self._batch.pop(request, 0)
        self._loras.release(request)

    def _has_free_batch_slot(self) -> bool:
        if self._capacity.is_static_batch and self._batch_has_begun and self._batch:
            return False
        batch_size = self._limits.batch_size
        if self._num_batch_slots < batch_size:
            return True
        # The request with the most sequences counts for at most half of the batch, so that it
        # cannot keep all others out by itself.
        excess = max(self._batch.values()) - max(1, batch_size // 2)
        return self._num_batch_slots - max(0, excess) < batch_size

    def _num_holds_left(self, destination: Destination) -> float:
        """Returns how many more prompts may be held for a destination."""
        if not destination:
            return math.inf
        return self._limits.max_batch_size - self._holds.num_awaited_by[destination]

    def _allocate_next(self, statuses: Statuses, max_length: int | None) -> EngineRequest | None:
        """Allocates blocks for the head, or else for a request that can backfill."""
        destinations = {
            destination
            for destination in self._queue.destinations()
            if self._num_holds_left(destination) > 0
        }
        head = self._queue.first(self._turns.order(destinations), ALL_QUEUED, destinations)
        if head is None:
            return None
        is_short_enough = max_length is None or head.num_tokens <= max_length
        if head.status in statuses and is_short_enough and self._allocate(head):
            self._turns.advance(destinations)
            self._backfilled.clear()
            return head
        max_backfill_length = head.num_tokens // MUCH_SHORTER
        if max_length is not None:
            max_backfill_length = min(max_backfill_length, max_length)
        return self._backfill(head, statuses, destinations, max_backfill_length)

    def _backfill(
        self,
        head: EngineRequest,
        statuses: Statuses,
        destinations: set[Destination],
        max_length: int,
    ) -> EngineRequest | None:
        """Allocates blocks for a short request that can overtake `head` without starving it.

        Together, the backfilled requests leave the head a batch slot, a token of each step, a hold
        and all the blocks that it needs. So it begins at the latest when the requests that were
        there before them have gone. While it waits for a LoRA slot, no request with an adapter
        overtakes it.
        """
        max_decodes = min(self._limits.batch_size, self._limits.num_tokens)
        if self._num_batch_slots + 1 >= max_decodes:
            return None
        if self._num_holds_left(head.awaited_by) <= len(self._batch) + 1:
            destinations = destinations - {head.awaited_by}
        order = self._backfill_turns.order(destinations)
        while candidate := self._queue.first(order, statuses, destinations, max_length):
            leaves_blocks = self._cache.fits_in_empty_pools(
                (request.tokenized, self._capacity.blocks_claimed(request))
                for request in (head, candidate, *self._backfilled)
            )
            leaves_batch_slot = (
                self._num_batch_slots + candidate.tokenized.num_sequences < max_decodes
            )
            leaves_lora_slot = candidate.tokenized.lora is None or self._loras.has_slot_for(head)
            is_harmless = leaves_blocks and leaves_batch_slot and leaves_lora_slot
            if is_harmless and self._allocate(candidate):
                self._backfill_turns.advance(destinations)
                self._backfilled.add(candidate)
                return candidate
            max_length = min(max_length // 2, candidate.num_tokens // MUCH_SHORTER)
        return None

    def _allocate(self, request: EngineRequest) -> bool:
        """Allocates a request's blocks, dropping holds if need be. Returns whether it could."""
        if not self._loras.has_slot_for(request):
            return False
        spare_blocks = self._capacity.spare_blocks(request, self._batch)
        spare_states = self._cache.count_states_to_fork(chain([request], self._batch))
        [sequence] = request.sequences
        while not self._cache.allocate(
            sequence,
            spare_blocks,
            may_reuse=not request.scores_prompt,
            num_growing=self._num_batch_slots + request.tokenized.num_sequences,
            spare_states=spare_states,
            is_remote=request.status in REMOTE,
        ):
            if not (self.drop_oldest_lease() or self._drop_hold_to_avoid_deadlock()):
                return False
        request.cached_tokens = min(request.cached_tokens, sequence.num_computed)
        return True

    def _drop_hold_to_avoid_deadlock(self) -> bool:
        """Drops the newest hold, if holds have all the blocks in use and an older request waits.

        Workers that send to each other could fill their pools with holds, each waiting for free
        blocks at the other. A hold yields to an older reservation, so the oldest of all always
        makes progress.
        """
        awaited = self._holds.awaited
        if not awaited or len(awaited) < len(self._with_blocks):
            return False
        reservation = self._queue.first(by_age, REMOTE, destinations=[None])
        if reservation is None or awaited[-1].key < reservation.key:
            return False
        self._holds.drop(awaited[-1])
        return True
