"""The CPU transport. It uses no tags, so it has the ordering rules of NCCL."""

import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroupGloo

from kv_transfer.socket_store import SocketStore
from kv_transfer.transport import RECEIVER_RANK, SENDER_RANK, Channel, TransportError

_RENDEZVOUS_TIMEOUT_S = 60.0
# a rank waits for another's first compilation, and a frozen worker is ended whole
_NO_DEADLINE = timedelta(days=7)
_NO_TAG = 0


class GlooTransport:
    device = torch.device("cpu")
    num_staging_buffers = 1  # a copy beside a send would only take another core from the kernels

    def __init__(self, host: str) -> None:
        self._host = host
        self._listeners: dict[bytes, socket.socket] = {}

    def open(self) -> bytes:
        listener = socket.create_server(
            (self._host, 0), family=socket.AF_INET6 if ":" in self._host else socket.AF_INET
        )
        listener.settimeout(_RENDEZVOUS_TIMEOUT_S)
        address = f"{self._host}:{listener.getsockname()[1]}".encode()
        self._listeners[address] = listener
        return address

    def connect(self, address: bytes, rank: int) -> Channel:
        return GlooChannel(self._join(address, rank, 2))

    def forget(self, address: bytes) -> None:
        if listener := self._listeners.pop(address, None):
            listener.close()

    def join_group(self, address: bytes, rank: int, size: int) -> "GlooGroup":
        return GlooGroup(self._join(address, rank, size))

    def _join(self, address: bytes, rank: int, size: int) -> ProcessGroupGloo:
        gloo: Any = ProcessGroupGloo
        try:
            options = gloo._Options()
            options._devices = [gloo.create_device(hostname=self._host)]
            options._timeout = timedelta(seconds=_RENDEZVOUS_TIMEOUT_S)
            with ExitStack() as sockets:
                store = SocketStore(
                    [sockets.enter_context(each) for each in self._meet(address, rank, size)],
                    _RENDEZVOUS_TIMEOUT_S,
                )
                group = gloo(store, rank, size, options)
                store.meet(rank, size)
                return group
        except (OSError, RuntimeError, ValueError) as error:
            raise TransportError(
                f"gloo could not connect through {address.decode()}: {error}"
            ) from error

    def _meet(self, address: bytes, rank: int, size: int) -> Iterator[socket.socket]:
        if rank == 0:
            with self._listeners.pop(address) as listener:
                yield from (listener.accept()[0] for _ in range(size - 1))
        else:
            host, _, port = address.decode().rpartition(":")
            yield socket.create_connection((host, int(port)), _RENDEZVOUS_TIMEOUT_S)


class GlooGroup:
    def __init__(self, group: ProcessGroupGloo) -> None:
        self._group: Any = group

    def all_gather(self, part: Tensor, parts: Tensor) -> None:
        self._group.allgather(list(parts), part, _NO_DEADLINE).wait()

    def all_to_all(self, sent: Tensor, received: Tensor) -> None:
        self._group.alltoall_base(received, sent, [], [], _NO_DEADLINE).wait()

    def all_reduce(self, tensor: Tensor) -> None:
        self._group.allreduce(tensor, timeout=_NO_DEADLINE).wait()

    def broadcast(self, tensor: Tensor) -> None:
        self._group.broadcast(tensor, 0, _NO_DEADLINE).wait()

    def launch_lock(self) -> AbstractContextManager[object]:
        return nullcontext()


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
