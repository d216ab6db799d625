"""Moves one route's part of each piece, on a thread of its own, so that a frozen peer delays no other pair."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Protocol

import torch
from torch import Tensor

from kv_transfer.ledger import Transfer
from kv_transfer.plan import Route
from kv_transfer.transport import SENDER_RANK, Channel, Transport, TransportError

CONNECT_TIMEOUT_S = 120.0
_WARM_UP_BYTES = 1 << 20


class BlockStore(Protocol):
    def gather(self, group: int, blocks: Sequence[int], tokens: range, staging: Tensor) -> None: ...

    def scatter(self, group: int, blocks: Sequence[int], tokens: range, staging: Tensor) -> None: ...

    def warm_up(self) -> None: ...


class Strand:
    """One end of a channel, with its staging buffer. Making it connects and warms the channel."""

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
        self._route, self._sends, self._store, self._timeout_s = route, side == SENDER_RANK, store, timeout_s
        self._staging = _new_buffer(staging_bytes, transport.device)
        self._posted: SimpleQueue[tuple[Transfer, int, Future[None]] | None] = SimpleQueue()
        self._wanted: set[int] = set()  # the sequence numbers that are posted, and neither copied nor dropped
        self._touching_blocks = threading.Lock()
        self._closed = False
        store.warm_up()
        with _blaming(route):
            self._channel = _connect(transport, address, side)
        threading.Thread(target=self._run, name="link", daemon=True).start()

    def post(self, transfer: Transfer, num_bytes: int) -> Future[None]:
        moved: Future[None] = Future()
        self._wanted.add(transfer.sequence_number)
        self._posted.put((transfer, num_bytes, moved))
        return moved

    def drop(self, sequence_number: int) -> None:
        with self._touching_blocks:
            self._wanted.discard(sequence_number)

    def close(self) -> None:
        self._channel.abort()
        self._posted.put(None)
        with self._touching_blocks:
            self._closed = True

    def _run(self) -> None:
        while posted := self._posted.get():
            transfer, num_bytes, moved = posted
            try:
                with _blaming(self._route):
                    self._move(transfer, self._staging[:num_bytes])
            except Exception as error:
                self._channel.abort()  # the ends are out of step, so the later pieces must fail too
                moved.set_exception(error)
            else:
                moved.set_result(None)

    def _move(self, transfer: Transfer, staged: Tensor) -> None:
        if self._sends:
            self._copy(self._store.gather, transfer, staged)
            self._channel.send(staged, self._timeout_s)
        else:
            self._channel.receive(staged, self._timeout_s)
            self._copy(self._store.scatter, transfer, staged)

    def _copy(self, copy: Callable[..., None], transfer: Transfer, staged: Tensor) -> None:
        with self._touching_blocks:
            if self._closed:
                raise TransportError("the link is closed")
            if transfer.sequence_number in self._wanted:
                self._wanted.remove(transfer.sequence_number)
                group, blocks, tokens = transfer.piece.group, transfer.blocks, transfer.tokens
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
    if buffer.is_cuda:  # torch hands out memory that a launched step still uses, which is safe only on the same stream
        torch.cuda.current_stream(device).record_event().synchronize()
    return buffer


def _connect(transport: Transport, address: bytes, rank: int) -> Channel:
    """On a thread that can be abandoned, because NCCL waits for the peer with no deadline."""
    connected: Future[Channel] = Future()
    warm_up = _new_buffer(_WARM_UP_BYTES, transport.device)  # all that such a thread keeps

    def connect_and_warm() -> None:
        try:
            channel = transport.connect(address, rank)
            (channel.send if rank == SENDER_RANK else channel.receive)(warm_up, CONNECT_TIMEOUT_S)
        except Exception as error:
            if connected.set_running_or_notify_cancel():
                connected.set_exception(error)
        else:
            connected.set_result(channel) if connected.set_running_or_notify_cancel() else channel.abort()

    threading.Thread(target=connect_and_warm, name="link-connect", daemon=True).start()
    try:
        return connected.result(CONNECT_TIMEOUT_S)
    except TimeoutError:
        if not connected.cancel():
            return connected.result()
        raise TransportError(f"the other end did not connect within {CONNECT_TIMEOUT_S:g} s") from None
