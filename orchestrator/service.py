"""What the front ends call: the dispatcher, joined to the event loop, the mailboxes and the workers."""

import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass
from typing import Any

from baton.config import ClusterConfig
from baton.messages import Command, Report
from baton.request import Request, RequestType
from baton.response import Response
from orchestrator.requests.dispatcher import Dispatcher
from orchestrator.requests.intake import Intake
from orchestrator.requests.mailbox import Mailbox
from orchestrator.requests.reception import Reception

log = logging.getLogger("baton")


@dataclass(frozen=True)
class ResponseStream:
    global_ids: list[int]
    _mailbox: Mailbox

    async def next(self) -> list[Response]:
        """The responses that are ready, waiting for at least one. Empty once every request is final."""
        return await self._mailbox.take_all()


class Service:
    """Use it on the event loop only."""

    def __init__(
        self, config: ClusterConfig, intake: Intake, dispatcher: Dispatcher, send: Callable[[str, list[Command]], None]
    ) -> None:
        self.model_name = config.served_model_name or config.model
        self.model_names = frozenset({self.model_name, config.model})
        self.max_queue_size = config.max_queue_size
        self.max_seq_len = intake.max_seq_len
        self._reception, self._dispatcher, self._send = Reception(intake), dispatcher, send
        self._mailboxes: dict[int, Mailbox] = {}  # by global ID, while a phase is running

    def can_serve(self) -> bool:
        return self._dispatcher.can_serve

    def can_enqueue(self) -> bool:
        return self._dispatcher.can_serve and self._dispatcher.has_room_for(1)

    def status(self) -> dict[str, Any]:
        workers = [
            {
                "name": worker.name,
                "role": worker.role.value,
                "state": "ready" if worker.alive else "dead",
                "pid": worker.pid,
                "node": worker.node,
                "requests": len(worker.requests),
                "kv_blocks": asdict(worker.stats.kv_blocks),
                "kv_bytes_sent": worker.stats.kv_bytes_sent,
                "kv_bytes_received": worker.stats.kv_bytes_received,
                "prefill_tokens": worker.stats.prefill_tokens,
            }
            for worker in self._dispatcher.workers.values()
        ]
        return {"workers": workers, "model": self.model_name}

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
    ) -> list[int]:
        """Starts all the requests or none."""
        # Before tokenising, so that a refusal is quick. The dispatcher checks again afterwards.
        self._dispatcher.require_room_for(sum(each.type is not RequestType.GENERATION_ONLY for each in requests))
        entries = await self._reception.admit(requests)
        tickets = self._dispatcher.submit(entries, owner, worker, batch)
        for ticket in tickets:
            mailbox.running[ticket.global_id] = ticket
            self._mailboxes[ticket.global_id] = mailbox
        self._act()
        return [ticket.global_id for ticket in tickets]

    @asynccontextmanager
    async def stream(self, requests: Sequence[Request], owner: str | None = None) -> AsyncIterator[ResponseStream]:
        """Runs requests for a caller that stays. Leaving cancels those that have not finished."""
        mailbox = Mailbox()
        global_ids = await self.enqueue(requests, mailbox, owner)
        try:
            yield ResponseStream(global_ids, mailbox)
        finally:
            for global_id in list(mailbox.running):
                self.cancel(global_id, owner)

    def cancel(self, global_id: int, owner: str | None) -> None:
        self._dispatcher.cancel(global_id, owner)
        self._act()

    def cancel_all(self, owner: str) -> None:
        self._dispatcher.cancel_all(owner)
        self._act()

    def on_report(self, worker_name: str, report: Report) -> None:
        self._dispatcher.on_report(worker_name, report)
        if not report.events:  # heartbeats make this a regular call
            self._dispatcher.check_deadlines()
        self._act()

    def on_worker_lost(self, worker_name: str, cause: str) -> None:
        log.error("%s died: %s", worker_name, cause)
        self._dispatcher.on_worker_lost(worker_name, cause)
        self._act()

    def _act(self) -> None:
        commands, responses = self._dispatcher.take_decisions()
        for worker_name, batch in commands.items():
            self._send(worker_name, batch)
        for response in responses:
            self._mailboxes[response.global_id].put(response)
            if response.is_final:
                del self._mailboxes[response.global_id]
