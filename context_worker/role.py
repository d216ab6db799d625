"""A prompt's way through a context worker: prefilling, then leased until it is pulled.

A prompt that is pulled while it is still prefilling needs no lease: its blocks are offered as they fill.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from baton.messages import Allocated, Event, Failed, Grant, Offer, Prefill, Pull, RequestKey, Token, Unavailable
from kv_transfer.leases import Leases
from kv_transfer.ledger import Ledger, LinkEnd, Transfer
from kv_transfer.plan import TransferPlanner
from model_engine.request import EngineRequest
from model_engine.scheduler import Scheduler


@dataclass
class _Sending:
    """Offered blocks stay put, even through a cancel: the receiver may be about to cache what it is sent.

    That needs no deadline of its own. A live receiver answers every offer, and a silent one is declared dead.
    """

    request: EngineRequest
    unsettled: dict[int, Transfer] = field(default_factory=dict)  # by sequence number


class ContextRole:
    def __init__(
        self,
        name: str,
        scheduler: Scheduler,
        planner: TransferPlanner,
        emit: Callable[[Event], None],
        clock: Callable[[], float],
        lease_s: float,
    ) -> None:
        self.kv_bytes_sent = 0
        self.ledgers: dict[str, Ledger[_Sending]] = {}
        self._name, self._scheduler, self._planner, self._emit = name, scheduler, planner, emit
        self._prefilling: dict[RequestKey, EngineRequest] = {}
        self._unallocated: deque[EngineRequest] = deque()  # in the order that the scheduler admits them
        self._early_pulls: dict[RequestKey, Pull] = {}  # of prompts that are prefilling, less what has been offered
        self._leases: Leases[RequestKey, EngineRequest] = Leases(lease_s, clock)

    def add_link(self, peer: str, link: LinkEnd) -> None:
        self.ledgers[peer] = Ledger(link)

    def prefill(self, command: Prefill) -> None:
        self._prefilling[command.key] = request = EngineRequest(command.key, command.task, outputs=[[]], decodes=False)
        self._unallocated.append(request)
        self._scheduler.add(request)

    def announce_allocated(self) -> None:
        """After a step is planned: names the prompts that it begins and does not finish."""
        while self._unallocated and (self._unallocated[0].ended or self._unallocated[0].sequences[0].block_tables):
            request = self._unallocated.popleft()
            if not request.ended and request.sequences[0].num_unscheduled:
                self._emit(Allocated(request.key))

    def offer_computed(self) -> None:
        """After a step is applied. Only full blocks are offered, because a step in flight may write to the next."""
        for key, pull in self._early_pulls.items():
            request = self._prefilling[key]
            full_blocks = request.sequences[0].num_computed // self._planner.tokens_per_block
            if full_blocks > pull.first_block:
                self._offer(request, pull, full_blocks)
                self._early_pulls[key] = replace(pull, first_block=full_blocks)

    def on_output(self, output: Token | Failed) -> None:
        request, pull = self._prefilling.pop(output.key, None), self._early_pulls.pop(output.key, None)
        if request and not request.ended:
            self._scheduler.suspend(request)
            self._leases.hold(request.key, request)
            if pull:
                self.on_pull(pull)

    def cancel(self, key: RequestKey) -> None:
        self._early_pulls.pop(key, None)
        if request := self._prefilling.pop(key, None) or self._leases.take(key):
            self._scheduler.end(request)

    def expire_leases(self) -> None:
        for request in self._leases.take_expired():
            self._scheduler.end(request)

    def on_pull(self, pull: Pull) -> None:
        if pull.key in self._prefilling:
            self._early_pulls[pull.key] = pull
            self.offer_computed()
        elif request := self._leases.take(pull.key):
            self._offer(request, pull, self._planner.blocks_for(len(request.task.prompt)))
            self._scheduler.end(request)
        else:
            self._emit(Unavailable(self._name, pull.sender, pull.key))

    def on_grant(self, grant: Grant) -> None:
        ledger = self.ledgers.get(grant.sender)
        if ledger is None or ledger.link.epoch != grant.epoch:
            return
        transfer = ledger.jobs[grant.key].unsettled[grant.sequence_number]
        if grant.accepted:
            ledger.link.post(transfer)
        else:
            self._settle(ledger, transfer)

    def on_transferred(self, peer: str, transfer: Transfer) -> None:
        self.kv_bytes_sent += transfer.piece.num_bytes
        if ledger := self.ledgers.get(peer):
            self._settle(ledger, transfer)

    def close_link(self, peer: str) -> None:
        if ledger := self.ledgers.pop(peer, None):
            ledger.link.close()
            for key, sending in ledger.jobs.items():
                self._scheduler.unpin(sending.request)
                self._emit(Unavailable(self._name, peer, key))

    def _offer(self, request: EngineRequest, pull: Pull, end_block: int) -> None:
        key, peer = pull.key, pull.sender
        if (ledger := self.ledgers.get(peer)) is None:
            self._emit(Unavailable(self._name, peer, key))
            return
        for piece in self._planner.pieces(pull.first_block, end_block):
            if key not in ledger.jobs:
                ledger.jobs[key] = _Sending(request)
                self._scheduler.pin(request)
            number = ledger.next_sequence_number
            ledger.next_sequence_number += 1
            ledger.jobs[key].unsettled[number] = Transfer.of(key, number, piece, request.sequences[0].block_tables)
            self._emit(Offer(self._name, peer, key, ledger.link.epoch, number, piece))

    def _settle(self, ledger: Ledger[_Sending], transfer: Transfer) -> None:
        sending = ledger.jobs[transfer.key]
        del sending.unsettled[transfer.sequence_number]
        if not sending.unsettled:
            self._scheduler.unpin(ledger.jobs.pop(transfer.key).request)
