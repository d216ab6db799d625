"""The interface to NCCL and gloo, which KV links and a worker's process groups are built on.

nccl.py implements it for GPUs, and gloo.py for CPUs.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

# These are ranks within a channel's two-rank communicator, not within a worker.
SENDER_RANK = 0
RECEIVER_RANK = 1


class TransportError(Exception):
    """A failure of NCCL or gloo, such as a peer that is gone or did not answer in time.

    The channel cannot be used again.
    """

    # On a link, these are the failed route's sending and receiving rank, each in its own worker.
    ranks: tuple[int, int] | None = None


class Channel(Protocol):
    """One end of a two-rank communicator that is used in one direction.

    One send or receive may be in progress at a time, and one copy beside it, each on any thread.
    There are no tags: sends and receives match in the order of the calls, and their sizes must be
    equal. Every method but `abort` returns once the device has finished, or raises TransportError.
    """

    def send(self, data: Tensor, timeout_s: float) -> None:
        """Sends `data`, which must be contiguous uint8 on the transport's device."""

    def receive(self, data: Tensor, timeout_s: float) -> None:
        """Fills `data` with the bytes of the matching send."""

    def copy(self, operation: Callable[[], None], timeout_s: float) -> None:
        """Runs a gather or a scatter of KV blocks, concurrently with the engine's compute."""

    def abort(self) -> None:
        """Ends the channel for good. It never blocks, and any thread may call it more than once."""


class Transport(Protocol):
    """The factory of one rank's channels and process groups."""

    device: torch.device
    # Each route has this many. With two, one KV chunk is copied while another is on the wire.
    num_staging_buffers: int

    def open(self) -> bytes:
        """Returns the rendezvous address for one new channel or group.

        The member that will be rank 0 calls this. Every member then passes the address to `connect`
        or `join_group`.
        """

    def connect(self, address: bytes, rank: int) -> Channel:
        """Joins a channel as SENDER_RANK or RECEIVER_RANK.

        It waits for the other end, perhaps for ever, so call it on a thread that can be abandoned.
        """

    def forget(self, address: bytes) -> None:
        """Releases an address that nobody will connect to now. It may be another transport's."""

    def join_group(self, address: bytes, rank: int, size: int) -> Any:
        """Joins a process group of `size` members, and waits for them all.

        The result is a `ProcessGroup` of model_engine, which this package may not import. Its
        collectives have no deadline.
        """
