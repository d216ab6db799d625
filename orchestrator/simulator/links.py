"""Stand-ins for KV links (kv_transfer.link) and their transports.

As with NCCL, sends and receives have no tags and are matched only by their order, and one that has
been posted cannot be withdrawn.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from baton.messages import KvFormat, LinkName
from kv_transfer.plan import TransferPlanner
from kv_transfer.transfer_table import Transfer
from orchestrator.simulator.clock import Clock, Timer
from orchestrator.simulator.hardware import SimulatedEngine, SimulatedHardware
from orchestrator.simulator.hooks import Hook
from orchestrator.simulator.process import SimulatedProcess


class LinkHooks:
    """What can be watched on a simulated link."""

    def __init__(self) -> None:
        self.opened: Hook[[SimulatedChannel]] = Hook()
        self.posted: Hook[[SimulatedLinkEnd, Transfer]] = Hook()
        self.copying: Hook[[SimulatedLinkEnd, Transfer]] = Hook()  # out of blocks, or into them
        self.timed_out: Hook[[SimulatedLinkEnd]] = Hook()


class LinkOwner(Protocol):
    """What a link's end needs of the SimulatedWorker that it belongs to."""

    name: str
    engine: SimulatedEngine
    process: SimulatedProcess

    def on_link_made(self, link: LinkName, end: "SimulatedLinkEnd") -> None: ...

    def on_link_broken(self, link: LinkName) -> None: ...

    def on_transferred(self, link: LinkName, transfer: Transfer) -> None: ...


class SimulatedNetwork:
    """All the channels of a simulated cluster, and the clock and delays that they share."""

    def __init__(self, clock: Clock, hardware: SimulatedHardware, hooks: LinkHooks) -> None:
        self.clock = clock
        self.hardware = hardware
        self.hooks = hooks
        self.channels: dict[bytes, SimulatedChannel] = {}  # by address

    def open(self, name: LinkName) -> "SimulatedChannel":
        channel = SimulatedChannel(self, name, address=str(len(self.channels)).encode())
        self.channels[channel.address] = channel
        self.hooks.opened.fire(channel)
        return channel


class SimulatedChannel:
    """The transport between the two ends of one link.

    An operation completes once both ends wait in one. Connecting is the first operation, and each
    KV chunk is another.
    """

    def __init__(self, network: SimulatedNetwork, name: LinkName, address: bytes) -> None:
        self.network = network
        self.name = name
        self.address = address
        self.ends: list[SimulatedLinkEnd] = []  # the sender's, then the receiver's
        self.is_hung = False  # a fault: no operation completes
        self.is_severed = False  # an end has broken, closed or died

    def sever(self) -> None:
        """Breaks the channel for good. An end that is waiting notices later, or times out."""
        if not self.is_severed:
            self.is_severed = True
            for end in self.ends:
                if end.is_waiting:
                    end.notice_severed()

    def match(self) -> None:
        """Completes the current operation if both ends are waiting in it."""
        if len(self.ends) == 2 and not (self.is_hung or self.is_severed):
            sender, receiver = self.ends
            if sender.is_waiting and receiver.is_waiting:
                data = sender.staged
                sender.complete(None)
                receiver.complete(data)


class SimulatedLinkEnd:
    """A worker's `LinkEnd`, with the thread that connects it and the one that moves its KV."""

    def __init__(
        self, channel: SimulatedChannel, worker: LinkOwner, peer_kv_format: KvFormat
    ) -> None:
        self.channel = channel
        self.worker = worker
        self.epoch = channel.name.epoch
        self.is_sender = not channel.ends
        if self.is_sender:
            self.planner = TransferPlanner(worker.engine.kv_format, peer_kv_format)
        else:
            self.planner = TransferPlanner(peer_kv_format, worker.engine.kv_format)
        self.is_made = False
        self.is_closed = False
        self.is_broken = False
        self.is_waiting = False  # in an operation, for the other end
        self.waiting_since = 0.0
        self.staged: Any = None  # the KV that the sender has gathered
        # A fault can set these delays.
        self.connect_lag_s = 0.0
        self.callback_lag_s = 0.0
        self._clock = channel.network.clock
        self._hardware = channel.network.hardware
        self._hooks = channel.network.hooks
        self._posted: deque[Transfer] = deque()  # the first one is under way
        self._dropped: set[int] = set()  # the sequence numbers of chunks to discard on arrival
        self._timeout: Timer | None = None
        channel.ends.append(self)

    def connect(self) -> None:
        self._wait()

    def post_transfer(self, transfer: Transfer) -> None:
        self._hooks.posted.fire(self, transfer)
        self._posted.append(transfer)
        if len(self._posted) == 1:
            self.worker.process.after(self._hardware.thread_s(), self._begin_transfer)

    def drop(self, transfer: Transfer) -> None:
        self._dropped.add(transfer.sequence_number)

    def close(self) -> None:
        self.is_closed = True
        self._stop_waiting()
        self.channel.sever()

    def fail(self) -> None:
        """Breaks this end, as when the transport raises an error."""
        self._stop_waiting()
        self.channel.sever()
        if not (self.is_closed or self.is_broken):
            self.is_broken = True
            self._call_back(self.worker.on_link_broken, self.channel.name)

    def notice_severed(self) -> None:
        """Has this end fail once it notices that its peer has gone, if it ever does."""
        delay_s = self._hardware.notice_s()
        if math.isfinite(delay_s):
            self.worker.process.after(delay_s, self.fail)

    def complete(self, data: Any) -> None:
        """Ends the wait in an operation that the other end has joined."""
        self._stop_waiting()
        if self.is_made:
            delay_s = self._hardware.kv_chunk_s(self._posted[0])
            self.worker.process.after(delay_s, self._finish_transfer, data)
        else:
            self.worker.process.after(self._hardware.connect_s(), self._finish_connecting)

    def _finish_connecting(self) -> None:
        lag_s = self.connect_lag_s
        if lag_s:
            self.connect_lag_s = 0.0
            self.worker.process.after(lag_s, self._finish_connecting)
        elif not self.is_broken:
            self.is_made = True
            self._call_back(self.worker.on_link_made, self.channel.name, self)

    def _begin_transfer(self) -> None:
        if self.is_closed or self.is_broken:
            return
        if self.is_sender:
            self._hooks.copying.fire(self, self._posted[0])
            self.staged = self.worker.engine.device.gather(self._posted[0])
        self._wait()

    def _finish_transfer(self, data: Any) -> None:
        if self.is_broken or (self.is_closed and not self.is_sender):
            return
        if not self.is_sender and self._posted[0].sequence_number not in self._dropped:
            self._hooks.copying.fire(self, self._posted[0])
            self.worker.engine.device.scatter(self._posted[0], data)
        self._call_back(self._report_transferred)

    def _report_transferred(self) -> None:
        transfer = self._posted.popleft()
        if self._posted:
            self.worker.process.after(self._hardware.thread_s(), self._begin_transfer)
        self.worker.on_transferred(self.channel.name, transfer)

    def _call_back(self, action: Callable[..., None], *arguments: Any) -> None:
        """Calls the worker after a delay, as a thread that must first get the worker's lock.

        The link may have been closed by then.
        """
        delay_s = self.callback_lag_s + self._hardware.thread_s()
        self.worker.process.after(delay_s, action, *arguments)

    def _wait(self) -> None:
        """Waits in an operation until the other end joins it, or it times out."""
        self.is_waiting = True
        self.waiting_since = self._clock.now
        self.channel.match()
        if self.is_waiting:
            self._timeout = self.worker.process.after(self._hardware.link_timeout_s, self._time_out)
            if self.channel.is_severed:
                self.notice_severed()

    def _stop_waiting(self) -> None:
        self.is_waiting = False
        self._clock.cancel(self._timeout)

    def _time_out(self) -> None:
        if self.is_waiting:
            self._hooks.timed_out.fire(self)
            self.fail()
