"""A prompt's way through a context worker: prefilling, leased, then sending."""

from collections.abc import Callable
from dataclasses import dataclass

from baton.messages import Event, Failed, Grant, Offer, Prefill, Pull, RequestKey, Token, Unavailable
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
    unsettled: dict[int, Transfer]  # by sequence number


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
        self._leases: Leases[RequestKey, EngineRequest] = Leases(lease_s, clock)

    def add_link(self, peer: str, link: LinkEnd) -> None:
        self.ledgers[peer] = Ledger(link)

    def prefill(self, command: Prefill) -> None:
        self._prefilling[command.key] = request = EngineRequest(command.key, command.task, outputs=[[]], decodes=False)
        self._scheduler.add(request)

    def on_output(self, output: Token | Failed) -> None:
        request = self._prefilling.pop(output.key, None)
        if request and not request.ended:
            self._scheduler.suspend(request)
            self._leases.hold(request.key, request)

    def release(self, key: RequestKey) -> None:
        if request := self._prefilling.pop(key, None) or self._leases.take(key):
            self._scheduler.end(request)

    def expire_leases(self) -> None:
        for request in self._leases.take_expired():
            self._scheduler.end(request)

    def on_pull(self, pull: Pull) -> None:
        key, peer = pull.key, pull.sender
        ledger = self.ledgers.get(peer)
        if ledger is None or (request := self._leases.take(key)) is None:
            self.release(key)
            self._emit(Unavailable(self._name, peer, key))
            return
        ledger.jobs[key] = sending = _Sending(request, {})
        for piece in self._planner.pieces(len(request.task.prompt), pull.first_block):
            number = ledger.next_sequence_number
            ledger.next_sequence_number += 1
            sending.unsettled[number] = Transfer.of(key, number, piece, request.sequences[0].block_tables)
            self._emit(Offer(self._name, peer, key, ledger.link.epoch, number, piece))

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
                self._scheduler.end(sending.request)
                self._emit(Unavailable(self._name, peer, key))

    def _settle(self, ledger: Ledger[_Sending], transfer: Transfer) -> None:
        sending = ledger.jobs[transfer.key]
        del sending.unsettled[transfer.sequence_number]
        if not sending.unsettled:
            self._scheduler.end(ledger.jobs.pop(transfer.key).request)
