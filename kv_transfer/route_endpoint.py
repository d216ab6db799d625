"""Moves one route's part of each piece, on threads of its own, so that a frozen peer delays no other pair."""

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
    def gather(self, group: int, blocks: Sequence[int], tokens: range, staging: Tensor) -> None: ...

    def scatter(
        self, group: int, blocks: Sequence[int], tokens: range, staging: Tensor
    ) -> None: ...

    def warm_up(self) -> None: ...


class _PostedPiece(NamedTuple):
    transfer: Transfer
    num_bytes: int
    moved: Future[None]
    may_use_channel: threading.Event  # the previous piece's `has_left_channel`
    has_left_channel: threading.Event


class RouteEndpoint:
    """One end of a channel, with its staging buffers. Making it connects and warms the channel.

    Each buffer has a thread, so one piece is gathered or scattered while another is sent or received.
    Pieces use the channel in the order that they were posted, but their futures may end in any order.
    """

    def __init__(
        self,
        transport: Transport,
        address: bytes,
        route: Route,
        side: int,
        store: BlockStore,
        staging_bytes: int,
        timeout_s: float,
    ) -> None:
        self._route = route
        self._sends = side == SENDER_RANK
        self._store = store
        self._timeout_s = timeout_s
        self._posted: SimpleQueue[_PostedPiece | None] = SimpleQueue()
        self._last_has_left_channel = threading.Event()
        self._last_has_left_channel.set()
        # the sequence numbers that are posted, and neither copied nor dropped
        self._wanted: set[int] = set()
        self._touching_blocks = threading.Lock()
        self._closed = False
        buffers = [
            _new_buffer(staging_bytes, transport.device)
            for _ in range(transport.num_staging_buffers)
        ]
        with _blaming(route):
            self._channel = _connect(transport, address, side)
            # On the copies' own stream, so that the first real one finds its memory in torch's cache.
            self._channel.copy(store.warm_up, CONNECT_TIMEOUT_S)
        for staging in buffers:
            threading.Thread(target=self._run, args=(staging,), name="link", daemon=True).start()

    def post(self, transfer: Transfer, num_bytes: int) -> Future[None]:
        """Queues a piece to be sent or received. Call it from one thread at a time."""
        piece = _PostedPiece(
            transfer, num_bytes, Future(), self._last_has_left_channel, threading.Event()
        )
        self._last_has_left_channel = piece.has_left_channel
        self._wanted.add(transfer.sequence_number)
        self._posted.put(piece)
        return piece.moved

    def drop(self, sequence_number: int) -> None:
        with self._touching_blocks:
            self._wanted.discard(sequence_number)

    def close(self) -> None:
        self._channel.abort()
        self._posted.put(None)
        with self._touching_blocks:
            self._closed = True

    def _run(self, staging: Tensor) -> None:
        while piece := self._posted.get():
            try:
                with _blaming(self._route):
                    staged = staging[: piece.num_bytes]
                    if self._sends:
                        self._send_kv(piece, staged)
                    else:
                        self._recv_kv(piece, staged)
            except Exception as error:
                self._channel.abort()  # the ends are out of step, so the later pieces must fail too
                piece.has_left_channel.set()
                piece.moved.set_exception(error)
            else:
                piece.moved.set_result(None)
        self._posted.put(None)  # for the other buffers' threads

    def _send_kv(self, piece: _PostedPiece, staged: Tensor) -> None:
        self._copy(self._store.gather, piece.transfer, staged)
        piece.may_use_channel.wait()  # the previous piece has a deadline
        self._channel.send(staged, self._timeout_s)
        piece.has_left_channel.set()

    def _recv_kv(self, piece: _PostedPiece, staged: Tensor) -> None:
        piece.may_use_channel.wait()  # the previous piece has a deadline
        self._channel.receive(staged, self._timeout_s)
        piece.has_left_channel.set()
        self._copy(self._store.scatter, piece.transfer, staged)

    def _copy(self, copy: Callable[..., None], transfer: Transfer, staged: Tensor) -> None:
        with self._touching_blocks:
            if self._closed:
                raise TransportError("the link is closed")
            if transfer.sequence_number in self._wanted:
                self._wanted.remove(transfer.sequence_number)
                group = transfer.piece.group
                blocks = transfer.blocks
                tokens = transfer.tokens
                self._channel.copy(lambda: copy(group, blocks, tokens, staged), self._timeout_s)


@contextmanager
def _blaming(route: Route) -> Iterator[None]:
    try:
        yield
    except TransportError as error:
        error.ranks = route.sender, route.receiver
        raise


def _new_buffer(num_bytes: int, device: torch.device) -> Tensor:
    buffer = torch.empty(num_bytes, dtype=torch.uint8, device=device)
    # torch hands out memory that a launched step still uses, which is safe only on the same stream
    if buffer.is_cuda:
        torch.cuda.current_stream(device).record_event().synchronize()
    return buffer


def _connect(transport: Transport, address: bytes, rank: int) -> Channel:
    """On a thread that can be abandoned, because NCCL waits for the peer with no deadline."""
    connected: Future[Channel] = Future()
    warm_up = _new_buffer(_WARM_UP_BYTES, transport.device)  # all that such a thread keeps

    def connect_and_warm() -> None:
        try:
            channel = transport.connect(address, rank)
            if rank == SENDER_RANK:
                channel.send(warm_up, CONNECT_TIMEOUT_S)
            else:
                channel.receive(warm_up, CONNECT_TIMEOUT_S)
        except Exception as error:
            if connected.set_running_or_notify_cancel():
                connected.set_exception(error)
        else:
            if connected.set_running_or_notify_cancel():
                connected.set_result(channel)
            else:
                channel.abort()

    threading.Thread(target=connect_and_warm, name="link-connect", daemon=True).start()
    try:
        return connected.result(CONNECT_TIMEOUT_S)
    except TimeoutError:
        if not connected.cancel():
            return connected.result()
        raise TransportError(
            f"the other end did not connect within {CONNECT_TIMEOUT_S:g} s"
        ) from None
