"""Moves a request from worker to worker: to its prefill, on to its generation, and back to the start after a fault."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from baton.config import ClusterConfig, Role
from baton.messages import Admitted, Cancel, Note, Prefill, Prefilled, RequestKey, Reserve, StopSequence
from orchestrator.dispatch.link_manager import LinkKeeper, Send
from orchestrator.dispatch.poison_guard import Suspects
from orchestrator.dispatch.request_state import Flight, Stage
from orchestrator.dispatch.routing.routers import COMPUTED_MISS_COST, LOCAL_MISS_COST, MOVED_MISS_COST, new_router
from orchestrator.dispatch.routing.worker_pool import Pool
from orchestrator.dispatch.routing.worker_record import State, WorkerRecord


class Placer:
    def __init__(self, config: ClusterConfig, links: LinkKeeper, send: Send, clock: Callable[[], float]) -> None:
        self._max_local_length = config.conditional_disagg_config.max_local_prefill_length

        def pool(phase: Role, miss_cost: int) -> Pool:
            own, of_mixed = (new_router(config.section(role).router, miss_cost) for role in (phase, Role.MIXED))
            return Pool(phase, own, of_mixed)

        self.context_pool = pool(Role.CONTEXT, COMPUTED_MISS_COST)
        self.generation_pool = pool(Role.GENERATION, LOCAL_MISS_COST if self._max_local_length else MOVED_MISS_COST)
        self._links, self._send, self._clock = links, send, clock
        self.suspects = Suspects(config)
        self._waiting: dict[int, Flight] = {}  # for a worker or a link
        self._unreserved: dict[int, Flight] = {}  # their prompts could travel, once their links are made

    def set_workers(self, workers: Sequence[WorkerRecord]) -> None:
        self._workers, self._block_sizes = workers, {worker.process.tokens_per_block for worker in workers}
        for each in (self._links, self.context_pool, self.generation_pool):
            each.set_workers(workers)

    def can_place(self, flight: Flight) -> bool:
        return bool(_able_to_finish(flight, self._ready_workers()))

    def start(self, flight: Flight, context: WorkerRecord | None = None, may_skip_context: bool = True) -> None:
        """Has the prompt computed, on `context` if that is ready. A flight that has tokens goes on from them."""
        if self.suspects.is_on_last_try(flight) and self.can_place(flight):
            flight.stage, flight.idle_since = Stage.UNPLACED, None
            self.suspects.line_up(flight)
        else:
            self._start_now(flight, context, may_skip_context)

    def start_last_try(self) -> None:
        while flight := self.suspects.take_next():
            self._start_now(flight, flight.context)

    def restart(self, flight: Flight) -> None:
        """The one way to recover. The same context worker is preferred, since it has the prompt in its cache."""
        self.unplace(flight)
        self.start(flight, flight.context)

    def unplace(self, flight: Flight) -> None:
        """Takes a request off its workers, so that `start` can begin it again. What they still send is dropped."""
        self.withdraw(flight)
        flight.key = RequestKey(flight.key.global_id, flight.key.attempt + 1)
        flight.received_by.clear()
        flight.stage = Stage.UNPLACED

    def reserve_ahead(self, flight: Flight) -> None:
        """Only once the context worker has its blocks, so that neither pool can be waiting for the other."""
        if flight.stage is Stage.CONTEXT and flight.context and flight.generation:
            if self._links.is_up(flight.context, flight.generation):
                self._send(flight.generation, Reserve(flight.key, flight.task, flight.context.name))
            elif self._links.is_coming(flight.context, flight.generation):
                self._unreserved[flight.key.global_id] = flight

    def revise_load(self, flight: Flight, worker: WorkerRecord, note: Note) -> None:
        if worker is flight.context and isinstance(note, Admitted | Prefilled):
            position = note.position if isinstance(note, Prefilled) else note.cached_tokens
            worker.outlook.revise(flight.key.global_id, max(0, flight.prompt.length - position))

    def end_context(self, flight: Flight) -> None:
        assert flight.context
        flight.context.let_go(flight.key.global_id)
        flight.received_by.discard(flight.context)
        flight.idle_since = self._clock()

    def start_generation(self, flight: Flight, generation: WorkerRecord | None) -> None:
        """For a flight that was between its phases."""
        context, able = flight.context, _able_to_finish(flight, self._ready_workers())
        assert context
        flight.idle_since = self._clock()
        if not able:
            self.restart(flight)
            return
        flight.prompt.hash_for(self._block_sizes)
        if generation is None or generation not in able:
            generation = self.generation_pool.pick(able, flight.prompt, self._links.near(context))
        flight.generation = generation
        generation.take_on(flight.key.global_id, flight.prompt, computes=False)
        self._links.want(context, generation, flight.key.global_id)
        self.hand_over(flight)

    def hand_over(self, flight: Flight) -> None:
        context, generation = flight.context, flight.generation
        assert context
        assert generation
        if self._links.is_coming(context, generation):
            flight.stage = Stage.AWAITING_LINK
            self._waiting[flight.key.global_id] = flight
            return
        flight.stage = Stage.GENERATION
        source = context.name if self._links.is_up(context, generation) else None
        if source is None:  # the released blocks are still cache hits, if this is the worker that has them
            self.release_hold(flight)
        self._send(generation, flight.answer.continuation(flight.key, source))

    def on_generating(self, flight: Flight) -> None:
        """At the generation worker's first token. It has the KV, even if it did without the context worker's."""
        assert flight.generation
        flight.is_generating = True
        flight.generation.outlook.settle(flight.key.global_id)
        self._release_link(flight)
        self.release_hold(flight)

    def stop_sequence(self, flight: Flight, sequence_index: int) -> None:
        """Spares the generation worker a sequence that a stop string has ended. A later hand-over names it anyway."""
        if flight.stage is Stage.GENERATION and flight.generation:
            self._send(flight.generation, StopSequence(flight.key, sequence_index))

    def release_hold(self, flight: Flight) -> None:
        if flight.may_be_held and flight.context:
            flight.may_be_held = False
            self._send(flight.context, Cancel(flight.key))

    def withdraw(self, flight: Flight, has_finished: bool = False) -> None:
        """Takes a flight off its workers. The one that finished it has let go already."""
        self._waiting.pop(flight.key.global_id, None)
        self._unreserved.pop(flight.key.global_id, None)
        self._release_link(flight)
        self.suspects.discard(flight)
        for worker in flight.workers:
            worker.let_go(flight.key.global_id)
        finished_on = flight.running_on if has_finished else None
        if finished_on is not flight.context:
            self.release_hold(flight)
        if flight.generation and flight.generation is not finished_on and flight.stage is not Stage.UNPLACED:
            self._send(flight.generation, Cancel(flight.key))

    def retry_waiting(self) -> None:
        """For when a worker, a link or the time has changed."""
        unreserved, self._unreserved = self._unreserved, {}
        for flight in unreserved.values():
            self.reserve_ahead(flight)
        waiting, self._waiting = self._waiting, {}
        for flight in waiting.values():
            if flight.stage is Stage.AWAITING_LINK:
                self.hand_over(flight)
            else:
                self.start(flight, flight.context)

    def _choose_workers(
        self,
        flight: Flight,
        ready: list[WorkerRecord],
        able: list[WorkerRecord],
        context: WorkerRecord | None,
        may_skip_context: bool,
    ) -> tuple[WorkerRecord, WorkerRecord | None]:
        """For the two phases. A generation worker that lacks only a little does both."""
        ready, generation = _avoiding(flight.failed_on, ready), None
        if context is None or context not in ready:
            if self._max_local_length and may_skip_context and flight.generates:
                generation = self.generation_pool.pick(able, flight.prompt)
                if _count_uncached(flight, generation) <= self._max_local_length:
                    return generation, generation
            context = self.context_pool.pick(ready, flight.prompt)
        if flight.generates and generation not in (near := self._links.near(context)):
            generation = self.generation_pool.pick(able, flight.prompt, near)
        return context, generation

    def _start_now(self, flight: Flight, context: WorkerRecord | None, may_skip_context: bool = True) -> None:
        ready = self._ready_workers()
        if not (able := _able_to_finish(flight, ready)):
            flight.stage = Stage.UNPLACED
            flight.idle_since = self._clock() if flight.idle_since is None else flight.idle_since
            self._waiting[flight.key.global_id] = flight
            return
        self.suspects.on_start(flight)
        flight.prompt.hash_for(self._block_sizes)
        context, generation = self._choose_workers(flight, ready, able, context, may_skip_context)
        flight.context, flight.generation = context, generation
        flight.idle_since, flight.is_generating = None, False
        for worker in dict.fromkeys(flight.workers):
            worker.take_on(flight.key.global_id, flight.prompt, computes=worker is context)
        if flight.generation is context:
            flight.stage = Stage.GENERATION
            self._send(context, flight.answer.continuation(flight.key, None))
        else:
            flight.stage, flight.may_be_held = Stage.CONTEXT, True
            # Once the answer has begun, only the KV is wanted, and cached blocks will do.
            task = replace(flight.task, output=None) if flight.answer.has_begun else flight.task
            self._send(context, Prefill(flight.key, task, generation.name if generation else None))
            if generation:
                self._links.want(context, generation, flight.key.global_id)

    def _release_link(self, flight: Flight) -> None:
        if flight.context and flight.generation:
            self._links.release(flight.context, flight.generation, flight.key.global_id)

    def _ready_workers(self) -> list[WorkerRecord]:
        ready = State.READY  # an enum's member is slow to look up
        return [each for each in self._workers if each.state is ready]


def _able_to_finish(flight: Flight, able: list[WorkerRecord]) -> list[WorkerRecord]:
    """Every worker can hold any prompt, but a context worker may lack the room for an answer too."""
    task = flight.task
    if flight.generates and task.width > 1:
        able = [each for each in able if each.process.room_after(len(task.prompt), task.width) >= task.max_tokens]
    elif flight.generates:  # the same, but quicker
        length = len(task.prompt) + task.max_tokens
        able = [each for each in able if each.process.max_seq_len >= length]
    return _avoiding(flight.failed_on, able)


def _count_uncached(flight: Flight, worker: WorkerRecord) -> int:
    return flight.prompt.length - worker.outlook.cached_now(flight.prompt) + flight.answer.count_tokens()


def _avoiding(avoided: set[WorkerRecord], workers: list[WorkerRecord]) -> list[WorkerRecord]:
    return ([worker for worker in workers if worker not in avoided] or workers) if avoided else workers
