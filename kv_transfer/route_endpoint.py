"""Sends and receives KV between two ranks. The bytes move here, in `_send_kv` and `_recv_kv`.

`RankLink` queues the KV chunks. Each route has threads of its own, so that a frozen peer delays no
other pair of ranks.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from queue import SimpleQueue
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from kv_transfer.plan import Route
from kv_transfer.transfer_table import Transfer
from kv_transfer.transport import SENDER_RANK, Channel, Transport, TransportError

CONNECT_TIMEOUT_S = 120.0
_WARM_UP_BYTES = 1 << 20


class BlockStore(Protocol):
    """The layers and heads of a rank's KV cache that one route carries. `KvSlice` implements it."""

    def gather(self, group: int, blocks: Sequence[int], tokens: range, staging: Tensor) -> None:
        """Copies the KV of `tokens`, counted from the start of the first block, into `staging`."""

    def scatter(self, group: int, blocks: Sequence[int], tokens: range, staging: Tensor) -> None:
        """Copies `staging` into the blocks. It is the reverse of `gather`."""

    def warm_up(self) -> None:
        """Compiles and loads the copy kernels, without touching a block that is in use."""


class _QueuedChunk(NamedTuple):
    """One route's share of a KV chunk, from `enqueue` until it is sent or received."""

    transfer: Transfer
    num_bytes: int
    done: Future[None]
    # Each chunk waits for the one before it to leave the channel, which keeps them in order. The
    # wait needs no deadline, because the earlier chunk has one, and sets its event even on failure.
    previous_left_channel: threading.Event
    left_channel: threading.Event


class RouteEndpoint:
    """One rank's end of a route: a channel, its staging buffers, and a thread for each buffer.

    With two buffers, one KV chunk is gathered or scattered while another is sent or received.
    Chunks use the channel in the order that they were queued, but their futures may end in any
    order.
    """

    def __init__(
        self,
        transport: Transport,
        address: bytes,
        route: Route,
        channel_rank: int,
        store: BlockStore,
        staging_bytes: int,
        timeout_s: float,
    ) -> None:
        """Connects as SENDER_RANK or RECEIVER_RANK, which waits for the peer, and warms up."""
        self._route = route
        self._sends = channel_rank == SENDER_RANK
        self._store = store
        self._timeout_s = timeout_s
        self._queue: SimpleQueue[_QueuedChunk | None] = SimpleQueue()  # None ends the threads
        self._last_left_channel = threading.Event()
        self._last_left_channel.set()
        # These are the sequence numbers of the queued chunks that are neither copied nor dropped.
        self._pending_copies: set[int] = set()
        self._blocks_lock = threading.Lock()  # held throughout a gather or a scatter
        self._closed = False
        buffers = [
            _allocate_buffer(staging_bytes, transport.device)
            for _ in range(transport.num_staging_buffers)
        ]
        with _add_ranks_to_errors(route):
            self._channel = _connect_channel(transport, address, channel_rank)
            # This runs on the copies' own stream, so that the first real copy finds its memory in
            # torch's cache.
            self._channel.copy(store.warm_up, CONNECT_TIMEOUT_S)
        for staging in buffers:
            threading.Thread(target=self._run, args=(staging,), name="link", daemon=True).start()

    def enqueue(self, transfer: Transfer, num_bytes: int) -> Future[None]:
        """Queues a KV chunk to be sent or received. Call it from one thread at a time."""
        chunk = _QueuedChunk(
            transfer,
            num_bytes,
            done=Future(),
            previous_left_channel=self._last_left_channel,
            left_channel=threading.Event(),
        )
        self._last_left_channel = chunk.left_channel
        self._pending_copies.add(transfer.sequence_number)
        self._queue.put(chunk)
        return chunk.done

    def drop(self, sequence_number: int) -> None:
        """Cancels a queued chunk's copy, and waits for any copy in progress.

        The chunk still crosses the channel, because the two ends must stay in step.
        """
        with self._blocks_lock:
            self._pending_copies.discard(sequence_number)

    def close(self) -> None:
        """Aborts the channel, and waits for any copy in progress. No block is touched after it."""
        self._channel.abort()
        self._queue.put(None)
        with self._blocks_lock:
            self._closed = True

    def _run(self, staging: Tensor) -> None:
        """Moves queued chunks through one staging buffer, until the endpoint is closed."""
        while chunk := self._queue.get():
            try:
                with _add_ranks_to_errors(self._route):
                    staged = staging[: chunk.num_bytes]
                    if self._sends:
                        self._send_kv(chunk, staged)
                    else:
                        self._recv_kv(chunk, staged)
            except Exception as error:
                # The two ends are out of step now, so the later chunks must fail too.
                self._channel.abort()
                chunk.left_channel.set()
                chunk.done.set_exception(error)
            else:
                chunk.done.set_result(None)
        self._queue.put(None)  # This ends the next buffer's thread.

    def _send_kv(self, chunk: _QueuedChunk, staged: Tensor) -> None:
        """Gathers a chunk's KV from the cache into the staging buffer, and sends it."""
        self._copy_blocks(self._store.gather, chunk.transfer, staged)
        chunk.previous_left_channel.wait()
        self._channel.send(staged, self._timeout_s)
        chunk.left_channel.set()

    def _recv_kv(self, chunk: _QueuedChunk, staged: Tensor) -> None:
        """Receives a chunk's KV into the staging buffer, and scatters it into the cache."""
        chunk.previous_left_channel.wait()
        self._channel.receive(staged, self._timeout_s)
        chunk.left_channel.set()
        self._copy_blocks(self._store.scatter, chunk.transfer, staged)

    def _copy_blocks(
        self, gather_or_scatter: Callable[..., None], transfer: Transfer, staged: Tensor
    ) -> None:
        """Copies between the cache and the staging buffer, unless the chunk has been dropped."""
        with self._blocks_lock:
            if self._closed:
                raise TransportError("the link is closed")
            if transfer.sequence_number in self._pending_copies:
                self._pending_copies.remove(transfer.sequence_number)
                group = transfer.kv_chunk.group
                self._channel.copy(
                    lambda: gather_or_scatter(group, transfer.blocks, transfer.tokens, staged),
                    self._timeout_s,
                )


@contextmanager
def _add_ranks_to_errors(route: Route) -> Iterator[None]:
    """Records the route's two ranks in any TransportError that passes through."""
    try:
        yield
    except TransportError as error:
        error.ranks = route.sender, route.receiver
        raise


def _allocate_buffer(num_bytes: int, device: torch.device) -> Tensor:
    """Returns a byte buffer that any CUDA stream may use at once."""
    buffer = torch.empty(num_bytes, dtype=torch.uint8, device=device)
    # torch may hand out memory that a launched step still uses. That is safe only on the step's own
    # stream, so wait for the work that is on it now.
    if buffer.is_cuda:
        torch.cuda.current_stream(device).record_event().synchronize()
    return buffer


def _connect_channel(transport: Transport, address: bytes, channel_rank: int) -> Channel:
    """Connects a channel and passes one warm-up message over it, within CONNECT_TIMEOUT_S.

    The work is done on a thread that can be abandoned, because NCCL waits for the peer with no
    deadline.
    """
    connected: Future[Channel] = Future()
    # This is not a staging buffer, so that an abandoned thread keeps only a little memory alive.
    warm_up_buffer = _allocate_buffer(_WARM_UP_BYTES, transport.device)

    def connect_and_warm_up() -> None:
        try:
            channel = transport.connect(address, channel_rank)
            if channel_rank == SENDER_RANK:
                channel.send(warm_up_buffer, CONNECT_TIMEOUT_S)
            else:
                channel.receive(warm_up_buffer, CONNECT_TIMEOUT_S)
        except Exception as error:
            if connected.set_running_or_notify_cancel():
                connected.set_exception(error)
        else:
            if connected.set_running_or_notify_cancel():
                connected.set_result(channel)
            else:
                channel.abort()  # The caller has timed out.

    threading.Thread(target=connect_and_warm_up, name="link-connect", daemon=True).start()
    try:
        return connected.result(CONNECT_TIMEOUT_S)
    except TimeoutError:
        if not connected.cancel():  # The thread has finished after all.
            return connected.result()
        raise TransportError(
            f"the other end did not connect within {CONNECT_TIMEOUT_S:g} s"
        ) from None
