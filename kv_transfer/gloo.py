"""The CPU transport. It uses no tags, so it has the ordering rules of NCCL."""

import json
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any, BinaryIO

import torch
from torch import Tensor
from torch.distributed import ProcessGroupGloo, Store

from kv_transfer.transport import RECEIVER_RANK, SENDER_RANK, TransportError

_RENDEZVOUS_TIMEOUT_S = 60.0
_NO_TAG = 0


class GlooTransport:
    device = torch.device("cpu")

    def __init__(self, host: str) -> None:
        self._host = host
        self._listeners: dict[bytes, socket.socket] = {}

    def open(self) -> bytes:
        listener = socket.create_server((self._host, 0))
        listener.settimeout(_RENDEZVOUS_TIMEOUT_S)
        address = f"{self._host}:{listener.getsockname()[1]}".encode()
        self._listeners[address] = listener
        return address

    def connect(self, address: bytes, rank: int) -> "GlooChannel":
        gloo: Any = ProcessGroupGloo
        try:
            options = gloo._Options()
            options._devices = [gloo.create_device(hostname=self._host)]
            options._timeout = timedelta(seconds=_RENDEZVOUS_TIMEOUT_S)
            with self._meet(address, rank) as peer, peer.makefile("rb") as incoming:
                peer.settimeout(_RENDEZVOUS_TIMEOUT_S)
                store = _PairStore(peer, incoming)
                group = gloo(store, rank, 2, options)
                store.meet(rank)
                return GlooChannel(group)
        except (OSError, RuntimeError, ValueError) as error:
            raise TransportError(f"gloo could not connect through {address.decode()}: {error}") from error

    def _meet(self, address: bytes, rank: int) -> socket.socket:
        if rank == SENDER_RANK:
            with self._listeners.pop(address) as listener:
                return listener.accept()[0]
        host, _, port = address.decode().rpartition(":")
        return socket.create_connection((host, int(port)), _RENDEZVOUS_TIMEOUT_S)


class _PairStore(Store):
    """Carries gloo's rendezvous between two ranks. torch's TCPStore would look every address up in the DNS."""

    def __init__(self, peer: socket.socket, incoming: BinaryIO) -> None:
        super().__init__()
        self._peer, self._incoming = peer, incoming
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self._values[key] = bytes(value)
        self._peer.sendall(json.dumps([key, bytes(value).hex()]).encode() + b"\n")

    def get(self, key: str) -> bytes:
        while key not in self._values:
            name, value = json.loads(self._incoming.readline())
            self._values[name] = bytes.fromhex(value)
        return self._values[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def meet(self, rank: int) -> None:
        """Neither end may close the socket while the other could still need it."""
        self.set(f"done/{rank}", b"")
        self.get(f"done/{1 - rank}")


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
