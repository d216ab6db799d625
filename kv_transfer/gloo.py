"""The CPU transport. It uses no tags, so it has the ordering rules of NCCL."""

import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroupGloo, TCPStore

from kv_transfer.transport import RECEIVER_RANK, SENDER_RANK, TransportError

_RENDEZVOUS_TIMEOUT = timedelta(seconds=60)
_NO_TAG = 0


class GlooTransport:
    device = torch.device("cpu")

    def __init__(self, host: str) -> None:
        self._host = host
        self._open_stores: dict[bytes, TCPStore] = {}

    def open(self) -> bytes:
        # Left to itself a TCPStore listens on every interface, so it is handed a bound socket.
        listener = socket.create_server((self._host, 0))
        port = listener.getsockname()[1]
        address = f"{self._host}:{port}".encode()
        self._open_stores[address] = TCPStore(
            self._host, port, is_master=True, timeout=_RENDEZVOUS_TIMEOUT, master_listen_fd=listener.detach()
        )
        return address

    def connect(self, address: bytes, rank: int) -> "GlooChannel":
        host, _, port = address.decode().rpartition(":")
        options = ProcessGroupGloo._Options()
        options._devices = [ProcessGroupGloo.create_device(hostname=self._host)]
        options._timeout = _RENDEZVOUS_TIMEOUT
        try:
            if rank == SENDER_RANK:
                store = self._open_stores.pop(address)
            else:
                store = TCPStore(host, int(port), timeout=_RENDEZVOUS_TIMEOUT)
            return GlooChannel(ProcessGroupGloo(store, rank, 2, options))  # type: ignore[arg-type]
        except RuntimeError as error:
            raise TransportError(f"gloo could not connect through {host}:{port}: {error}") from error


class GlooChannel:
    def __init__(self, group: ProcessGroupGloo) -> None:
        self._group: Any = group

    def send(self, data: Tensor, timeout_s: float) -> None:
        self._complete(lambda group: group.send([data], RECEIVER_RANK, _NO_TAG), timeout_s)

    def receive(self, data: Tensor, timeout_s: float) -> None:
        self._complete(lambda group: group.recv([data], SENDER_RANK, _NO_TAG), timeout_s)

    def copy(self, operation: Callable[[], None], timeout_s: float) -> None:
        operation()

    def abort(self) -> None:
        # gloo cannot wake a posted operation. The sockets close when the last one has ended.
        self._group = None

    def _complete(self, post: Callable[[Any], Any], timeout_s: float) -> None:
        group = self._group
        if group is None:
            raise TransportError("the channel was aborted")
        try:
            post(group).wait(timedelta(seconds=timeout_s))
        except RuntimeError as error:
            raise TransportError(f"gloo: {error}") from error
