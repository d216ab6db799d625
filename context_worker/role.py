"""The context (prefill) role: computes a prompt, holds its KV, and sends that when it is pulled.

This is the sending side of a KV transfer, and generation_worker/role.py is the receiving side. The
orchestrator relays their handshake, but none of the KV:

1. Pull: the generation worker has reserved blocks, and asks for the KV from some token on.
2. Offer: this worker names the next KV chunk that it has ready.
3. Grant: the generation worker has posted its receive, so `on_grant` posts the send. Or it
   declines, which ends the transfer.

The send goes through `RankGroupLink.post_transfer` (worker_process/link_maker.py) to each rank's
`RankLink`, and the bytes move in `RouteEndpoint._send_kv` (kv_transfer/route_endpoint.py). If this
worker cannot deliver, it sends KvUnavailable, and the generation worker computes the prompt itself.

A prompt that is pulled during its prefill is never held: its blocks are offered as they fill.
"""

from collections.abc import Callable
from functools import partial

from baton.messages import (
    BlocksAllocated,
    EngineOutput,
    Grant,
    KvUnavailable,
    Offer,
    Prefill,
    Pull,
    RequestKey,
    WorkerEvent,
)
from context_worker.kv_sender import KvSender
from kv_transfer.leases import Leases
from kv_transfer.transfer_table import LinkEnd, Transfer, TransferTable
from model_engine.request import EngineRequest, RequestStatus
from model_engine.scheduler.scheduler import Scheduler


class ContextRole:
    """A worker's prefill-only requests and its outgoing links. WorkerCore drives it."""

    def __init__(
        self,
        name: str,
        scheduler: Scheduler,
        emit: Callable[[WorkerEvent], None],
        clock: Callable[[], float],
        lease_s: float,
    ) -> None:
        self.kv_bytes_sent = 0
        self.transfer_tables: dict[str, TransferTable[KvSender]] = {}  # by receiver
        self._name = name
        self._scheduler = scheduler
        self._emit = emit
        self._requests: dict[RequestKey, EngineRequest] = {}  # queued, in prefill or held
        self._unannounced: set[EngineRequest] = set()  # see `announce_allocated`
        # These were pulled during their prefill. No other pull will come, even if the link closes.
        self._pulled_early: set[RequestKey] = set()
        # A hold that no worker awaits has a lease, and is released when that expires.
        self._leases: Leases[RequestKey, RequestKey] = Leases(lease_s, clock)

    @property
    def num_requests(self) -> int:
        return len(self._requests)

    def add_link(self, peer: str, link: LinkEnd) -> None:
        self.transfer_tables[peer] = TransferTable(link)

    def prefill(self, command: Prefill) -> None:
        """Queues a prompt, which runs up to its first token."""
        request = EngineRequest(
            command.key,
            command.tokenized,
            outputs=[[]],
            decodes=False,
            awaited_by=command.awaited_by,
        )
        self._requests[command.key] = request
        self._unannounced.add(request)
        self._scheduler.add(request)

    def announce_allocated(self) -> None:
        """Emits BlocksAllocated for each prompt that has got its blocks and needs further steps.

        It is called after each step is planned. The generation worker can then pull early.
        """
        if not self._unannounced:
            return
        for request in self._scheduler.running:
            # A pull must not overtake the onboarding of the blocks from the host tier.
            if request in self._unannounced and self._scheduler.copies_done(request):
                self._unannounced.remove(request)
                if request.num_unscheduled:
                    self._emit(BlocksAllocated(request.key))

    def offer_computed(self) -> None:
        """Offers the KV that the step just applied has computed for prompts pulled early."""
        if self._pulled_early:
            for peer, transfer_table in self.transfer_tables.items():
                for key in list(transfer_table.requests):
                    self._advance_transfer(peer, key)

    def on_output(self, output: EngineOutput) -> None:
        """Ends a prefill at its first output, and holds the KV if a pull is still to come."""
        key = output.key
        request = self._requests.get(key)
        if request is None or request.status is RequestStatus.HELD:
            return
        if request.is_finished:
            self.cancel(key)
        elif key in self._pulled_early:
            self._release(key)
            for peer in self._find_receivers(key):
                self._advance_transfer(peer, key)
        else:
            self._scheduler.hold(request, on_dropped=partial(self._release, key))
            if not request.awaited_by:
                self._leases.hold(key, key)

    def cancel(self, key: RequestKey) -> None:
        """Ends a request, and offers no more of its KV. What is offered already is still sent."""
        self._release(key)
        for peer in self._find_receivers(key):
            sender = self.transfer_tables[peer].requests[key]
            if sender.has_remainder:
                sender.drop_remainder()
                self._emit(KvUnavailable(self._name, peer, key))
                self._advance_transfer(peer, key)

    def expire_leases(self) -> None:
        for key in self._leases.take_expired():
            self._release(key)

    def on_pull(self, pull: Pull) -> None:
        """Starts offering a prompt's KV. Any pull ends the hold, even one that cannot be served."""
        key = pull.key
        peer = pull.sender
        request = self._requests.get(key)
        transfer_table = self.transfer_tables.get(peer)
        if request and transfer_table:
            if key not in transfer_table.requests:
                transfer_table.requests[key] = KvSender(request, transfer_table.link.planner)
                self._scheduler.pin(request)
            transfer_table.requests[key].send_from(pull.start)
            self._advance_transfer(peer, key)
        else:
            self._emit(KvUnavailable(self._name, peer, key))
        if request and request.status is not RequestStatus.HELD:
            self._pulled_early.add(key)
        else:
            self._release(key)

    def on_grant(self, grant: Grant) -> None:
        """Posts the send of a KV chunk that the receiver has accepted."""
        transfer_table = self.transfer_tables.get(grant.sender)
        if transfer_table is None or transfer_table.link.epoch != grant.epoch:
            return
        sender = transfer_table.requests[grant.key]
        transfer = sender.outstanding[grant.sequence_number]
        if grant.accepted:
            transfer_table.link.post_transfer(transfer)
        else:
            sender.drop_remainder()  # a receiver that declines has given up the whole transfer
            self._retire_kv_chunk(grant.sender, transfer)

    def on_transferred(self, peer: str, transfer: Transfer) -> None:
        """Records that the link has sent a KV chunk, and offers the next."""
        self.kv_bytes_sent += transfer.kv_chunk.num_bytes
        if peer in self.transfer_tables:
            self._retire_kv_chunk(peer, transfer)

    def close_link(self, peer: str) -> None:
        """Closes the link to a receiver, and abandons the transfers on it."""
        if transfer_table := self.transfer_tables.pop(peer, None):
            transfer_table.link.close()
            for key, sender in transfer_table.requests.items():
                self._scheduler.unpin(sender.request)
                self._emit(KvUnavailable(self._name, peer, key))

    def _release(self, key: RequestKey) -> None:
        """Ends a request. Its blocks stay for as long as a transfer has them pinned."""
        if request := self._requests.pop(key, None):
            self._unannounced.discard(request)
            self._pulled_early.discard(key)
            self._leases.take(key)
            self._scheduler.end(request)

    def _find_receivers(self, key: RequestKey) -> list[str]:
        return [peer for peer, table in self.transfer_tables.items() if key in table.requests]

    def _retire_kv_chunk(self, peer: str, transfer: Transfer) -> None:
        """Forgets a KV chunk that was sent or declined, which lets another be offered."""
        sender = self.transfer_tables[peer].requests[transfer.key]
        del sender.outstanding[transfer.sequence_number]
        self._advance_transfer(peer, transfer.key)

    def _advance_transfer(self, peer: str, key: RequestKey) -> None:
        """Offers the KV chunks that may go now, and unpins the blocks once nothing is left."""
        transfer_table = self.transfer_tables[peer]
        sender = transfer_table.requests[key]
        block_tables = sender.request.sequences[0].block_tables
        block_size = self._scheduler.cache.tokens_per_block
        while kv_chunk := sender.take_kv_chunk():
            number = transfer_table.next_sequence_number
            transfer_table.next_sequence_number += 1
            transfer = Transfer.from_chunk(key, number, kv_chunk, block_tables, block_size)
            sender.outstanding[number] = transfer
            offer = Offer(
                sender=self._name,
                recipient=peer,
                key=key,
                epoch=transfer_table.link.epoch,
                sequence_number=number,
                kv_chunk=kv_chunk,
            )
            self._emit(offer)
        if not sender.outstanding and not sender.has_remainder:
            del transfer_table.requests[key]
            self._scheduler.unpin(sender.request)
