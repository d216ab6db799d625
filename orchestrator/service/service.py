"""What the front ends call: the dispatcher, joined to the event loop, the mailboxes and the workers."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, cast

from baton.config import ClusterConfig, Role, WorkerConfig
from baton.errors import UnavailableError
from baton.messages import Command, Report, WorkerInfo
from baton.request import Request, RequestType
from baton.response import Response
from orchestrator.dispatch.dispatcher import Dispatcher, SubmittedRequest
from orchestrator.dispatch.request_state import NewRequest
from orchestrator.dispatch.routing.worker_record import WorkerRecord, WorkerState
from orchestrator.dispatch.timeline import Arrival
from orchestrator.inputs.input_processor import InputProcessor
from orchestrator.inputs.media.speech import SpeechInputProcessor
from orchestrator.monitoring.dashboard.model_task import model_task
from orchestrator.monitoring.debug_tensors import DebugTensors
from orchestrator.monitoring.demand import Demand
from orchestrator.monitoring.monitor import Monitor
from orchestrator.monitoring.recorder import Recorder
from orchestrator.service.input_runner import InputRunner
from orchestrator.service.mailbox import Mailbox
from orchestrator.service.output_budget import OVER_BUDGET, callers_over_budget, would_fail_again
from orchestrator.utils.thread_pools import note_running_requests

_CHECK_INTERVAL_S = 0.25
_SHORTEST_CHECK_INTERVAL_S = 0.003  # a check looks at every request
_DRAIN_POLL_S = 0.05
_TRACE_PARENT_CHARS = 55

# the header of the call that is being served
trace_parent: ContextVar[str] = ContextVar("trace_parent", default="")


@dataclass(frozen=True)
class ResponseStream:
    global_ids: list[int]
    prompt_lengths: list[int]  # as the workers have them
    _mailbox: Mailbox

    async def next(self, will_keep: bool = False) -> list[Response]:
        """The responses that are ready, waiting for at least one. Empty once every request is final.

        A caller that gathers them into one reply says `will_keep`, so that they count against the answers' budget.
        """
        return await self._mailbox.take_all(will_keep)


class Service:
    """Use it on the event loop only."""

    scale: Callable[[Mapping[Role, int]], Awaitable[None]]  # set by whoever can start workers

    def __init__(
        self,
        config: ClusterConfig,
        input_processor: InputProcessor,
        dispatcher: Dispatcher[Recorder],
        send: Callable[[str, list[Command]], None],
    ) -> None:
        self.model_name = config.served_names[0]
        self.served_names = config.served_names
        self.model_names = config.model_names
        self.max_queue_size = config.max_queue_size
        self.limits = input_processor.limits
        self.intake_texts = input_processor.texts
        self.max_seq_len = (
            input_processor.texts.longest(self.limits)
            if input_processor.texts
            else self.limits.max_seq_len
        )
        self.coming: list[WorkerRecord] = []  # being added
        self.token_bytes = input_processor.token_bytes
        self.adapters = input_processor.adapters
        self.allowed_media_domains = config.allowed_media_domains
        self.intake_speech = (
            input_processor.encoder
            if isinstance(input_processor.encoder, SpeechInputProcessor)
            else None
        )
        self.monitor = Monitor(config, dispatcher, self.model_name, model_task(input_processor))
        self.model_fingerprint = ""  # set by whoever has read the model
        self.is_live = True  # until something breaks that only a restart can mend
        self._reception = InputRunner(input_processor, config.max_queue_tokens)
        self._dispatcher = dispatcher
        self._send = send
        self._debug_tensors = DebugTensors(config, send)
        self._mailboxes: dict[int, Mailbox] = {}  # by global ID, while a phase is running
        # their callers keep responses until the reply is written
        self._open_streams: set[Mailbox] = set()
        self._num_entering = 0  # requests that are being tokenised
        self._next_check_at = math.inf
        self._has_earlier_deadline = asyncio.Event()

    @property
    def workers(self) -> Mapping[str, WorkerRecord]:
        return self._dispatcher.workers

    def demand(self) -> Demand:
        meter = self._dispatcher.observer.demand
        return meter.read(self.workers.values(), time.monotonic(), self._dispatcher.held_back())

    @property
    def is_draining(self) -> bool:
        return self._dispatcher.is_draining

    def can_serve(self) -> bool:
        return self.is_live and self._dispatcher.can_serve

    def can_enqueue(self) -> bool:
        return self.can_serve() and self._dispatcher.has_room_for(self._num_entering + 1)

    def require_room(self, num_requests: int = 1) -> None:
        """For a refusal that costs no parsing or tokenising. The dispatcher checks again afterwards."""
        note_running_requests()
        self._dispatcher.require_room_for(num_requests, num_entering=self._num_entering)

    def status(self) -> dict[str, Any]:
        workers = [worker.status() for worker in (*self.workers.values(), *self.coming)]
        return {
            "workers": workers,
            "model": self.model_name,
            "model_fingerprint": self.model_fingerprint,
            "draining": self._dispatcher.is_draining,
            "adapters": list(self.adapters.named),
            "adapter_fingerprints": self.adapters.fingerprints,
        }

    async def drain(self, worker_name: str | None) -> None:
        """Of one worker, or with None of the cluster. It goes on if the caller stops waiting."""
        dispatcher = self._dispatcher
        if worker_name is None:
            dispatcher.drain_all()
            while dispatcher.is_draining and not dispatcher.is_drained and self.is_live:
                await asyncio.sleep(_DRAIN_POLL_S)
            if not dispatcher.is_draining:
                raise UnavailableError("the drain was undone before it had finished")
            return
        self.start_draining([worker_name])
        worker = self.workers[worker_name]
        while not worker.is_drained:
            if worker.state is not WorkerState.DRAINING:
                raise UnavailableError(f"{worker_name} became {worker.state} before it had drained")
            await asyncio.sleep(_DRAIN_POLL_S)

    def start_draining(self, worker_names: Sequence[str]) -> None:
        self._dispatcher.drain(*worker_names)
        self._act()

    def add_worker(self, worker: WorkerRecord, config: WorkerConfig) -> None:
        self.monitor.on_worker_added(worker, config)
        self._debug_tensors.enabled[worker.name] = config.debug_config is not None
        self._dispatcher.add_worker(worker)
        self._act()

    def set_role(self, worker_name: str, role: Role) -> None:
        self._dispatcher.set_role(worker_name, role)
        self._act()

    def remove_worker(self, worker_name: str) -> None:
        self._debug_tensors.settle(worker_name, None)
        self._dispatcher.remove_worker(worker_name)
        self._act()

    def resume(self, worker_name: str | None) -> None:
        self._dispatcher.resume(worker_name)
        self._act()

    async def debug_tensors(self, worker_name: str) -> bytes:
        return await self._debug_tensors.fetch(self._dispatcher.named(worker_name))

    async def load_adapter(
        self, key: str | int, config: bytes, parts: list[bytes], cache_salt: str
    ) -> None:
        await self._reception.load_adapter(key, config, parts, cache_salt)

    async def tokenize(self, request: Request, add_special_tokens: bool = True) -> list[int]:
        return await self._reception.tokenize(request, add_special_tokens)

    async def detokenize(self, token_ids: list[int]) -> str:
        return await self._reception.detokenize(token_ids)

    async def enqueue(
        self,
        requests: Sequence[Request],
        mailbox: Mailbox,
        owner: str | None = None,
        worker: int | None = None,
        batch: bool = False,
    ) -> list[SubmittedRequest]:
        """Starts all the requests or none.

        They go to the workers at once, unless they would fill every batch and the caller leaves the placing to Baton.
        """
        arrival = _arrival()
        entries = await self._admit(requests)
        is_ordinary = all(each.type is RequestType.CONTEXT_AND_GENERATION for each in requests)
        if len(entries) > 1 and is_ordinary and worker is None and not batch:
            new = cast(list[NewRequest], entries)
            if self._dispatcher.fills_the_workers(new):
                return self._track(self._dispatcher.submit_paced(new, owner, arrival), mailbox)
        return self._track(self._dispatcher.submit(entries, owner, worker, batch, arrival), mailbox)

    async def _admit(self, requests: Sequence[Request]) -> list[NewRequest | Request]:
        if num_new := sum(each.type is not RequestType.GENERATION_ONLY for each in requests):
            self.require_room(num_new)
        self._num_entering += num_new
        try:
            return await self._reception.admit(requests)
        finally:
            self._num_entering -= num_new

    def _track(self, tickets: list[SubmittedRequest], mailbox: Mailbox) -> list[SubmittedRequest]:
        """Has the responses of requests that were just submitted go to `mailbox`."""
        if self._dispatcher.next_deadline < self._next_check_at:
            self._has_earlier_deadline.set()
        for ticket in tickets:
            mailbox.running[ticket.global_id] = ticket
            self._mailboxes[ticket.global_id] = mailbox
        self._act()
        return tickets

    @asynccontextmanager
    async def stream(
        self, requests: Sequence[Request], owner: str | None = None
    ) -> AsyncIterator[ResponseStream]:
        """Runs one call's requests, which differ only in their prompts. Leaving cancels the unfinished ones."""
        mailbox = Mailbox()
        if len(requests) == 1:
            tickets = await self.enqueue(requests, mailbox, owner)
        else:
            arrival = _arrival()
            entries = cast(list[NewRequest], await self._admit(requests))
            tickets = self._track(self._dispatcher.submit_paced(entries, owner, arrival), mailbox)
        self._open_streams.add(mailbox)
        try:
            yield ResponseStream(
                [each.global_id for each in tickets],
                [each.prompt_length for each in tickets],
                mailbox,
            )
        finally:
            self._open_streams.remove(mailbox)
            for global_id in list(mailbox.running):
                self._dispatcher.cancel(global_id, owner)
            self._act()

    def cancel(self, global_id: int, owner: str | None) -> None:
        self._dispatcher.cancel(global_id, owner)
        self._act()

    def cancel_all(self, owner: str) -> None:
        self._dispatcher.cancel_all(owner)
        self._act()

    def on_report(self, worker_name: str, report: Report) -> None:
        if report.tensors:
            self._debug_tensors.settle(worker_name, report.tensors)
        self._dispatcher.on_report(worker_name, report)
        self._act()

    def on_worker_lost(self, worker_name: str, cause: str) -> None:
        self._debug_tensors.settle(worker_name, None)
        self._dispatcher.on_worker_lost(worker_name, cause)
        self._act()

    def on_worker_starting(self, worker_name: str) -> None:
        self._dispatcher.on_worker_starting(worker_name)

    def on_worker_replaced(self, worker_name: str, process: WorkerInfo) -> None:
        self._dispatcher.on_worker_replaced(worker_name, process)
        self._act()

    async def keep_time(self) -> None:
        """Checks the deadlines for as long as the service lives: regularly, and when an allotted time ends."""
        measured_at = -math.inf
        while True:
            if self._mailboxes:
                note_running_requests()
            now = time.monotonic()
            if now >= measured_at + _CHECK_INTERVAL_S:
                measured_at = now
                self._enforce_answer_budget()
            self._dispatcher.check_deadlines()
            self._act()
            wait_s = min(
                max(self._dispatcher.next_deadline - now, _SHORTEST_CHECK_INTERVAL_S),
                _CHECK_INTERVAL_S,
            )
            self._next_check_at = now + wait_s
            self._has_earlier_deadline.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    await self._has_earlier_deadline.wait()

    def _enforce_answer_budget(self) -> None:
        finished = [mailbox for mailbox in self._open_streams if not mailbox.running]
        for mailbox, num_bytes in callers_over_budget(
            self._dispatcher.req_states(), self._mailboxes, finished
        ).items():
            for global_id in mailbox.running:
                mailbox.discard(global_id)
                self._dispatcher.fail(
                    global_id, OVER_BUDGET, is_invalid=would_fail_again(num_bytes)
                )

    def _act(self) -> None:
        commands, responses = self._dispatcher.take_decisions()
        for worker_name, batch in commands.items():
            self._send(worker_name, batch)
        for response in responses:
            self._mailboxes[response.global_id].put(response)
            if response.is_final:
                del self._mailboxes[response.global_id]


def _arrival() -> Arrival:
    return Arrival(time.monotonic(), time.time(), trace_parent.get()[:_TRACE_PARENT_CHARS])
