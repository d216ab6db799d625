"""The generation (decode) role: reserves blocks, receives a prompt's KV into them, and decodes.

This is the receiving side of a KV transfer, and context_worker/role.py is the sending side. The
orchestrator relays their handshake, but none of the KV:

1. Pull: once a request has blocks here, `_pull` asks for the KV that the prefix cache lacks.
2. Offer: the context worker names the next KV chunk that it has ready.
3. Grant: `on_offer` checks the chunk, posts the receive and accepts. Or it declines, which ends the
   transfer.

The bytes then move over the link, in kv_transfer/route_endpoint.py.

A request usually arrives as a Generate, with its first token. A long prompt arrives earlier as a
Reserve, and its KV is received while the rest is computed. Decoding then waits for both the KV and
the Generate.

KV is only a cache. Whatever goes wrong with a transfer, the remedy is `compute_locally`.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from baton.messages import (
    EngineOutput,
    Generate,
    Grant,
    KvReceived,
    Offer,
    Pull,
    Recomputing,
    RequestKey,
    Reserve,
    StopSequence,
    WorkerEvent,
)
from kv_transfer.plan import next_needed_token
from kv_transfer.transfer_table import LinkEnd, Transfer, TransferTable
from model_engine.request import FINISHED, EngineRequest
from model_engine.scheduler.scheduler import Scheduler

_PLACEHOLDER_TOKEN = 0  # stands for the first token until that is known, so that it gets a slot


@dataclass
class _KvReceiver:
    """The progress of one request's KV over one link. The lists have an entry for each group."""

    request: EngineRequest
    start: int  # the tokens before this were prefix cache hits
    end: int  # the prompt's length, rounded up to the link's grain
    skipped: tuple[range, ...]  # the tokens that are not sent, because the window hides them
    granted_to: list[int]  # the token that the next KV chunk must begin with
    received_to: list[int]  # the first token that has no KV yet
    transfers: list[Transfer] = field(default_factory=list)  # one for each KV chunk granted so far

    @property
    def num_usable(self) -> int:
        """How many tokens need not be computed if the transfer is given up now.

        That stops at the first skipped token, which the tokens still to be computed may attend to.
        """
        gap_starts = [max(self.start, gap.start) for gap in self.skipped if gap]
        return min(*self.received_to, self.end, *gap_starts)


class _ReceivedKv(NamedTuple):
    """The result of a transfer that is over: the arguments for Scheduler.start_reserved."""

    num_tokens: int
    skipped: tuple[range, ...]


class GenerationRole:
    """A worker's decoding requests and its incoming links. WorkerCore drives it."""

    def __init__(
        self,
        name: str,
        scheduler: Scheduler,
        emit: Callable[[WorkerEvent], None],
        clock: Callable[[], float],
    ) -> None:
        self.kv_bytes_received = 0
        self.transfer_tables: dict[str, TransferTable[_KvReceiver]] = {}  # by source
        self._name = name
        self._scheduler = scheduler
        self._emit = emit
        self._clock = clock
        self._requests: dict[RequestKey, EngineRequest] = {}
        # A request's source, the worker to pull its KV from, is kept here until it has blocks.
        self._sources: dict[RequestKey, str | None] = {}
        # These stay NEW until the transfer with that source and key is over, to share its blocks.
        self._deferred: dict[EngineRequest, tuple[str, RequestKey]] = {}
        # These have had a Reserve but no Generate. The value is None until the transfer is over.
        self._awaiting_first_token: dict[RequestKey, _ReceivedKv | None] = {}
        self._last_progress_at: dict[str, float] = {}  # by source

    @property
    def num_requests(self) -> int:
        return len(self._requests)

    @property
    def num_deferred(self) -> int:
        """The number of requests that wait for another's transfer, unknown to the scheduler."""
        return len(self._deferred)

    def add_link(self, peer: str, link: LinkEnd) -> None:
        self.transfer_tables[peer] = TransferTable(link)

    def reserve(self, command: Reserve) -> None:
        """Queues a request for blocks while its prompt is still being computed."""
        request = EngineRequest(command.key, command.tokenized, outputs=[[_PLACEHOLDER_TOKEN]])
        self._requests[command.key] = request
        self._awaiting_first_token[command.key] = None
        self._queue_for_blocks(request, command.source)

    def generate(self, command: Generate) -> None:
        """Starts a request, or gives a reserved one its first token.

        Without a link from the source, the prompt is computed here.
        """
        if command.key in self._awaiting_first_token:
            self._continue_reserved(command)
            return
        request = EngineRequest(command.key, command.tokenized, outputs=[[]])
        self._requests[command.key] = request
        request.continue_from(
            command.output_token_ids, command.finished_sequences, command.beam_scores
        )
        if command.source is not None and command.source in self.transfer_tables:
            self._queue_for_blocks(request, command.source)
        else:
            self._scheduler.add(request)
            self._pull_nothing(request, command.source)

    def reserve_queued(self) -> None:
        """Reserves blocks for the queued requests that fit now, and pulls their KV."""
        for request, (peer, shared_key) in list(self._deferred.items()):
            transfer_table = self.transfer_tables.get(peer)
            if transfer_table is None or shared_key not in transfer_table.requests:
                del self._deferred[request]
                self._queue_for_blocks(request, self._sources[request.key])
        if self._sources:
            for request in self._scheduler.reserve_waiting():
                self._pull(request)

    def announce_recomputing(self) -> None:
        """Emits Recomputing for each request that has outputs and is being computed again.

        It is called after a step is planned, so that such a request does not count as idle.
        """
        for request in self._scheduler.running:
            is_behind = request.num_unscheduled > len(request.sequences)
            if is_behind and request.sequences[0].num_outputs:
                self._emit(Recomputing(request.key))

    def on_output(self, output: EngineOutput) -> None:
        """Forgets a request that has finished."""
        request = self._requests.get(output.key)
        if request and request.status is FINISHED:
            del self._requests[output.key]

    def stop_sequence(self, command: StopSequence) -> None:
        if request := self._requests.get(command.key):
            self._scheduler.stop_sequence(request, command.sequence_index)
            if request.is_finished:
                self.cancel(command.key)

    def cancel(self, key: RequestKey) -> None:
        if request := self._requests.pop(key, None):
            self._sources.pop(key, None)
            self._deferred.pop(request, None)
            self._awaiting_first_token.pop(key, None)
            for transfer_table in self.transfer_tables.values():
                _stop_receiving(transfer_table, key)
            self._scheduler.end(request)

    def on_offer(self, offer: Offer) -> None:
        """Answers an offer with a Grant: accepts it and posts the receive, or declines it."""
        key = offer.key
        peer = offer.sender
        kv_chunk = offer.kv_chunk
        transfer_table = self.transfer_tables.get(peer)
        accepted = transfer_table is not None and _is_expected(transfer_table, offer)
        if transfer_table and accepted:
            receiver = transfer_table.requests[key]
            block_tables = receiver.request.sequences[0].block_tables
            block_size = self._scheduler.cache.tokens_per_block
            transfer = Transfer.from_chunk(
                key, offer.sequence_number, kv_chunk, block_tables, block_size
            )
            receiver.transfers.append(transfer)
            group = kv_chunk.group
            receiver.granted_to[group] = next_needed_token(kv_chunk.end, receiver.skipped[group])
            transfer_table.next_sequence_number = offer.sequence_number + 1
            transfer_table.link.post_transfer(transfer)
        else:
            self.compute_locally(peer, key)
        grant = Grant(
            sender=self._name,
            recipient=peer,
            key=key,
            epoch=offer.epoch,
            sequence_number=offer.sequence_number,
            accepted=accepted,
        )
        self._emit(grant)

    def on_transferred(self, peer: str, transfer: Transfer) -> None:
        """Records that a KV chunk has been received, and ends the transfer after the last."""
        kv_chunk = transfer.kv_chunk
        self.kv_bytes_received += kv_chunk.num_bytes
        transfer_table = self.transfer_tables.get(peer)
        if transfer_table is None:
            return
        self._last_progress_at[peer] = self._clock()
        receiver = transfer_table.requests.get(transfer.key)
        if receiver is None:
            return
        # KV chunks arrive in order, so the group has everything before this one.
        group = kv_chunk.group
        receiver.received_to[group] = next_needed_token(kv_chunk.end, receiver.skipped[group])
        if min(receiver.received_to) == receiver.end:
            del transfer_table.requests[transfer.key]
            self._end_transfer(receiver.request, receiver.end, receiver.skipped)
            num_bytes = sum(granted.kv_chunk.num_bytes for granted in receiver.transfers)
            self._emit(KvReceived(transfer.key, num_bytes))

    def compute_locally(self, peer: str, key: RequestKey) -> None:
        """Gives up a request's transfer from `peer`, if it has one. The rest is computed here."""
        if peer not in self.transfer_tables:
            return
        if receiver := _stop_receiving(self.transfer_tables[peer], key):
            self._end_transfer(receiver.request, receiver.num_usable)

    def give_up_stalled(self, timeout_s: float) -> list[tuple[str, RequestKey]]:
        """Gives up the transfers from each source that owes KV and has sent none for `timeout_s`.

        Returns their sources and keys. The links stay, since the orchestrator may have been slow.
        """
        stalled = [
            peer
            for peer in self.transfer_tables
            if self._is_owed_kv_by(peer)
            and self._clock() - self._last_progress_at[peer] > timeout_s
        ]
        return [(peer, key) for peer in stalled for key in self._give_up_transfers_from(peer)]

    def close_link(self, peer: str) -> None:
        """Closes the link from a source, and gives up the transfers on it."""
        if transfer_table := self.transfer_tables.get(peer):
            transfer_table.link.close()
            self._give_up_transfers_from(peer)
            del self.transfer_tables[peer]
            self._last_progress_at.pop(peer, None)

    def _give_up_transfers_from(self, peer: str) -> list[RequestKey]:
        keys = list(self.transfer_tables[peer].requests)
        for key in keys:
            self.compute_locally(peer, key)
        return keys

    def _is_owed_kv_by(self, peer: str) -> bool:
        """Whether a transfer from `peer` is open for a prompt that `peer` has finished computing.

        Before its first token a prompt waits for compute, which may be slow but cannot be blocked.
        """
        return peer in self.transfer_tables and any(
            key not in self._awaiting_first_token for key in self.transfer_tables[peer].requests
        )

    def _start_stall_clock(self, source: str) -> None:
        # A running clock is not restarted, or a stream of new requests would hide a stall.
        if not self._is_owed_kv_by(source):
            self._last_progress_at[source] = self._clock()

    def _queue_for_blocks(self, request: EngineRequest, source: str | None) -> None:
        """Queues a request in the scheduler, or defers it while a transfer brings its prefix."""
        self._sources[request.key] = source
        if source is not None:
            shared_key = self._find_transfer_to_share(request, source)
            if shared_key:
                self._deferred[request] = source, shared_key
                return
        for reserved in self._scheduler.reserve(request):
            self._pull(reserved)

    def _find_transfer_to_share(self, request: EngineRequest, source: str) -> RequestKey | None:
        """Finds a transfer from `source` whose blocks will be prefix cache hits for `request`.

        At least half of its remaining blocks must be, and it must wait for nothing but the link.
        """
        cache = self._scheduler.cache
        if source not in self.transfer_tables or not cache.reuses_blocks:
            return None
        for key, receiver in self.transfer_tables[source].requests.items():
            if key in self._awaiting_first_token:
                continue
            other = receiver.request
            middle = (min(receiver.received_to) + receiver.end - 1) // 2 // cache.tokens_per_block
            min_length = min(
                len(request.tokenized.prompt_token_ids), len(other.tokenized.prompt_token_ids)
            )
            if middle >= min_length // cache.tokens_per_block:
                continue
            own_hashes = cache.hash_blocks(request.sequences[0], middle + 1)
            other_hashes = cache.hash_blocks(other.sequences[0], middle + 1)
            if own_hashes[middle] == other_hashes[middle]:
                return key
        return None

    def _continue_reserved(self, command: Generate) -> None:
        """Gives a reserved request its outputs, and starts it if its transfer is over.

        A transfer from any worker but the command's source is given up.
        """
        key = command.key
        request = self._requests[key]
        if key in self._sources:
            self._sources[key] = command.source
        for peer, transfer_table in self.transfer_tables.items():
            if key in transfer_table.requests and peer == command.source:
                self._start_stall_clock(peer)
            else:
                self.compute_locally(peer, key)
        request.continue_from(
            command.output_token_ids, command.finished_sequences, command.beam_scores
        )
        received = self._awaiting_first_token.pop(key)
        if received is not None:
            self._scheduler.start_reserved(request, received.num_tokens, received.skipped)

    def _pull(self, request: EngineRequest) -> None:
        """Asks the source for the KV that a request lacks, now that it has blocks to receive it."""
        source = self._sources.pop(request.key)
        start = request.sequences[0].num_computed
        prompt_length = len(request.tokenized.prompt_token_ids)
        if start >= prompt_length or source is None or source not in self.transfer_tables:
            self._end_transfer(request, start)
            self._pull_nothing(request, source)
            return
        self._start_stall_clock(source)
        transfer_table = self.transfer_tables[source]
        planner = transfer_table.link.planner
        skipped = planner.skipped_ranges(prompt_length)
        first_tokens = [next_needed_token(start, gap) for gap in skipped]
        transfer_table.requests[request.key] = _KvReceiver(
            request,
            start=start,
            end=planner.round_up(prompt_length),
            skipped=skipped,
            granted_to=first_tokens,
            received_to=first_tokens.copy(),
        )
        self._emit(Pull(self._name, source, request.key, start))

    def _pull_nothing(self, request: EngineRequest, source: str | None) -> None:
        """Sends a Pull for no tokens, which lets the source release its hold."""
        if source is not None:
            self._emit(Pull(self._name, source, request.key, start=sys.maxsize))

    def _end_transfer(
        self, request: EngineRequest, num_with_kv: int, skipped: tuple[range, ...] = ()
    ) -> None:
        """Starts a request with the KV that it has, at once or when its first token comes."""
        num_received = min(num_with_kv, len(request.tokenized.prompt_token_ids))
        if request.key in self._awaiting_first_token:
            self._awaiting_first_token[request.key] = _ReceivedKv(num_received, skipped)
        else:
            self._scheduler.start_reserved(request, num_received, skipped)


def _is_expected(transfer_table: TransferTable[_KvReceiver], offer: Offer) -> bool:
    """Whether an offer is the next part of what was pulled. No transport survives a wrong size."""
    receiver = transfer_table.requests.get(offer.key)
    link = transfer_table.link
    kv_chunk = offer.kv_chunk
    if (
        receiver is None
        or offer.epoch != link.epoch
        or offer.sequence_number < transfer_table.next_sequence_number
        or not link.planner.is_valid_chunk(kv_chunk)
    ):
        return False
    gap = receiver.skipped[kv_chunk.group]
    runs_into_gap = bool(gap) and kv_chunk.start < gap.start < kv_chunk.end
    is_next = kv_chunk.start == receiver.granted_to[kv_chunk.group]
    return is_next and kv_chunk.end <= receiver.end and not runs_into_gap


def _stop_receiving(
    transfer_table: TransferTable[_KvReceiver], key: RequestKey
) -> _KvReceiver | None:
    """Removes and returns a request's receiver. KV chunks still on their way are discarded."""
    receiver = transfer_table.requests.pop(key, None)
    if receiver:
        for transfer in receiver.transfers:
            transfer_table.link.drop(transfer)
    return receiver
