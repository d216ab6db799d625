"""A prompt's way through a context worker: prefilling, then held until it is pulled, then sent.

A prompt that is pulled while it is still prefilling is never held: its blocks are offered as they fill.
"""

from collections.abc import Callable
from functools import partial

from baton.messages import (
    Allocated,
    Event,
    Grant,
    KvUnavailable,
    Offer,
    Output,
    Prefill,
    Pull,
    RequestKey,
)
from context_worker.kv_sender import KvSender
from kv_transfer.leases import Leases
from kv_transfer.transfer_table import LinkEnd, Transfer, TransferTable
from model_engine.request import EngineRequest, RequestStatus
from model_engine.scheduler.scheduler import Scheduler


class ContextRole:
    def __init__(
        self,
        name: str,
        scheduler: Scheduler,
        emit: Callable[[Event], None],
        clock: Callable[[], float],
        lease_s: float,
    ) -> None:
        self.kv_bytes_sent = 0
        self.transfer_tables: dict[str, TransferTable[KvSender]] = {}
        self._name = name
        self._scheduler = scheduler
        self._emit = emit
        self._requests: dict[RequestKey, EngineRequest] = {}
        self._unallocated: set[EngineRequest] = set()
        # even if its link has gone since: no other pull will come
        self._pulled_early: set[RequestKey] = set()
        # of the holds that nobody awaits
        self._leases: Leases[RequestKey, RequestKey] = Leases(lease_s, clock)

    @property
    def num_requests(self) -> int:
        return len(self._requests)

    def add_link(self, peer: str, link: LinkEnd) -> None:
        self.transfer_tables[peer] = TransferTable(link)

    def prefill(self, command: Prefill) -> None:
        request = EngineRequest(
            command.key, command.tokenized, [[]], decodes=False, awaited_by=command.awaited_by
        )
        self._requests[command.key] = request
        self._unallocated.add(request)
        self._scheduler.add(request)

    def announce_allocated(self) -> None:
        """After a step is planned: names the prompts that got their blocks, and that it does not finish."""
        if self._unallocated:
            allocated = filter(self._unallocated.__contains__, self._scheduler.running)
            # or a pull could overtake an onboarding
            for request in filter(self._scheduler.is_settled, allocated):
                self._unallocated.remove(request)
                if request.num_unscheduled:
                    self._emit(Allocated(request.key))

    def offer_computed(self) -> None:
        """After a step is applied."""
        if self._pulled_early:
            for peer, transfer_table in self.transfer_tables.items():
                for key in list(transfer_table.jobs):
                    self._advance(peer, key)

    def on_output(self, output: Output) -> None:
        key = output.key
        request = self._requests.get(key)
        if request is None or request.status is RequestStatus.HELD:
            return
        if request.ended:
            self.cancel(key)
        elif key in self._pulled_early:
            self._release(key)
            for peer in self._receivers_of(key):
                self._advance(peer, key)
        else:
            self._scheduler.hold(request, on_given_up=partial(self._release, key))
            if not request.awaited_by:
                self._leases.hold(key, key)

    def cancel(self, key: RequestKey) -> None:
        self._release(key)
        for peer in self._receivers_of(key):
            if (sending := self.transfer_tables[peer].jobs[key]).has_remainder:
                sending.drop_remainder()
                self._emit(KvUnavailable(self._name, peer, key))
                self._advance(peer, key)

    def expire_leases(self) -> None:
        for key in self._leases.take_expired():
            self._release(key)

    def on_pull(self, pull: Pull) -> None:
        key = pull.key
        peer = pull.sender
        request = self._requests.get(key)
        transfer_table = self.transfer_tables.get(peer)
        if request and transfer_table:
            if key not in transfer_table.jobs:
                transfer_table.jobs[key] = KvSender(request, transfer_table.link.planner)
                self._scheduler.pin(request)
            transfer_table.jobs[key].send_from(pull.start)
            self._advance(peer, key)
        else:
            self._emit(KvUnavailable(self._name, peer, key))
        if request and request.status is not RequestStatus.HELD:
            self._pulled_early.add(key)
        else:
            self._release(key)

    def on_grant(self, grant: Grant) -> None:
        transfer_table = self.transfer_tables.get(grant.sender)
        if transfer_table is None or transfer_table.link.epoch != grant.epoch:
            return
        sending = transfer_table.jobs[grant.key]
        transfer = sending.unsettled[grant.sequence_number]
        if grant.accepted:
            transfer_table.link.post(transfer)
        else:
            sending.drop_remainder()  # a receiver that declines has given up the whole transfer
            self._settle(grant.sender, transfer)

    def on_transferred(self, peer: str, transfer: Transfer) -> None:
        self.kv_bytes_sent += transfer.piece.num_bytes
        if peer in self.transfer_tables:
            self._settle(peer, transfer)

    def close_link(self, peer: str) -> None:
        if transfer_table := self.transfer_tables.pop(peer, None):
            transfer_table.link.close()
            for key, sending in transfer_table.jobs.items():
                self._scheduler.unpin(sending.request)
                self._emit(KvUnavailable(self._name, peer, key))

    def _release(self, key: RequestKey) -> None:
        """Ends a request that is prefilling or held. Its blocks stay for as long as a link needs them."""
        if request := self._requests.pop(key, None):
            self._unallocated.discard(request)
            self._pulled_early.discard(key)
            self._leases.take(key)
            self._scheduler.end(request)

    def _receivers_of(self, key: RequestKey) -> list[str]:
        return [
            peer
            for peer, transfer_table in self.transfer_tables.items()
            if key in transfer_table.jobs
        ]

    def _settle(self, peer: str, transfer: Transfer) -> None:
        del self.transfer_tables[peer].jobs[transfer.key].unsettled[transfer.sequence_number]
        self._advance(peer, transfer.key)

    def _advance(self, peer: str, key: RequestKey) -> None:
        """Offers what may go now, and lets go of the blocks once nothing is left."""
        transfer_table = self.transfer_tables[peer]
        sending = transfer_table.jobs[key]
        tables = sending.request.sequences[0].block_tables
        while piece := sending.take_piece():
            number = transfer_table.next_sequence_number
            transfer_table.next_sequence_number += 1
            sending.unsettled[number] = Transfer.of(
                key, number, piece, tables, self._scheduler.cache.tokens_per_block
            )
            self._emit(Offer(self._name, peer, key, transfer_table.link.epoch, number, piece))
        if not sending.unsettled and not sending.has_remainder:
            self._scheduler.unpin(transfer_table.jobs.pop(key).request)
