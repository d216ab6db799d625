"""Moves posted pieces over one channel, on a thread of its own, so that a frozen peer delays no other pair."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Protocol

import torch
from torch import Tensor

from kv_transfer.ledger import Transfer
from kv_transfer.transport import SENDER_RANK, Channel, Transport, TransportError

log = logging.getLogger("baton")

CONNECT_TIMEOUT_S = 120.0
_WARM_UP_BYTES = 1 << 20


class BlockStore(Protocol):
    def gather(self, group: int, blocks: Sequence[int], staging: Tensor) -> None: ...

    def scatter(self, group: int, blocks: Sequence[int], staging: Tensor) -> None: ...


class Link:
    """One end of a link. Making it connects and warms the channel; `start` lets it carry pieces."""

    def __init__(
        self, transport: Transport, address: bytes, rank: int, epoch: int, staging_bytes: int, timeout_s: float
    ) -> None:
        self.epoch = epoch
        self.sends = rank == SENDER_RANK
        self._timeout_s = timeout_s
        self._staging = torch.empty(staging_bytes, dtype=torch.uint8, device=transport.device)
        self._posted: SimpleQueue[Transfer | None] = SimpleQueue()
        self._touching_blocks = threading.Lock()
        self._closed = False
        self._channel = _connect(transport, address, rank)

    def start(self, store: BlockStore, on_done: Callable[[Transfer], None], on_broken: Callable[[], None]) -> None:
        """The callbacks run on the link's thread."""
        threading.Thread(target=self._run, args=(store, on_done, on_broken), name="link", daemon=True).start()

    def post(self, transfer: Transfer) -> None:
        self._posted.put(transfer)

    def drop(self, transfer: Transfer) -> None:
        with self._touching_blocks:
            transfer.dropped = True

    def close(self) -> None:
        self._channel.abort()
        self._posted.put(None)
        with self._touching_blocks:
            self._closed = True

    def _run(self, store: BlockStore, on_done: Callable[[Transfer], None], on_broken: Callable[[], None]) -> None:
        try:
            while transfer := self._posted.get():
                staged = self._staging[: transfer.piece.num_bytes]
                if self.sends:
                    self._copy(store.gather, transfer, staged)
                    self._channel.send(staged, self._timeout_s)
                else:
                    self._channel.receive(staged, self._timeout_s)
                    self._copy(store.scatter, transfer, staged)
                on_done(transfer)
        except Exception as error:
            if not self._closed:
                log.warning("A KV link broke: %s", error, exc_info=not isinstance(error, TransportError))
                on_broken()

    def _copy(self, copy: Callable[[int, Sequence[int], Tensor], None], transfer: Transfer, staged: Tensor) -> None:
        with self._touching_blocks:
            if self._closed:
                raise TransportError("the link is closed")
            if not transfer.dropped:
                self._channel.copy(lambda: copy(transfer.piece.group, transfer.blocks, staged), self._timeout_s)


def _connect(transport: Transport, address: bytes, rank: int) -> Channel:
    """On a thread that can be abandoned, because NCCL waits for the peer with no deadline."""
    connected: Future[Channel] = Future()
    warm_up = torch.empty(_WARM_UP_BYTES, dtype=torch.uint8, device=transport.device)  # all that such a thread keeps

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
