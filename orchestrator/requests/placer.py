"""Moves a request from worker to worker: to its prefill, on to its generation, and back to the start after a fault."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from baton.config import ClusterConfig, Role
from baton.messages import Cancel, Prefill, RequestKey, Reserve, StopSequence
from orchestrator.requests.flight import Flight, Stage
from orchestrator.requests.links import LinkKeeper, Send
from orchestrator.requests.routing import ROUTERS, Pool
from orchestrator.requests.suspects import Suspects
from orchestrator.requests.workers import State, WorkerRecord


class Placer:
    def __init__(
        self,
        config: ClusterConfig,
        workers: Sequence[WorkerRecord],
        links: LinkKeeper,
        send: Send,
        clock: Callable[[], float],
    ) -> None:
        def pool(phase: Role) -> Pool:
            section = config.section(phase) if config.section(phase).instances else config.mixed_servers
            return Pool(phase, workers, ROUTERS[section.router.type]())

        self.context_pool, self.generation_pool = pool(Role.CONTEXT), pool(Role.GENERATION)
        self._workers, self._links, self._send, self._clock = workers, links, send, clock
        self.suspects = Suspects(config.max_request_tries)
        self._waiting: dict[int, Flight] = {}  # for a worker or a link

    def can_place(self, flight: Flight) -> bool:
        return bool(self._able_to_finish(flight))

    def start(self, flight: Flight, context: WorkerRecord | None = None) -> None:
        """Has the prompt computed, on `context` if that is ready. A flight that has tokens goes on from them."""
        if self.suspects.is_on_last_try(flight) and self.can_place(flight):
            flight.stage, flight.idle_since = Stage.UNPLACED, None
            self.suspects.line_up(flight)
        else:
            self._start_now(flight, context)

    def start_last_try(self) -> None:
        while flight := self.suspects.take_next():
            self._start_now(flight, flight.context)

    def restart(self, flight: Flight) -> None:
        """The one way to recover. The same context worker is preferred, since it has the prompt in its cache."""
        self.withdraw(flight)
        flight.key = RequestKey(flight.key.global_id, flight.key.attempt + 1)
        flight.received_by.clear()
        self.start(flight, flight.context)

    def reserve_ahead(self, flight: Flight) -> None:
        """Only once the context worker has its blocks, so that neither pool can be waiting for the other."""
        if flight.context and flight.generation and self._links.is_up(flight.context, flight.generation):
            self._send(flight.generation, Reserve(flight.key, flight.task, flight.context.name))

    def end_context(self, flight: Flight) -> None:
        assert flight.context
        flight.context.requests.discard(flight.key.global_id)
        flight.received_by.discard(flight.context)
        flight.idle_since = self._clock()

    def start_generation(self, flight: Flight, generation: WorkerRecord | None) -> None:
        """For a flight that was between its phases."""
        context, able = flight.context, self._able_to_finish(flight)
        assert context
        flight.idle_since = self._clock()
        if not able:
            self.restart(flight)
            return
        generation = generation if generation and generation in able else self._pick_generation(able, context)
        flight.generation = generation
        generation.requests.add(flight.key.global_id)
        if generation is not context and generation.role is context.role is Role.MIXED:
            self._links.want(context, generation)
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
        self.suspects.discard(flight)
        for worker in flight.workers:
            worker.requests.discard(flight.key.global_id)
        finished_on = flight.running_on if has_finished else None
        if finished_on is not flight.context:
            self.release_hold(flight)
        if flight.generation and flight.generation is not finished_on and flight.stage is not Stage.UNPLACED:
            self._send(flight.generation, Cancel(flight.key))

    def retry_waiting(self) -> None:
        """For when a worker, a link or the time has changed."""
        waiting, self._waiting = self._waiting, {}
        for flight in waiting.values():
            if flight.stage is Stage.AWAITING_LINK:
                self.hand_over(flight)
            else:
                self.start(flight, flight.context)

    def _start_now(self, flight: Flight, context: WorkerRecord | None) -> None:
        if not (able := self._able_to_finish(flight)):
            flight.stage = Stage.UNPLACED
            flight.idle_since = self._clock() if flight.idle_since is None else flight.idle_since
            self._waiting[flight.key.global_id] = flight
            return
        self.suspects.on_start(flight)
        ready = _avoiding(flight.failed_on, [each for each in self._workers if each.state is State.READY])
        flight.context = context = context if context and context in ready else self.context_pool.pick(ready)
        flight.generation = self._pick_generation(able, context) if flight.generates else None
        flight.idle_since = None
        for worker in flight.workers:
            worker.requests.add(flight.key.global_id)
        if flight.generation is context:
            flight.stage = Stage.GENERATION
            self._send(context, flight.answer.continuation(flight.key, None))
        else:
            flight.stage, flight.may_be_held = Stage.CONTEXT, True
            # Once the answer has begun, only the KV is wanted, and cached blocks will do.
            task = replace(flight.task, output=None) if flight.answer.has_begun else flight.task
            self._send(context, Prefill(flight.key, task, flight.generation.name if flight.generation else None))

    def _able_to_finish(self, flight: Flight) -> list[WorkerRecord]:
        """Every worker can hold any prompt, but a context worker may lack the room for an answer too."""
        task, able = flight.task, [each for each in self._workers if each.state is State.READY]
        if flight.generates:
            able = [each for each in able if each.process.room_after(len(task.prompt), task.width) >= task.max_tokens]
        return _avoiding(flight.failed_on, able)

    def _pick_generation(self, able: list[WorkerRecord], context: WorkerRecord) -> WorkerRecord:
        def is_near(worker: WorkerRecord) -> bool:
            has_link = self._links.is_up(context, worker) or self._links.is_coming(context, worker)
            return worker is context or (has_link and context.role.sends_to(worker.role))

        return self.generation_pool.pick(able, is_near)


def _avoiding(avoided: set[WorkerRecord], workers: list[WorkerRecord]) -> list[WorkerRecord]:
    return [worker for worker in workers if worker not in avoided] or workers
