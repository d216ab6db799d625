"""Chooses a request's workers, and takes it through disaggregated prefill and decode.

The usual way, with the command that each step sends:
1. `start` picks a context (prefill) worker and a generation (decode) worker: Prefill.
2. `reserve_generation_blocks` lets a long prompt's KV move while its prefill runs: Reserve.
3. `hand_over`, at the first token, has the generation worker pull the KV and decode: Generate.
4. `withdraw`, at the end, tells any worker that still has the request to drop it: Cancel.

If one worker does both phases, `start` sends it a Generate at once. After any fault, `restart`
goes back to step 1. The KV itself never passes through the orchestrator: it goes over a link, from
context_worker.kv_sender to the generation worker.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from baton.config import ClusterConfig, Role
from baton.messages import (
    Admitted,
    Cancel,
    Prefill,
    PrefillProgress,
    ProgressEvent,
    RequestKey,
    Reserve,
    StopSequence,
)
from orchestrator.dispatch.link_manager import LinkManager, Send
from orchestrator.dispatch.poison_guard import PoisonRequestGuard
from orchestrator.dispatch.request_state import RequestStage, RequestState
from orchestrator.dispatch.routing.routers import (
    COMPUTED_MISS_COST,
    LOCAL_MISS_COST,
    MOVED_MISS_COST,
    build_router,
)
from orchestrator.dispatch.routing.worker_pool import WorkerPool
from orchestrator.dispatch.routing.worker_record import WorkerRecord, WorkerState


class PhaseCoordinator:
    """The dispatcher's part that assigns requests to workers, and sends each phase's commands."""

    def __init__(
        self, config: ClusterConfig, links: LinkManager, send: Send, clock: Callable[[], float]
    ) -> None:
        self._max_local_prefill_length = config.conditional_disagg_config.max_local_prefill_length
        miss_cost = LOCAL_MISS_COST if self._max_local_prefill_length else MOVED_MISS_COST
        self.context_pool = _build_pool(config, Role.CONTEXT, COMPUTED_MISS_COST)
        self.generation_pool = _build_pool(config, Role.GENERATION, miss_cost)
        self._links = links
        self._send = send
        self._clock = clock
        self.poison_guard = PoisonRequestGuard(config)
        # These requests, by global ID, wait for a worker to start on or a link to hand over on.
        self._waiting: dict[int, RequestState] = {}
        # These are in prefill, and their Reserve is due as soon as their link is up.
        self._unreserved: dict[int, RequestState] = {}

    def set_workers(self, workers: Sequence[WorkerRecord]) -> None:
        self._workers = workers
        self._block_sizes = {worker.info.tokens_per_block for worker in workers}
        self._links.set_workers(workers)
        self.context_pool.set_workers(workers)
        self.generation_pool.set_workers(workers)

    # Starting

    def can_assign(self, req_state: RequestState) -> bool:
        """Returns whether any ready worker has the capacity to finish the request."""
        return bool(_select_able_to_finish(req_state, self._ready_workers()))

    def start(
        self,
        req_state: RequestState,
        context: WorkerRecord | None = None,
        may_skip_context: bool = True,
    ) -> None:
        """Begins an attempt at a request, with its prefill on `context` if that worker is ready.

        A request that already has tokens continues from them. It waits if no worker can take it,
        or if this is its last attempt: see PoisonRequestGuard. With `may_skip_context`, a
        generation worker that has most of the prompt cached may do the prefill itself.
        """
        if self.poison_guard.is_on_last_attempt(req_state) and self.can_assign(req_state):
            req_state.stage = RequestStage.UNASSIGNED
            req_state.idle_since = None
            self.poison_guard.enqueue_last_attempt(req_state)
        else:
            self._start_now(req_state, context, may_skip_context)

    def start_last_attempt(self) -> None:
        """Starts the next request that waits for its last attempt, if the guard allows that."""
        while req_state := self.poison_guard.take_last_attempt():
            self._start_now(req_state, req_state.context)

    def start_generation(self, req_state: RequestState, generation: WorkerRecord | None) -> None:
        """Begins a parked request's second phase, on `generation` if that worker can finish it."""
        context = req_state.context
        able = _select_able_to_finish(req_state, self._ready_workers())
        assert context
        req_state.idle_since = self._clock()
        if not able:
            self.restart(req_state)
            return
        req_state.prompt.compute_hashes(self._block_sizes)
        if generation is None or generation not in able:
            preferred = self._links.preferred_receivers(context)
            generation = self.generation_pool.pick(able, req_state.prompt, preferred)
        req_state.generation = generation
        generation.assign(req_state.key.global_id, req_state.prompt, does_prefill=False)
        self._links.acquire(context, generation, req_state.key.global_id)
        self.hand_over(req_state)

    def retry_waiting(self) -> None:
        """Tries again to advance each request that waits for a worker or a link.

        Call it whenever a worker or a link has changed, and as time passes.
        """
        unreserved = self._unreserved
        self._unreserved = {}
        for req_state in unreserved.values():
            self.reserve_generation_blocks(req_state)
        waiting = self._waiting
        self._waiting = {}
        for req_state in waiting.values():
            if req_state.stage is RequestStage.AWAITING_LINK:
                self.hand_over(req_state)
            else:
                self.start(req_state, req_state.context)

    def _start_now(
        self, req_state: RequestState, context: WorkerRecord | None, may_skip_context: bool = True
    ) -> None:
        global_id = req_state.key.global_id
        ready = self._ready_workers()
        able = _select_able_to_finish(req_state, ready)
        if not able:
            req_state.stage = RequestStage.UNASSIGNED
            if req_state.idle_since is None:
                req_state.idle_since = self._clock()
            self._waiting[global_id] = req_state
            return
        self.poison_guard.on_start(req_state)
        req_state.prompt.compute_hashes(self._block_sizes)
        context, generation = self._choose_workers(
            req_state, ready=ready, able=able, context=context, may_skip_context=may_skip_context
        )
        req_state.context = context
        req_state.generation = generation
        req_state.idle_since = None
        req_state.is_generating = False
        for worker in dict.fromkeys(req_state.workers):
            worker.assign(global_id, req_state.prompt, does_prefill=worker is context)

        if generation is context:
            req_state.stage = RequestStage.GENERATION
            self._send(context, req_state.history.build_generate(req_state.key, source=None))
            return
        req_state.stage = RequestStage.CONTEXT
        req_state.context_may_hold_kv = True
        tokenized = req_state.tokenized
        if req_state.history.has_begun:
            # Only the KV is wanted now, and not the prompt's scores, so cached blocks will do.
            tokenized = replace(tokenized, output_config=None)
        awaited_by = generation.name if generation else None
        self._send(context, Prefill(req_state.key, tokenized, awaited_by))
        if generation:
            self._links.acquire(context, generation, global_id)

    def _choose_workers(
        self,
        req_state: RequestState,
        ready: list[WorkerRecord],
        able: list[WorkerRecord],
        context: WorkerRecord | None,
        may_skip_context: bool,
    ) -> tuple[WorkerRecord, WorkerRecord | None]:
        """Returns the context worker and, if the request needs one, the generation worker.

        Any `ready` worker can do the prefill, but only the `able` ones can finish the request.
        With conditional disaggregation, a generation worker that lacks at most
        `max_local_prefill_length` tokens does both phases.
        """
        ready = _avoid_if_possible(req_state.failed_on, ready)
        generation = None
        if context is None or context not in ready:
            if self._max_local_prefill_length and may_skip_context and req_state.needs_decode:
                generation = self.generation_pool.pick(able, req_state.prompt)
                if _count_uncached(req_state, generation) <= self._max_local_prefill_length:
                    return generation, generation
            context = self.context_pool.pick(ready, req_state.prompt)
        if req_state.needs_decode:
            preferred = self._links.preferred_receivers(context)
            if generation not in preferred:
                generation = self.generation_pool.pick(able, req_state.prompt, preferred)
        return context, generation

    def _ready_workers(self) -> list[WorkerRecord]:
        ready = WorkerState.READY  # an enum's member is slow to look up
        return [worker for worker in self._workers if worker.state is ready]

    # From prefill to decode

    def reserve_generation_blocks(self, req_state: RequestState) -> None:
        """Asks the generation worker to reserve KV blocks and pull, while prefill is still running.

        Call it only after the context worker has allocated its own blocks, or the two KV pools
        can deadlock, each waiting for the other.
        """
        context = req_state.context
        generation = req_state.generation
        if req_state.stage is RequestStage.CONTEXT and context and generation:
            if self._links.is_up(context, generation):
                self._send(generation, Reserve(req_state.key, req_state.tokenized, context.name))
            elif self._links.is_worth_waiting_for(context, generation):
                self._unreserved[req_state.key.global_id] = req_state

    def update_load(
        self, req_state: RequestState, worker: WorkerRecord, event: ProgressEvent
    ) -> None:
        """Corrects the estimate of the prompt tokens that a context worker has left to compute."""
        if worker is req_state.context and isinstance(event, Admitted | PrefillProgress):
            position = event.position if isinstance(event, PrefillProgress) else event.cached_tokens
            tokens_left = max(0, req_state.prompt.length - position)
            worker.load_estimate.set_tokens_left(req_state.key.global_id, tokens_left)

    def end_context(self, req_state: RequestState) -> None:
        """Takes a prefilled request out of its context worker's load. That still holds the KV."""
        assert req_state.context
        req_state.context.release(req_state.key.global_id)
        req_state.received_by.discard(req_state.context)
        req_state.idle_since = self._clock()

    def hand_over(self, req_state: RequestState) -> None:
        """Sends a prefilled request to its generation worker, which pulls the KV over their link.

        The request waits for a link that is being made. With no link, the generation worker
        computes the prompt's KV itself.
        """
        context = req_state.context
        generation = req_state.generation
        assert context
        assert generation
        if self._links.is_worth_waiting_for(context, generation):
            req_state.stage = RequestStage.AWAITING_LINK
            self._waiting[req_state.key.global_id] = req_state
            return
        req_state.stage = RequestStage.GENERATION
        source = context.name if self._links.is_up(context, generation) else None
        if source is None:
            # If the two are one worker, the released blocks are still hits in its prefix cache.
            self.release_hold(req_state)
        self._send(generation, req_state.history.build_generate(req_state.key, source))

    def on_generating(self, req_state: RequestState) -> None:
        """Releases the link and the context worker's hold, at the generation worker's first token.

        That worker has the KV by then, whether it pulled or computed it.
        """
        assert req_state.generation
        req_state.is_generating = True
        req_state.generation.load_estimate.remove_prompt(req_state.key.global_id)
        self._release_link(req_state)
        self.release_hold(req_state)

    def stop_sequence(self, req_state: RequestState, sequence_index: int) -> None:
        """Tells the generation worker that a stop string has ended one of several sequences.

        Before the hand-over it sends nothing, because Generate lists the finished sequences.
        """
        if req_state.stage is RequestStage.GENERATION and req_state.generation:
            self._send(req_state.generation, StopSequence(req_state.key, sequence_index))

    # Restarting and ending

    def restart(self, req_state: RequestState) -> None:
        """Abandons a request's current attempt and starts a new one. It is the only way to recover.

        When a generation worker dies, for example, the request goes back to its context worker,
        which is preferred because it probably has the prompt in its prefix cache. The first token
        of that prefill is ignored. `hand_over` then sends all the tokens so far to a newly chosen
        generation worker, which pulls the prompt's KV, recomputes the KV of those tokens, and
        decodes the next. While a role has no ready worker, the other role does both phases.
        """
        self.unassign(req_state)
        self.start(req_state, req_state.context)

    def unassign(self, req_state: RequestState) -> None:
        """Takes a request off its workers, so that `start` can begin it again.

        It gets a new key, so whatever those workers still report of it is dropped.
        """
        self.withdraw(req_state)
        req_state.key = RequestKey(req_state.key.global_id, req_state.key.attempt + 1)
        req_state.received_by.clear()
        req_state.stage = RequestStage.UNASSIGNED

    def withdraw(self, req_state: RequestState, finished_by_worker: bool = False) -> None:
        """Cancels a request on its workers, and takes it off their loads, its link and any queue.

        A worker that has finished the request itself has already freed it, and gets no Cancel.
        """
        global_id = req_state.key.global_id
        self._waiting.pop(global_id, None)
        self._unreserved.pop(global_id, None)
        self._release_link(req_state)
        self.poison_guard.discard(req_state)
        for worker in req_state.workers:
            worker.release(global_id)
        finished_on = req_state.running_on if finished_by_worker else None
        if finished_on is not req_state.context:
            self.release_hold(req_state)
        generation = req_state.generation
        is_assigned = req_state.stage is not RequestStage.UNASSIGNED
        if generation and generation is not finished_on and is_assigned:
            self._send(generation, Cancel(req_state.key))

    def release_hold(self, req_state: RequestState) -> None:
        """Has the context worker drop the request and free its KV blocks, if it may have them."""
        if req_state.context_may_hold_kv and req_state.context:
            req_state.context_may_hold_kv = False
            self._send(req_state.context, Cancel(req_state.key))

    def _release_link(self, req_state: RequestState) -> None:
        if req_state.context and req_state.generation:
            self._links.release(req_state.context, req_state.generation, req_state.key.global_id)


def _build_pool(config: ClusterConfig, phase: Role, miss_cost: int) -> WorkerPool:
    own_router = build_router(config.section(phase).router, miss_cost)
    mixed_router = build_router(config.section(Role.MIXED).router, miss_cost)
    return WorkerPool(phase, own_router, mixed_router)


def _select_able_to_finish(
    req_state: RequestState, workers: list[WorkerRecord]
) -> list[WorkerRecord]:
    """Returns the workers whose KV pools can hold the request at its longest.

    Every worker can hold any prompt, but a context worker may lack the capacity for the output
    too. Workers that the request has failed on are left out, unless no other is able.
    """
    tokenized = req_state.tokenized
    prompt_length = len(tokenized.prompt_token_ids)
    if req_state.needs_decode and tokenized.num_sequences > 1:
        workers = [
            worker
            for worker in workers
            if worker.info.max_output_tokens(prompt_length, tokenized.num_sequences)
            >= tokenized.max_tokens
        ]
    elif req_state.needs_decode:  # the same test for one sequence, but quicker
        length = prompt_length + tokenized.max_tokens
        workers = [worker for worker in workers if worker.info.max_seq_len >= length]
    return _avoid_if_possible(req_state.failed_on, workers)


def _count_uncached(req_state: RequestState, worker: WorkerRecord) -> int:
    """Counts the tokens, of the prompt and the output so far, that the worker would compute."""
    num_cached = worker.load_estimate.count_cached_tokens(req_state.prompt)
    if worker.info.kv_format.state_group is not None:
        num_cached = 0  # KV events do not show whether there is a checkpoint to continue from
    return req_state.prompt.length - num_cached + req_state.history.count_tokens()


def _avoid_if_possible(
    avoided: set[WorkerRecord], workers: list[WorkerRecord]
) -> list[WorkerRecord]:
    """Returns the workers that are not in `avoided`, or all of them if that would leave none."""
    if not avoided:
        return workers
    return [worker for worker in workers if worker not in avoided] or workers
