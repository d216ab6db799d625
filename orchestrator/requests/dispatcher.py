"""The request lifecycle. Calls and worker reports go in; commands for workers and responses for clients come out."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from baton import messages
from baton.config import ClusterConfig, Role
from baton.errors import InvalidRequestError, OverloadedError
from baton.messages import Cancel, Command, Generate, Prefill, Report, RequestKey, Reserve, Token
from baton.request import Request, RequestType
from baton.response import FinishReason, Response
from kv_transfer.leases import Leases
from orchestrator.requests.flight import Flight, NewRequest, Stage
from orchestrator.requests.routing import ROUTERS, Pool, WorkerRecord

BETWEEN_PHASES_LIMIT_S = 600.0  # beyond the lease


class Ticket(NamedTuple):
    """A phase that has started."""

    global_id: int
    type: RequestType
    worker: int  # where it started, by index in its pool


class Decisions(NamedTuple):
    commands: dict[str, list[Command]]  # by worker, in order
    responses: list[Response]


class Dispatcher:
    def __init__(
        self,
        config: ClusterConfig,
        workers: Sequence[WorkerRecord],
        global_ids: Iterator[int],
        clock: Callable[[], float],
    ) -> None:
        def pool(phase: Role) -> Pool:
            section = config.section(phase) if config.section(phase).instances else config.mixed_servers
            return Pool(phase, workers, ROUTERS[section.router.type]())

        self.workers = {worker.name: worker for worker in workers}
        self._context_pool, self._generation_pool = pool(Role.CONTEXT), pool(Role.GENERATION)
        self._max_queue_size = config.max_queue_size
        self._global_ids = global_ids
        self._flights: dict[int, Flight] = {}
        self._parked: Leases[int, Flight] = Leases(config.lease_seconds + BETWEEN_PHASES_LIMIT_S, clock)
        self._decisions = Decisions(defaultdict(list), [])

    @property
    def can_serve(self) -> bool:
        return self._context_pool.can_serve and self._generation_pool.can_serve

    def has_room_for(self, num_requests: int) -> bool:
        return len(self._flights) + num_requests <= self._max_queue_size

    def require_room_for(self, num_requests: int) -> None:
        if not self.has_room_for(num_requests):
            raise OverloadedError(
                f"{len(self._flights)} requests are in flight, and {num_requests} more would pass "
                f"max_queue_size ({self._max_queue_size})"
            )

    def take_decisions(self) -> Decisions:
        decisions, self._decisions = self._decisions, Decisions(defaultdict(list), [])
        return decisions

    def submit(
        self,
        entries: Sequence[NewRequest | Request],
        owner: str | None = None,
        worker: int | None = None,
        batch: bool = False,
    ) -> list[Ticket]:
        """Starts all the entries or none. A plain Request is a generation-only one."""
        self._require_startable(entries, worker)
        chosen: dict[Pool, int] = {}

        def choose(pool: Pool, after: WorkerRecord | None = None) -> int:
            if worker is not None:
                return worker
            if not batch or pool not in chosen:
                chosen[pool] = pool.workers.index(pool.pick(after))
            return chosen[pool]

        tickets = []
        for entry in entries:
            if isinstance(entry, NewRequest):
                index = choose(self._context_pool)
                flight = self._start_context(entry, owner, self._context_pool.workers[index])
            else:
                flight = self._flight_continued_by(entry)
                index = choose(self._generation_pool, after=flight.context)
                self._parked.take(flight.key.global_id)
                flight.owner, flight.request = owner, entry
                self._start_generation(flight, self._generation_pool.workers[index])
            tickets.append(Ticket(flight.key.global_id, flight.request.type, index))
        return tickets

    def cancel(self, global_id: int, owner: str | None) -> None:
        flight = self._flights.get(global_id)
        if flight is None or flight.owner != owner:
            return
        if flight.stage is not Stage.BETWEEN_PHASES:
            flight.answer.finish_reason = FinishReason.CANCELLED
            self._decisions.responses.append(flight.take_response(ends_phase=True))
        self._abandon(flight)

    def cancel_all(self, owner: str) -> None:
        for global_id in list(self._flights):
            self.cancel(global_id, owner)

    def on_report(self, worker_name: str, report: Report) -> None:
        self.workers[worker_name].stats = report.stats
        for event in report.events:
            flight = self._flights.get(event.key.global_id)
            if isinstance(event, messages.PeerMessage):
                # Even for a request that has ended: a granted send must still be posted.
                self._send(self.workers[event.recipient], event)
            elif flight is None or flight.key != event.key:
                continue
            elif isinstance(event, Token):
                self._on_token(flight, event)
            elif isinstance(event, messages.Allocated):
                self._reserve_ahead(flight)
            elif isinstance(event, messages.Landed):
                flight.kv_bytes_moved = event.kv_bytes
            else:
                self._fail(flight, f"{worker_name}: {event.reason}")

    def on_worker_lost(self, worker_name: str, cause: str) -> None:
        lost = self.workers[worker_name]
        lost.alive = False
        for worker in self.workers.values():
            self._send(worker, messages.PeerLost(worker_name))
        for global_id in sorted(lost.requests):
            self._fail(self._flights[global_id], f"{worker_name} died: {cause}")

    def check_deadlines(self) -> None:
        for flight in self._parked.take_expired():
            self._abandon(flight)

    def _require_startable(self, entries: Sequence[NewRequest | Request], worker: int | None) -> None:
        new = [entry.request for entry in entries if isinstance(entry, NewRequest)]
        continued = [self._flight_continued_by(entry) for entry in entries if isinstance(entry, Request)]
        if len(set(continued)) < len(continued):
            raise InvalidRequestError("the same context_phase_params are given twice")
        if new:
            self._context_pool.require_available(worker)
        if continued or any(request.type is RequestType.CONTEXT_AND_GENERATION for request in new):
            self._generation_pool.require_available(worker if continued else None)
        self.require_room_for(len(new))

    def _flight_continued_by(self, request: Request) -> Flight:
        params = request.context_phase_params
        flight = self._flights.get(params.global_id) if params else None
        if flight is None or flight.stage is not Stage.BETWEEN_PHASES or flight.params != params:
            raise InvalidRequestError(
                "the context_phase_params are missing, unknown, used already, cancelled or expired"
            )
        flight.require_continued_by(request)
        return flight

    def _start_context(self, new: NewRequest, owner: str | None, worker: WorkerRecord) -> Flight:
        key = RequestKey(next(self._global_ids), attempt=0)
        flight = self._flights[key.global_id] = Flight(key, owner, *new, context=worker)
        if new.request.type is RequestType.CONTEXT_AND_GENERATION and new.task.max_tokens > 1:
            flight.generation = self._generation_pool.pick(after=worker)
            flight.generation.requests.add(key.global_id)
        worker.requests.add(key.global_id)
        if flight.generation is worker:
            flight.stage = Stage.GENERATION
            self._send(worker, Generate(key, new.task, outputs=[[]]))
        else:
            self._send(worker, Prefill(key, new.task))
        return flight

    def _reserve_ahead(self, flight: Flight) -> None:
        """Only once the context worker has its blocks, so that neither pool can be waiting for the other."""
        if flight.generation and flight.context.role.sends_to(flight.generation.role):
            flight.has_reserved = True
            self._send(flight.generation, Reserve(flight.key, flight.task, flight.context.name))

    def _start_generation(self, flight: Flight, worker: WorkerRecord) -> None:
        flight.stage, flight.generation = Stage.GENERATION, worker
        worker.requests.add(flight.key.global_id)
        linked = flight.context.role.sends_to(worker.role)
        if not linked:  # the released blocks are still cache hits, if this is the worker that has them
            self._send(flight.context, Cancel(flight.key))
        source = flight.context.name if linked else None
        self._send(worker, Generate(flight.key, flight.task, [flight.answer.token_ids.copy()], source))

    def _on_token(self, flight: Flight, token: Token) -> None:
        if token.position != len(flight.answer.token_ids):
            return
        if token.position == 0:
            flight.cached_tokens = token.cached_tokens
        flight.answer.add(token)
        ends_phase = True
        if token.finish_reason and flight.stage is Stage.CONTEXT and flight.has_reserved:
            self._abandon(flight)
        elif token.finish_reason:
            self._forget(flight)
        elif flight.answer.finish_reason:  # a stop string, which the workers know nothing of
            self._abandon(flight)
        elif flight.generation is None:
            flight.context.requests.remove(flight.key.global_id)
            flight.park()
            self._parked.hold(flight.key.global_id, flight)
        else:
            ends_phase = False
            if flight.stage is Stage.CONTEXT:
                flight.context.requests.remove(flight.key.global_id)
                self._start_generation(flight, flight.generation)
        if ends_phase or flight.request.streaming:
            self._decisions.responses.append(flight.take_response(ends_phase))

    def _fail(self, flight: Flight, error: str) -> None:
        response = Response(global_id=flight.key.global_id, client_id=flight.request.client_id, error=error)
        self._decisions.responses.append(response)
        self._abandon(flight)

    def _abandon(self, flight: Flight) -> None:
        self._forget(flight)
        self._send(flight.context, Cancel(flight.key))
        if flight.generation and flight.generation is not flight.context:
            self._send(flight.generation, Cancel(flight.key))

    def _forget(self, flight: Flight) -> None:
        global_id = flight.key.global_id
        del self._flights[global_id]
        self._parked.take(global_id)
        for worker in filter(None, (flight.context, flight.generation)):
            worker.requests.discard(global_id)

    def _send(self, worker: WorkerRecord, command: Command) -> None:
        if worker.alive:
            self._decisions.commands[worker.name].append(command)
