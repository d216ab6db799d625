"""A request's way through a generation worker: queued for blocks, receiving, then decoding.

A long prompt's KV arrives while the rest of it is computed, so decoding waits for both the KV and the first token.
KV is only a cache. Whatever goes wrong with a transfer, the remedy is to compute what is missing here.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field

from baton.messages import (
    CatchingUp,
    Event,
    Generate,
    Grant,
    KvReceived,
    Offer,
    Output,
    Pull,
    RequestKey,
    Reserve,
    StopSequence,
)
from kv_transfer.plan import next_needed
from kv_transfer.transfer_table import LinkEnd, Transfer, TransferTable
from model_engine.request import FINISHED, EngineRequest
from model_engine.scheduler.scheduler import Scheduler

_STAND_IN_TOKEN = 0  # takes up the first token's room until that is known


@dataclass
class _Receiving:
    request: EngineRequest
    start: int
    end: int
    skipped: tuple[range, ...]  # for each cache group, the tokens that its window hides
    granted: list[int]  # likewise, the token that its next piece must begin with
    landed: list[int]  # likewise, the first token that has no KV yet
    transfers: list[Transfer] = field(default_factory=list)  # one for each piece granted so far

    @property
    def num_usable(self) -> int:
        """Of an unfinished transfer: the tokens that computing can go on from."""
        return min(
            *self.landed, self.end, *(max(self.start, gap.start) for gap in self.skipped if gap)
        )


class GenerationRole:
    def __init__(
        self,
        name: str,
        scheduler: Scheduler,
        emit: Callable[[Event], None],
        clock: Callable[[], float],
    ) -> None:
        self.kv_bytes_received = 0
        self.transfer_tables: dict[str, TransferTable[_Receiving]] = {}
        self._name = name
        self._scheduler = scheduler
        self._emit = emit
        self._clock = clock
        self._requests: dict[RequestKey, EngineRequest] = {}
        self._sources: dict[RequestKey, str | None] = {}  # of those that are queued for blocks
        # they wait for that transfer's blocks
        self._following: dict[EngineRequest, tuple[str, RequestKey]] = {}
        # Those that lack their first token, and what each one got, once its transfer is over.
        self._early: dict[RequestKey, tuple[int, tuple[range, ...]] | None] = {}
        self._last_progress: dict[str, float] = {}  # by source

    @property
    def num_requests(self) -> int:
        return len(self._requests)

    @property
    def num_following(self) -> int:
        return len(self._following)

    def add_link(self, peer: str, link: LinkEnd) -> None:
        self.transfer_tables[peer] = TransferTable(link)

    def reserve(self, command: Reserve) -> None:
        self._requests[command.key] = request = EngineRequest(
            command.key, command.tokenized, [[_STAND_IN_TOKEN]]
        )
        self._early[command.key] = None
        self._queue(request, command.source)

    def generate(self, command: Generate) -> None:
        if command.key in self._early:
            self._continue_early(command)
            return
        self._requests[command.key] = request = EngineRequest(command.key, command.tokenized, [[]])
        request.continue_from(command.outputs, command.finished, command.beam_scores)
        if command.source is not None and command.source in self.transfer_tables:
            self._queue(request, command.source)
        else:
            self._scheduler.add(request)
            self._pull_nothing(request, command.source)

    def reserve_queued(self) -> None:
        """Asks for KV only once its destination exists."""
        for request, (peer, leader) in list(self._following.items()):
            if peer not in self.transfer_tables or leader not in self.transfer_tables[peer].jobs:
                del self._following[request]
                self._queue(request, self._sources[request.key])
        if self._sources:
            for request in self._scheduler.reserve_waiting():
                self._pull(request)

    def announce_catching_up(self) -> None:
        """After a step is planned."""
        for request in self._scheduler.running:
            if (
                request.num_unscheduled > len(request.sequences)
                and request.sequences[0].num_outputs
            ):
                self._emit(CatchingUp(request.key))

    def on_output(self, output: Output) -> None:
        request = self._requests.get(output.key)
        if request and request.status is FINISHED:
            del self._requests[output.key]

    def stop_sequence(self, command: StopSequence) -> None:
        if request := self._requests.get(command.key):
            self._scheduler.stop_sequence(request, command.sequence_index)
            if request.ended:
                self.cancel(command.key)

    def cancel(self, key: RequestKey) -> None:
        if request := self._requests.pop(key, None):
            self._sources.pop(key, None)
            self._following.pop(request, None)
            self._early.pop(key, None)
            for transfer_table in self.transfer_tables.values():
                _stop_receiving(transfer_table, key)
            self._scheduler.end(request)

    def on_offer(self, offer: Offer) -> None:
        key = offer.key
        peer = offer.sender
        piece = offer.piece
        transfer_table = self.transfer_tables.get(peer)
        accepted = transfer_table is not None and self._is_expected(transfer_table, offer)
        if transfer_table and accepted:
            receiving = transfer_table.jobs[key]
            tables = receiving.request.sequences[0].block_tables
            block_size = self._scheduler.cache.tokens_per_block
            transfer = Transfer.of(key, offer.sequence_number, piece, tables, block_size)
            receiving.transfers.append(transfer)
            receiving.granted[piece.group] = next_needed(piece.end, receiving.skipped[piece.group])
            transfer_table.next_sequence_number = offer.sequence_number + 1
            transfer_table.link.post(transfer)
        else:
            self.compute_locally(peer, key)
        self._emit(Grant(self._name, peer, key, offer.epoch, offer.sequence_number, accepted))

    def on_transferred(self, peer: str, transfer: Transfer) -> None:
        self.kv_bytes_received += transfer.piece.num_bytes
        if (transfer_table := self.transfer_tables.get(peer)) is None:
            return
        self._last_progress[peer] = self._clock()
        if (receiving := transfer_table.jobs.get(transfer.key)) is None:
            return
        group = transfer.piece.group
        # pieces land in order
        receiving.landed[group] = next_needed(transfer.piece.end, receiving.skipped[group])
        if min(receiving.landed) == receiving.end:
            del transfer_table.jobs[transfer.key]
            self._end_transfer(receiving.request, receiving.end, receiving.skipped)
            self._emit(
                KvReceived(transfer.key, sum(each.piece.num_bytes for each in receiving.transfers))
            )

    def compute_locally(self, peer: str, key: RequestKey) -> None:
        """Gives up the rest of the request's transfer from `peer`, if it has one."""
        if peer in self.transfer_tables and (
            receiving := _stop_receiving(self.transfer_tables[peer], key)
        ):
            self._end_transfer(receiving.request, receiving.num_usable)

    def give_up_stalled(self, timeout_s: float) -> list[tuple[str, RequestKey]]:
        """Gives each one's source and key. The links stay, since it may be the orchestrator that was slow."""
        waited_for = [peer for peer in self.transfer_tables if self._is_owed_kv_by(peer)]
        stalled = [
            peer for peer in waited_for if self._clock() - self._last_progress[peer] > timeout_s
        ]
        return [(peer, key) for peer in stalled for key in self._give_up_all(peer)]

    def close_link(self, peer: str) -> None:
        if transfer_table := self.transfer_tables.get(peer):
            transfer_table.link.close()
            self._give_up_all(peer)
            del self.transfer_tables[peer]
            self._last_progress.pop(peer, None)

    def _give_up_all(self, peer: str) -> list[RequestKey]:
        keys = list(self.transfer_tables[peer].jobs)
        for key in keys:
            self.compute_locally(peer, key)
        return keys

    def _is_owed_kv_by(self, peer: str) -> bool:
        """Before its first token a prompt waits for compute, which may be slow but cannot be blocked."""
        return peer in self.transfer_tables and any(
            key not in self._early for key in self.transfer_tables[peer].jobs
        )

    def _start_stall_clock(self, source: str) -> None:
        if not self._is_owed_kv_by(source):  # otherwise a stream of new requests would hide a stall
            self._last_progress[source] = self._clock()

    def _queue(self, request: EngineRequest, source: str | None) -> None:
        self._sources[request.key] = source
        if source is not None and (leader := self._leader_of(request, source)):
            self._following[request] = source, leader
            return
        for reserved in self._scheduler.reserve(request):
            self._pull(reserved)

    def _leader_of(self, request: EngineRequest, source: str) -> RequestKey | None:
        """One that waits only for this link, and at least half of whose blocks to come this request can share."""
        cache = self._scheduler.cache
        jobs = (
            self.transfer_tables[source].jobs
            if source in self.transfer_tables and cache.reuses_blocks
            else {}
        )
        for key, receiving in jobs.items():
            middle = (min(receiving.landed) + receiving.end - 1) // 2 // cache.tokens_per_block
            pair = request, receiving.request
            if key not in self._early and all(
                middle < len(each.tokenized.prompt) // cache.tokens_per_block for each in pair
            ):
                own, others = (cache.hashes(each.sequences[0], middle + 1)[middle] for each in pair)
                if own == others:
                    return key
        return None

    def _continue_early(self, command: Generate) -> None:
        key = command.key
        request = self._requests[command.key]
        if key in self._sources:
            self._sources[key] = command.source
        for peer, transfer_table in self.transfer_tables.items():
            if key in transfer_table.jobs and peer == command.source:
                self._start_stall_clock(peer)
            else:
                self.compute_locally(peer, key)
        request.continue_from(command.outputs, command.finished, command.beam_scores)
        if (landed := self._early.pop(key)) is not None:
            self._scheduler.start_reserved(request, *landed)

    def _pull(self, request: EngineRequest) -> None:
        source = self._sources.pop(request.key)
        start = request.sequences[0].num_computed
        length = len(request.tokenized.prompt)
        if (
            start < length
            and source is not None
            and (transfer_table := self.transfer_tables.get(source))
        ):
            self._start_stall_clock(source)
            end = transfer_table.link.planner.round_up(length)
            skipped = transfer_table.link.planner.skipped(length)
            firsts = [next_needed(start, each) for each in skipped]
            transfer_table.jobs[request.key] = _Receiving(
                request, start, end, skipped, firsts, firsts.copy()
            )
            self._emit(Pull(self._name, source, request.key, start))
        else:
            self._end_transfer(request, start)
            self._pull_nothing(request, source)

    def _pull_nothing(self, request: EngineRequest, source: str | None) -> None:
        """Lets the source release its hold."""
        if source is not None:
            self._emit(Pull(self._name, source, request.key, sys.maxsize))

    def _end_transfer(
        self, request: EngineRequest, tokens_with_kv: int, skipped: tuple[range, ...] = ()
    ) -> None:
        num_landed = min(tokens_with_kv, len(request.tokenized.prompt))
        if request.key in self._early:
            self._early[request.key] = num_landed, skipped
        else:
            self._scheduler.start_reserved(request, num_landed, skipped)

    def _is_expected(self, transfer_table: TransferTable[_Receiving], offer: Offer) -> bool:
        """Whether it is the next part of what was reserved. The transports cannot survive a wrong size."""
        receiving = transfer_table.jobs.get(offer.key)
        piece = offer.piece
        return (
            receiving is not None
            and offer.epoch == transfer_table.link.epoch
            and offer.sequence_number >= transfer_table.next_sequence_number
            and transfer_table.link.planner.is_sound(piece)
            and piece.start == receiving.granted[piece.group]
            and piece.end <= receiving.end
            and not (
                (gap := receiving.skipped[piece.group]) and piece.start < gap.start < piece.end
            )
        )


def _stop_receiving(
    transfer_table: TransferTable[_Receiving], key: RequestKey
) -> _Receiving | None:
    if receiving := transfer_table.jobs.pop(key, None):
        for transfer in receiving.transfers:
            transfer_table.link.drop(transfer)
    return receiving
