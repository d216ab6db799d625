"""Moves a request from worker to worker: to its prefill, on to its generation, and back to the start after a fault."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from baton.config import ClusterConfig, Role
from baton.messages import (
    Admitted,
    Cancel,
    Prefill,
    Prefilled,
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
    new_router,
)
from orchestrator.dispatch.routing.worker_pool import WorkerPool
from orchestrator.dispatch.routing.worker_record import WorkerRecord, WorkerState


class PhaseCoordinator:
    def __init__(
        self, config: ClusterConfig, links: LinkManager, send: Send, clock: Callable[[], float]
    ) -> None:
        self._max_local_length = config.conditional_disagg_config.max_local_prefill_length

        def pool(phase: Role, miss_cost: int) -> WorkerPool:
            own, of_mixed = (
                new_router(config.section(role).router, miss_cost) for role in (phase, Role.MIXED)
            )
            return WorkerPool(phase, own, of_mixed)

        self.context_pool = pool(Role.CONTEXT, COMPUTED_MISS_COST)
        self.generation_pool = pool(
            Role.GENERATION, LOCAL_MISS_COST if self._max_local_length else MOVED_MISS_COST
        )
        self._links = links
        self._send = send
        self._clock = clock
        self.poison_guard = PoisonRequestGuard(config)
        self._waiting: dict[int, RequestState] = {}  # for a worker or a link
        # their prompts could travel, once their links are made
        self._unreserved: dict[int, RequestState] = {}

    def set_workers(self, workers: Sequence[WorkerRecord]) -> None:
        self._workers = workers
        self._block_sizes = {worker.process.tokens_per_block for worker in workers}
        for each in (self._links, self.context_pool, self.generation_pool):
            each.set_workers(workers)

    def can_place(self, req_state: RequestState) -> bool:
        return bool(_able_to_finish(req_state, self._ready_workers()))

    def start(
        self,
        req_state: RequestState,
        context: WorkerRecord | None = None,
        may_skip_context: bool = True,
    ) -> None:
        """Has the prompt computed, on `context` if that is ready. A flight that has tokens goes on from them."""
        if self.poison_guard.is_on_last_try(req_state) and self.can_place(req_state):
            req_state.stage = RequestStage.UNPLACED
            req_state.idle_since = None
            self.poison_guard.line_up(req_state)
        else:
            self._start_now(req_state, context, may_skip_context)

    def start_last_try(self) -> None:
        while req_state := self.poison_guard.take_next():
            self._start_now(req_state, req_state.context)

    def restart(self, req_state: RequestState) -> None:
        """The one way to recover. The same context worker is preferred, since it has the prompt in its cache."""
        self.unplace(req_state)
        self.start(req_state, req_state.context)

    def unplace(self, req_state: RequestState) -> None:
        """Takes a request off its workers, so that `start` can begin it again. What they still send is dropped."""
        self.withdraw(req_state)
        req_state.key = RequestKey(req_state.key.global_id, req_state.key.attempt + 1)
        req_state.received_by.clear()
        req_state.stage = RequestStage.UNPLACED

    def reserve_generation_blocks(self, req_state: RequestState) -> None:
        """Only once the context worker has its blocks, so that neither pool can be waiting for the other."""
        if req_state.stage is RequestStage.CONTEXT and req_state.context and req_state.generation:
            if self._links.is_up(req_state.context, req_state.generation):
                self._send(
                    req_state.generation,
                    Reserve(req_state.key, req_state.tokenized, req_state.context.name),
                )
            elif self._links.is_coming(req_state.context, req_state.generation):
                self._unreserved[req_state.key.global_id] = req_state

    def revise_load(
        self, req_state: RequestState, worker: WorkerRecord, note: ProgressEvent
    ) -> None:
        if worker is req_state.context and isinstance(note, Admitted | Prefilled):
            position = note.position if isinstance(note, Prefilled) else note.cached_tokens
            worker.load_estimate.revise(
                req_state.key.global_id, max(0, req_state.prompt.length - position)
            )

    def end_context(self, req_state: RequestState) -> None:
        assert req_state.context
        req_state.context.let_go(req_state.key.global_id)
        req_state.received_by.discard(req_state.context)
        req_state.idle_since = self._clock()

    def start_generation(self, req_state: RequestState, generation: WorkerRecord | None) -> None:
        """For a flight that was between its phases."""
        context = req_state.context
        able = _able_to_finish(req_state, self._ready_workers())
        assert context
        req_state.idle_since = self._clock()
        if not able:
            self.restart(req_state)
            return
        req_state.prompt.hash_for(self._block_sizes)
        if generation is None or generation not in able:
            generation = self.generation_pool.pick(
                able, req_state.prompt, self._links.near(context)
            )
        req_state.generation = generation
        generation.take_on(req_state.key.global_id, req_state.prompt, computes=False)
        self._links.want(context, generation, req_state.key.global_id)
        self.hand_over(req_state)

    def hand_over(self, req_state: RequestState) -> None:
        context = req_state.context
        generation = req_state.generation
        assert context
        assert generation
        if self._links.is_coming(context, generation):
            req_state.stage = RequestStage.AWAITING_LINK
            self._waiting[req_state.key.global_id] = req_state
            return
        req_state.stage = RequestStage.GENERATION
        source = context.name if self._links.is_up(context, generation) else None
        # the released blocks are still cache hits, if this is the worker that has them
        if source is None:
            self.release_hold(req_state)
        self._send(generation, req_state.history.build_generate(req_state.key, source))

    def on_generating(self, req_state: RequestState) -> None:
        """At the generation worker's first token. It has the KV, even if it did without the context worker's."""
        assert req_state.generation
        req_state.is_generating = True
        req_state.generation.load_estimate.settle(req_state.key.global_id)
        self._release_link(req_state)
        self.release_hold(req_state)

    def stop_sequence(self, req_state: RequestState, sequence_index: int) -> None:
        """Spares the generation worker a sequence that a stop string has ended. A later hand-over names it anyway."""
        if req_state.stage is RequestStage.GENERATION and req_state.generation:
            self._send(req_state.generation, StopSequence(req_state.key, sequence_index))

    def release_hold(self, req_state: RequestState) -> None:
        if req_state.may_be_held and req_state.context:
            req_state.may_be_held = False
            self._send(req_state.context, Cancel(req_state.key))

    def withdraw(self, req_state: RequestState, has_finished: bool = False) -> None:
        """Takes a flight off its workers. The one that finished it has let go already."""
        self._waiting.pop(req_state.key.global_id, None)
        self._unreserved.pop(req_state.key.global_id, None)
        self._release_link(req_state)
        self.poison_guard.discard(req_state)
        for worker in req_state.workers:
            worker.let_go(req_state.key.global_id)
        finished_on = req_state.running_on if has_finished else None
        if finished_on is not req_state.context:
            self.release_hold(req_state)
        if (
            req_state.generation
            and req_state.generation is not finished_on
            and req_state.stage is not RequestStage.UNPLACED
        ):
            self._send(req_state.generation, Cancel(req_state.key))

    def retry_waiting(self) -> None:
        """For when a worker, a link or the time has changed."""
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

    def _choose_workers(
        self,
        req_state: RequestState,
        ready: list[WorkerRecord],
        able: list[WorkerRecord],
        context: WorkerRecord | None,
        may_skip_context: bool,
    ) -> tuple[WorkerRecord, WorkerRecord | None]:
        """For the two phases. A generation worker that lacks only a little does both."""
        ready = _avoiding(req_state.failed_on, ready)
        generation = None
        if context is None or context not in ready:
            if self._max_local_length and may_skip_context and req_state.generates:
                generation = self.generation_pool.pick(able, req_state.prompt)
                if _count_uncached(req_state, generation) <= self._max_local_length:
                    return generation, generation
            context = self.context_pool.pick(ready, req_state.prompt)
        if req_state.generates and generation not in (near := self._links.near(context)):
            generation = self.generation_pool.pick(able, req_state.prompt, near)
        return context, generation

    def _start_now(
        self, req_state: RequestState, context: WorkerRecord | None, may_skip_context: bool = True
    ) -> None:
        ready = self._ready_workers()
        if not (able := _able_to_finish(req_state, ready)):
            req_state.stage = RequestStage.UNPLACED
            req_state.idle_since = (
                self._clock() if req_state.idle_since is None else req_state.idle_since
            )
            self._waiting[req_state.key.global_id] = req_state
            return
        self.poison_guard.on_start(req_state)
        req_state.prompt.hash_for(self._block_sizes)
        context, generation = self._choose_workers(
            req_state, ready, able, context, may_skip_context
        )
        req_state.context = context
        req_state.generation = generation
        req_state.idle_since = None
        req_state.is_generating = False
        for worker in dict.fromkeys(req_state.workers):
            worker.take_on(req_state.key.global_id, req_state.prompt, computes=worker is context)
        if req_state.generation is context:
            req_state.stage = RequestStage.GENERATION
            self._send(context, req_state.history.build_generate(req_state.key, None))
        else:
            req_state.stage = RequestStage.CONTEXT
            req_state.may_be_held = True
            # Once the answer has begun, only the KV is wanted, and cached blocks will do.
            tokenized = (
                replace(req_state.tokenized, output=None)
                if req_state.history.has_begun
                else req_state.tokenized
            )
            self._send(
                context, Prefill(req_state.key, tokenized, generation.name if generation else None)
            )
            if generation:
                self._links.want(context, generation, req_state.key.global_id)

    def _release_link(self, req_state: RequestState) -> None:
        if req_state.context and req_state.generation:
            self._links.release(req_state.context, req_state.generation, req_state.key.global_id)

    def _ready_workers(self) -> list[WorkerRecord]:
        ready = WorkerState.READY  # an enum's member is slow to look up
        return [each for each in self._workers if each.state is ready]


def _able_to_finish(req_state: RequestState, able: list[WorkerRecord]) -> list[WorkerRecord]:
    """Every worker can hold any prompt, but a context worker may lack the room for an answer too."""
    tokenized = req_state.tokenized
    if req_state.generates and tokenized.width > 1:
        able = [
            each
            for each in able
            if each.process.room_after(len(tokenized.prompt), tokenized.width)
            >= tokenized.max_tokens
        ]
    elif req_state.generates:  # the same, but quicker
        length = len(tokenized.prompt) + tokenized.max_tokens
        able = [each for each in able if each.process.max_seq_len >= length]
    return _avoiding(req_state.failed_on, able)


def _count_uncached(req_state: RequestState, worker: WorkerRecord) -> int:
    return (
        req_state.prompt.length
        - worker.load_estimate.cached_now(req_state.prompt)
        + req_state.history.count_tokens()
    )


def _avoiding(avoided: set[WorkerRecord], workers: list[WorkerRecord]) -> list[WorkerRecord]:
    return (
        ([worker for worker in workers if worker not in avoided] or workers) if avoided else workers
    )
