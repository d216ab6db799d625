"""The request lifecycle. Calls and worker reports go in; commands for workers and responses for clients come out."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from baton import messages
from baton.config import ClusterConfig, Role
from baton.errors import BatonError, InvalidRequestError, UnavailableError
from baton.messages import BeamStep, Command, Report, RequestKey, Token, WorkerInfo, WorkerStats
from baton.request import Request, RequestType
from baton.response import OUT_OF_TRIES, FinishReason, Response
from orchestrator.dispatch.call_pacer import CallPacer
from orchestrator.dispatch.link_manager import LinkManager
from orchestrator.dispatch.observer import DispatchObserver
from orchestrator.dispatch.phase_coordinator import PhaseCoordinator
from orchestrator.dispatch.request_state import NewRequest, RequestStage, RequestState, log_request
from orchestrator.dispatch.request_table import RequestTable
from orchestrator.dispatch.routing.worker_pool import WorkerPool
from orchestrator.dispatch.routing.worker_record import DeliveredLoras, WorkerRecord, WorkerState
from orchestrator.dispatch.timeline import Arrival, RequestTimeline

BETWEEN_PHASES_LIMIT_S = 600.0  # beyond the lease
# in a drain, for clients to collect their last responses or to ask for their second phase
LINGER_S = 1.0
_MAX_CAUSE_CHARS = 300  # the log has it whole

ObserverT = TypeVar("ObserverT", bound=DispatchObserver)


class SubmittedRequest(NamedTuple):
    """A phase that has started."""

    global_id: int
    type: RequestType
    # where it started, by index in its pool, unless that had no worker ready or it is paced
    worker: int | None
    # each response has the earlier ones' too, and so can take the place of one
    repeats_tokens: bool = False
    prompt_length: int = 0


class Decisions(NamedTuple):
    commands: dict[str, list[Command]]  # by worker, in order
    responses: list[Response]


class Dispatcher(Generic[ObserverT]):
    def __init__(
        self,
        config: ClusterConfig,
        workers: Sequence[WorkerRecord],
        global_ids: Iterator[int],
        clock: Callable[[], float],
        observer: ObserverT,
    ) -> None:
        # of the allotted times; the other deadlines can wait for a regular check
        self.next_deadline = math.inf
        self.observer = observer
        self._config = config
        self._global_ids = global_ids
        self._clock = clock
        self._links = LinkManager(config.max_links, self._send, clock)
        self._coordinator = PhaseCoordinator(config, self._links, self._send, clock)
        self._pacer = CallPacer(
            lambda req_state: self._coordinator.start(req_state, req_state.context),
            self._preempt,
            clock,
        )
        self._set_workers(workers)
        self._running = RequestTable(config.max_queue_size, config.max_queue_tokens)
        # Apart from those, so that context results which nobody continues keep nobody out.
        self._parked = RequestTable(config.max_queue_size, config.max_queue_tokens)
        self._decisions = Decisions(defaultdict(list), [])
        self._grace_ends_at = math.inf
        self._phase_ended_at = -math.inf

    def take_decisions(self) -> Decisions:
        self._pacer.pace()
        self._coordinator.start_last_try()
        decisions = self._decisions
        self._decisions = Decisions(defaultdict(list), [])
        return decisions

    # Clients' calls

    @property
    def can_serve(self) -> bool:
        return not self.is_draining and self._has_ready_worker()

    def has_room_for(self, num_requests: int) -> bool:
        return self._running.has_room_for(num_requests, num_requests)

    def require_room_for(
        self, num_requests: int, num_tokens: int = 1, num_entering: int = 0, bulk_bytes: int = 0
    ) -> None:
        try:
            if not self.can_serve:
                raise UnavailableError(
                    "the cluster is draining" if self.is_draining else "no worker is ready"
                )
            self._running.require_room_for(num_requests, num_tokens, num_entering)
            self._running.require_room_for_bulk(bulk_bytes)
        except BatonError as error:
            self.observer.on_refusal(error, num_requests)
            raise

    def submit(
        self,
        entries: Sequence[NewRequest | Request],
        owner: str | None = None,
        worker: int | None = None,
        batch: bool = False,
        arrival: Arrival | None = None,
    ) -> list[SubmittedRequest]:
        """Starts all the entries or none. A plain Request is a generation-only one."""
        pools = [self._pool_of(entry) for entry in entries]
        chosen = {pool: None if worker is None else pool.ready_worker(worker) for pool in pools}
        self._require_startable(entries)
        tickets = []
        for entry, pool in zip(entries, pools, strict=True):
            if isinstance(entry, NewRequest):
                req_state = self._admit(
                    entry, owner, arrival or Arrival(self._clock(), unix_time=0.0)
                )
                self._coordinator.start(req_state, chosen[pool], may_skip_context=not batch)
                started_on = req_state.context
            else:
                req_state = self._parked_for(entry)
                self._parked.discard(req_state)
                req_state.owner = owner
                req_state.request = entry
                self._coordinator.start_generation(req_state, chosen[pool])
                started_on = req_state.generation
            self._add_running(req_state)
            if batch:
                chosen[pool] = started_on
            tickets.append(_ticket_of(req_state, pool.index_of(started_on)))
        return tickets

    def submit_paced(
        self, entries: Sequence[NewRequest], owner: str | None, arrival: Arrival
    ) -> list[SubmittedRequest]:
        """Like `submit`, but the requests reach the workers a window at a time."""
        self._require_startable(entries)
        req_states = [self._admit(entry, owner, arrival) for entry in entries]
        for req_state in req_states:
            self._add_running(req_state)
        self._pacer.add_call(req_states)
        return [_ticket_of(req_state, worker=None) for req_state in req_states]

    def fills_the_workers(self, entries: Sequence[NewRequest]) -> bool:
        """Whether these have more sequences than the workers' batches have places."""
        return sum(each.tokenized.width for each in entries) > self._pacer.num_places

    def fail(self, global_id: int, error: str, is_invalid: bool = False) -> None:
        """Ends a running request with an error."""
        if req_state := self._running.get(global_id):
            self._fail(req_state, error, is_invalid)

    def cancel(self, global_id: int, owner: str | None) -> None:
        if (req_state := self._running.get(global_id)) and req_state.owner == owner:
            self._cut_short(req_state, FinishReason.CANCELLED)
        elif (req_state := self._parked.get(global_id)) and req_state.owner == owner:
            self._drop_parked(req_state)

    def cancel_all(self, owner: str) -> None:
        for req_state in self.req_states():
            self.cancel(req_state.key.global_id, owner)

    # Administration

    @property
    def num_running(self) -> int:
        return len(self._running)

    def req_states(self) -> list[RequestState]:
        return [*self._running, *self._parked]

    def held_back(self) -> list[RequestState]:
        """The requests of paced calls that wait for their turn, and so are in no worker's queue."""
        return self._pacer.held_back()

    def named(self, worker_name: str) -> WorkerRecord:
        if worker_name not in self.workers:
            raise InvalidRequestError(
                f"there is no worker {worker_name[:100]!r}, only {', '.join(self.workers)}"
            )
        return self.workers[worker_name]

    @property
    def is_draining(self) -> bool:
        return self._grace_ends_at < math.inf

    @property
    def is_drained(self) -> bool:
        """Whether every request has ended, and the workers have confirmed that.

        It does not wait for a worker that holds a context result under its lease, nor for any worker beyond the grace.
        """
        now = self._clock()
        if not self.is_draining or self._running or now - self._phase_ended_at < LINGER_S:
            return False
        if now >= self._grace_ends_at + LINGER_S:
            return True
        holders = {req_state.context for req_state in self._parked if req_state.may_be_held}
        return all(
            worker.is_idle
            for worker in self.workers.values()
            if worker.is_alive and worker not in holders
        )

    def drain_all(self) -> None:
        self._grace_ends_at = min(
            self._grace_ends_at, self._clock() + self._config.drain_grace_seconds
        )

    def drain(self, *worker_names: str) -> None:
        """Moves the workers' requests away, except those that no other worker has the room for."""
        workers = list(map(self.named, worker_names))
        if down := next((each for each in workers if not each.is_alive), None):
            raise InvalidRequestError(f"{down.name} is {down.state}, so it has nothing to drain")
        ready = [each for each in self.workers.values() if each.state is WorkerState.READY]
        if ready and set(ready) <= set(workers):
            names = " or ".join(each.name for each in ready)
            raise InvalidRequestError(
                f"{names} is the only worker that is ready: drain the whole cluster"
            )
        for worker in workers:
            worker.state = WorkerState.DRAINING
        for worker in workers:
            for req_state in filter(self._coordinator.can_place, self._req_states_on(worker)):
                self._fail_over(req_state, "drain", f"{worker.name} is draining")
        for req_state in self._parked:
            if req_state.context in workers:
                self._coordinator.release_hold(req_state)

    def resume(self, worker_name: str | None) -> None:
        """Undoes a worker's drain, or with None every drain."""
        if worker_name is None:
            self._grace_ends_at = math.inf
        for worker in self.workers.values() if worker_name is None else [self.named(worker_name)]:
            if worker.state is WorkerState.DRAINING:
                worker.state = WorkerState.READY
        self._coordinator.retry_waiting()

    def add_worker(self, worker: WorkerRecord) -> None:
        self.observer.on_worker_added(worker.name)
        self._set_workers([*self.workers.values(), worker])
        self._coordinator.retry_waiting()

    def set_role(self, worker_name: str, role: Role) -> None:
        """The requests that it has go on there."""
        self.workers[worker_name].role = role
        self._set_workers(list(self.workers.values()))
        self._coordinator.retry_waiting()

    def remove_worker(self, worker_name: str) -> None:
        self.on_worker_lost(worker_name, "it was removed")
        self._set_workers([each for each in self.workers.values() if each.name != worker_name])

    # News of workers, and of the time

    def on_report(self, worker_name: str, report: Report) -> None:
        worker = self.workers[worker_name]
        now = self._clock()
        self.observer.on_report(worker, report, now)
        worker.stats = report.stats
        if worker.load_estimate.mirror.follow(report, now):
            self._send(worker, messages.ListBlocks())
        for event in report.events:
            if isinstance(event, messages.PeerMessage):
                # Even for a request that has ended: a granted send must still be posted.
                if recipient := self.workers.get(event.recipient):
                    self._send(recipient, event)
                if (
                    req_state := self._running.get(event.key.global_id)
                ) and req_state.key == event.key:
                    req_state.note_progress(now)
                    if isinstance(event, messages.Grant) and event.accepted:
                        self.observer.on_transfer_granted(req_state, now)
            elif isinstance(event, messages.LinkMessage):
                self._links.on_event(worker_name, event)
                self._coordinator.retry_waiting()
            elif (
                req_state := self._running.get(event.key.global_id)
            ) is None or req_state.key != event.key:
                continue
            elif isinstance(event, (Token, BeamStep)):
                self._on_token(req_state, event, now)
            else:
                self._on_event(req_state, worker, event, now)

    def on_worker_lost(self, worker_name: str, cause: str) -> None:
        lost = self.workers[worker_name]
        # the supervisor calls again with a better cause, and for each replacement that fails
        if lost.is_alive:
            lost.deaths += 1
        lost.state = WorkerState.DEAD
        lost.last_death = cause[:_MAX_CAUSE_CHARS]
        lost.stats = WorkerStats()
        lost.load_estimate.mirror.reset()
        self._links.reset(lost)
        for req_state in self._req_states_on(lost):
            recover = self._try_again if lost in req_state.received_by else self._fail_over
            recover(req_state, "worker_lost", f"{worker_name} died: {lost.last_death}")
        self._coordinator.retry_waiting()

    def on_worker_starting(self, worker_name: str) -> None:
        worker = self.workers[worker_name]
        worker.state = WorkerState.STARTING
        worker.restarts += 1

    def on_worker_replaced(self, worker_name: str, process: WorkerInfo) -> None:
        worker = self.workers[worker_name]
        worker.process = process
        worker.stats = process.stats
        worker.deliveries = DeliveredLoras()
        worker.commands_sent = 0
        worker.load_estimate.mirror.reset()
        self._links.reset(worker)  # before it counts as alive: the new process has no link to close
        worker.state = WorkerState.READY
        self._links.open_due()
        self._coordinator.retry_waiting()

    def check_deadlines(self) -> None:
        now = self._clock()
        config = self._config
        self._update_held_back_idle_times(now)
        for req_state in [
            each for each in self._running if each.is_overdue(now, config.max_idle_seconds)
        ]:
            self._cut_short(req_state, FinishReason.TIMED_OUT)
        for req_state in list(self._running) if now >= self._grace_ends_at else []:
            self._fail(
                req_state,
                f"the cluster is draining, and its {config.drain_grace_seconds:g} s of grace are over",
            )
        parked_limit_s = config.lease_seconds + BETWEEN_PHASES_LIMIT_S
        for req_state in [
            each for each in self._parked if each.idle_seconds(now) >= parked_limit_s
        ]:
            self._drop_parked(req_state)
        self.next_deadline = min(
            (req_state.deadline for req_state in self._running), default=math.inf
        )
        self._links.open_due()
        self._coordinator.retry_waiting()

    def _has_ready_worker(self) -> bool:
        return any(worker.state is WorkerState.READY for worker in self.workers.values())

    def _update_held_back_idle_times(self, now: float) -> None:
        """Counts a paced request's wait against max_idle_seconds only while no worker is ready."""
        has_ready_worker = self._has_ready_worker()
        for req_state in self.held_back():
            if has_ready_worker:
                req_state.idle_since = None
            elif req_state.idle_since is None:
                req_state.idle_since = now

    def _set_workers(self, workers: Sequence[WorkerRecord]) -> None:
        """In a new dict, because another thread reads it for the metrics."""
        self.workers = {
            worker.name: worker for role in Role for worker in workers if worker.role is role
        }
        self._coordinator.set_workers(list(self.workers.values()))
        self._pacer.set_workers(workers)

    def _pool_of(self, entry: NewRequest | Request) -> WorkerPool:
        return (
            self._coordinator.context_pool
            if isinstance(entry, NewRequest)
            else self._coordinator.generation_pool
        )

    def _require_startable(self, entries: Sequence[NewRequest | Request]) -> None:
        """A second phase was admitted with its first, so it needs no room."""
        continued = [self._parked_for(entry) for entry in entries if isinstance(entry, Request)]
        if len(set(continued)) < len(continued):
            raise InvalidRequestError("the same context_phase_params are given twice")
        if new := [entry for entry in entries if isinstance(entry, NewRequest)]:
            num_tokens = sum(each.prompt.length for each in new)
            bulk_bytes = sum(each.bulk_bytes for each in new)
            self.require_room_for(len(new), num_tokens, bulk_bytes=bulk_bytes)

    def _admit(self, new: NewRequest, owner: str | None, arrival: Arrival) -> RequestState:
        allotted_ms = new.request.allotted_time_ms
        deadline = math.inf if allotted_ms is None else self._clock() + allotted_ms / 1000
        return RequestState(
            RequestKey(next(self._global_ids), attempt=0),
            owner,
            *new,
            RequestTimeline(arrival),
            deadline,
        )

    def _add_running(self, req_state: RequestState) -> None:
        self._running.add(req_state)
        self._pacer.add(req_state)
        self.next_deadline = min(self.next_deadline, req_state.deadline)

    def _parked_for(self, request: Request) -> RequestState:
        params = request.context_phase_params
        req_state = self._parked.get(params.global_id) if params else None
        if req_state is None or not req_state.is_named_by(params):
            raise InvalidRequestError(
                "the context_phase_params are missing, unknown, used already, cancelled or expired"
            )
        req_state.require_continued_by(request)
        return req_state

    def _req_states_on(self, worker: WorkerRecord) -> list[RequestState]:
        return [
            req_state for req_state in self._running if req_state.key.global_id in worker.requests
        ]

    def _on_event(
        self, req_state: RequestState, worker: WorkerRecord, event: messages.Event, now: float
    ) -> None:
        match event:
            case messages.ProgressEvent():
                self.observer.on_progress(req_state, worker, event, now)
                self._coordinator.revise_load(req_state, worker, event)
            case messages.Received():
                req_state.received_by.add(worker)
            case messages.PromptScores():
                req_state.output_sink.add_prompt_scores(event)
            case messages.Allocated():
                self._coordinator.reserve_generation_blocks(req_state)
            case messages.CatchingUp():
                req_state.note_progress(now)
            case messages.KvReceived():
                req_state.kv_bytes_moved += event.kv_bytes
                req_state.may_be_held = False
                self.observer.on_kv_received(req_state, event.kv_bytes, now)
            case messages.Failed(is_invalid=True):
                self._fail(req_state, event.reason, is_invalid=True)
            case messages.Failed():
                log_request(
                    logging.WARNING, req_state, "failed on %s: %s", worker.name, event.reason
                )
                req_state.failed_on.add(worker)
                self._try_again(req_state, "failed", f"{worker.name}: {event.reason}")

    def _on_token(self, req_state: RequestState, token: Token | BeamStep, now: float) -> None:
        history = req_state.history
        is_context = req_state.stage is RequestStage.CONTEXT
        if is_context and history.has_begun:  # after a restart: the client has had this token
            self._coordinator.end_context(req_state)
            self._coordinator.hand_over(req_state)
            return
        if not history.add(token):
            return
        stopped_index = None
        if isinstance(token, Token) and req_state.output_sink.add_token(token):
            stopped_index = token.sequence_index
            history.stop_sequence(stopped_index)
        if token.position == 0:
            req_state.cached_tokens = token.cached_tokens
        if req_state.failed_tries:
            self._coordinator.poison_guard.on_token(req_state, token)
        if not (is_context or req_state.is_generating):
            self._coordinator.on_generating(req_state)
        self.observer.on_token(req_state, token.position, now)
        req_state.idle_since = now
        if history.is_finished:
            responses = _take_last_responses(req_state)
            self._end(req_state, responses, has_finished=not history.has_hit_stop_string)
            return
        if stopped_index is not None:
            self._coordinator.stop_sequence(req_state, stopped_index)
        if not history.has_begun:
            return
        if is_context:
            self._coordinator.end_context(req_state)
            if req_state.generation is None:
                self._park(req_state)
                return
            self._coordinator.hand_over(req_state)
        if req_state.request.streaming:
            responses = req_state.output_sink.take_responses(req_state.key.global_id)
            self._decisions.responses.extend(responses)

    def _park(self, req_state: RequestState) -> None:
        self._coordinator.poison_guard.clear(req_state)
        req_state.park()
        while not self._parked.has_room_for(
            1, len(req_state.tokenized.prompt), req_state.bulk_bytes
        ):
            self._drop_parked(self._parked.oldest_of_largest_owner())
        self._parked.add(req_state)
        self._end_phase(req_state, _take_last_responses(req_state))

    def _drop_parked(self, req_state: RequestState) -> None:
        self._parked.discard(req_state)
        self._coordinator.withdraw(req_state)
        self.observer.on_end(
            req_state, FinishReason.CANCELLED.value, req_state.timeline.last_token or self._clock()
        )

    def _fail_over(self, req_state: RequestState, cause: str, details: str) -> None:
        self.observer.on_failover(req_state, cause, details, self._clock())
        self._coordinator.restart(req_state)

    def _preempt(self, req_state: RequestState) -> None:
        self.observer.on_held_back(req_state, self._clock())
        self._coordinator.unplace(req_state)
        req_state.idle_since = None  # waiting for its turn is not a lack of progress

    def _try_again(self, req_state: RequestState, cause: str, details: str) -> None:
        req_state.failed_tries += 1
        if req_state.failed_tries < self._config.max_request_tries:
            self._fail_over(req_state, cause, details)
        else:
            self._fail(
                req_state,
                f"{OUT_OF_TRIES} {req_state.failed_tries} tries (max_request_tries); in the last, {details}",
            )

    def _cut_short(self, req_state: RequestState, reason: FinishReason) -> None:
        req_state.output_sink.cut_short(reason)
        self._end(req_state, _take_last_responses(req_state))

    def _fail(self, req_state: RequestState, error: str, is_invalid: bool = False) -> None:
        global_id = req_state.key.global_id
        # A worker's reason for an invalid request may quote it.
        log_request(
            logging.WARNING,
            req_state,
            "failed: %s",
            "it cannot be answered as it is" if is_invalid else error,
        )
        response = req_state.output_sink.build_error_response(global_id, error, is_invalid)
        self._end(req_state, [response])

    def _end(
        self, req_state: RequestState, responses: list[Response], has_finished: bool = False
    ) -> None:
        self._coordinator.withdraw(req_state, has_finished)
        self._end_phase(req_state, responses)
        last = responses[-1].result
        self.observer.on_end(req_state, str(last.finish_reason) if last else "error", self._clock())

    def _end_phase(self, req_state: RequestState, responses: list[Response]) -> None:
        self._running.discard(req_state)
        self._pacer.discard(req_state)
        self._phase_ended_at = self._clock()
        self._decisions.responses.extend(responses)

    def _send(self, worker: WorkerRecord, command: Command) -> None:
        if not worker.is_alive:
            return
        commands = self._decisions.commands[worker.name]
        if isinstance(command, messages.RequestCommand):
            worker.commands_sent += 1
        if isinstance(command, messages.RequestCommand) and (lora := command.tokenized.lora):
            commands += worker.deliveries.commands_for(
                command, lora, self._config.lora_config.host_cache_size
            )
        else:
            commands.append(command)


def _take_last_responses(req_state: RequestState) -> list[Response]:
    phase_end = req_state.describe_phase_end()
    return req_state.output_sink.take_responses(req_state.key.global_id, phase_end)


def _ticket_of(req_state: RequestState, worker: int | None) -> SubmittedRequest:
    repeats_tokens = (
        req_state.request.return_all_generated_tokens or req_state.tokenized.beams is not None
    )
    return SubmittedRequest(
        req_state.key.global_id,
        req_state.request.type,
        worker,
        repeats_tokens,
        len(req_state.tokenized.prompt),
    )
