"""What links, and the ranks of a worker, need from NCCL or gloo."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

SENDER_RANK = 0
RECEIVER_RANK = 1


class TransportError(Exception):
    """The peer is gone, or did not answer in time. The channel cannot be used again."""

    # if the channel is a link's: its route's sender and receiver
    ranks: tuple[int, int] | None = None


class Channel(Protocol):
    """One end of a two-rank communicator that is used in one direction.

    One send or receive may be in progress at a time, and one copy beside it, each on any thread.
    There are no tags: sends and receives match in the order of the calls, and their sizes must be equal.
    Every method but `abort` returns once the device has finished, or raises TransportError.
    """

    def send(self, data: Tensor, timeout_s: float) -> None:
        """`data` is contiguous uint8 on the transport's device."""

    def receive(self, data: Tensor, timeout_s: float) -> None: ...

    def copy(self, operation: Callable[[], None], timeout_s: float) -> None:
        """Runs a gather or a scatter beside the engine's compute."""

    def abort(self) -> None:
        """Gives the channel up. Any thread may call this, more than once, and it never blocks."""


class Transport(Protocol):
    """Makes the channels of one worker."""

    device: torch.device
    # for each route; with two, a piece is copied while another is on the wire
    num_staging_buffers: int

    def open(self) -> bytes:
        """At rank 0: an address for one new channel or group, which all members then pass on to join it."""

    def connect(self, address: bytes, rank: int) -> Channel:
        """Waits for the other end, perhaps for ever: call it on a thread that can be abandoned."""

    def forget(self, address: bytes) -> None:
        """Lets go of an address that `open` may have given, and that nobody will connect to now."""

    def join_group(self, address: bytes, rank: int, size: int) -> Any:
        """Waits for all members. The group has the collectives that a model asks for, and they have no deadline."""
