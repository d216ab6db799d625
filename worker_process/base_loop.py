"""The worker's loop as plain code: what follows a command, a step, a copy or a link's event.

This is the counterpart of the busy loop in vLLM's EngineCore. Start with `_step` and `change`.

It has no threads and reads no clock. A subclass supplies how to wait, to run something in the
background, to launch a step and to make a link. WorkerLoop (worker_process.loop) does that with
threads and SimulatedWorker (orchestrator.simulator.worker) with a fake clock, so the fault
simulation tests the loop that serves requests.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Generic, ParamSpec, TypeVar

from baton.messages import (
    JoinLink,
    KvFormat,
    LinkName,
    OpenLink,
    SendDebugTensors,
    WorkerCommand,
    WorkerReport,
    WorkerStats,
)
from kv_transfer.transfer_table import LinkEnd, Transfer
from model_engine.kv_cache.copies import BlockCopy
from model_engine.step_plan import Outcome, StepPlan
from worker_process.core import WorkerCore

P = ParamSpec("P")

# Sends a report to the orchestrator. It is called under the worker's lock, so it must not wait.
Publish = Callable[[WorkerReport], None]

LinkEndT = TypeVar("LinkEndT", bound=LinkEnd)


class BaseWorkerLoop(ABC, Generic[LinkEndT]):
    """Drives a WorkerCore: gives it commands and results, runs its steps and publishes its events.

    One lock guards the core. A step computes outside the lock, so commands and KV transfers never
    wait for a step. The thread that makes an event also publishes it, because waking another
    thread would cost the engine's thread the GIL in every step.
    """

    def __init__(
        self,
        core: WorkerCore,
        lock: AbstractContextManager[object],
        steps_ahead: int,
        has_host_tier: bool,
        debug_tensors: Callable[[], bytes] = bytes,
    ) -> None:
        """`steps_ahead` is how many steps may still be running while the next is scheduled."""
        self.core = core
        self.checks_deadlines = True  # a simulation turns this off, so that no timeout hides a bug
        self._lock = lock
        self._steps_ahead = steps_ahead
        self._has_host_tier = has_host_tier
        self._debug_tensors = debug_tensors
        self._publish: Publish | None = None  # until this is set, events stay in the core
        self._published_stats: WorkerStats | None = None
        self._num_steps_in_flight = 0
        # A subclass counts its heartbeats here to notice a step that hangs. A clock would also
        # count the time that the process spent suspended.
        self._num_heartbeats_in_step = 0

    # These are the ways in. Each takes the lock, and may be called from any thread.

    def change(self, action: Callable[P, None], *args: P.args, **kwargs: P.kwargs) -> None:
        """Runs `action`, which changes the core, and then does what any change may call for."""
        with self._lock:
            action(*args, **kwargs)
            if self._has_host_tier:
                self._post_copies()
            self._publish_report()
            self._wake_engine()

    def submit(self, commands: list[WorkerCommand]) -> None:
        """Handles a batch of the orchestrator's commands."""
        self.change(self._handle, commands)

    def on_copied(self) -> None:
        self.change(self.core.on_copied)

    def on_link_made(self, link: LinkName, end: LinkEndT) -> None:
        self.change(self.core.links.on_made, link, end)

    def on_link_broken(self, link: LinkName) -> None:
        self.change(self.core.links.on_broken, link)

    def on_transferred(self, link: LinkName, transfer: Transfer) -> None:
        self.change(self.core.links.on_transferred, link, transfer)

    # The engine's thread runs these.

    def _step(self) -> bool:
        """Schedules and launches a step, and waits for the oldest one if it cannot run ahead.

        Returns True if it launched a step and may run ahead, so that the next can be scheduled at
        once. Returns False if it waited, for a step or for work.
        """
        core = self.core
        with self._lock:
            self._num_heartbeats_in_step = 0
            if self.checks_deadlines:
                core.check_deadlines()
            plan = core.schedule()
            if self._has_host_tier:
                self._post_copies()
            if core.has_events or plan is None:
                self._publish_report()
            if plan is None and not self._num_steps_in_flight:
                self._wait_for_work()
                return False
        if plan:
            self._launch(plan)
            self._num_steps_in_flight += 1
            if self._num_steps_in_flight <= self._steps_ahead:
                return True
        self._wait_for_step()
        return False

    def _end_step(self, outcomes: list[Outcome]) -> None:
        """Applies the outcomes of the oldest step in flight."""
        self.change(self.core.apply, outcomes)
        self._num_steps_in_flight -= 1

    # These run under the lock.

    def _handle(self, commands: list[WorkerCommand]) -> None:
        # The orchestrator must know which requests arrived, even if one of them kills the worker.
        self.core.acknowledge(commands)
        self._publish_report()
        for command in commands:
            self.core.handle(command)
            if isinstance(command, OpenLink | JoinLink):
                self._run_in_background("link-maker", partial(self._make_link, command))
            elif isinstance(command, SendDebugTensors):
                self._run_in_background("debug", self._send_debug_tensors)

    def _post_copies(self) -> None:
        for copy in self.core.take_copies():
            self._post_copy(copy)

    def _publish_report(self, is_heartbeat: bool = False) -> None:
        """Publishes the core's report if it says anything new, or if it is a heartbeat."""
        if self._publish:
            report = self.core.take_report()
            if is_heartbeat or report.has_changed_since(self._published_stats):
                self._published_stats = report.stats
                self._publish(report)

    # These run in the background, because they can take long.

    def _send_debug_tensors(self) -> None:
        self.change(self.core.on_debug_tensors, self._debug_tensors())

    def _open_and_connect(self, command: OpenLink | JoinLink) -> LinkEndT:
        """Connects this worker's end of a link.

        The sender opens the link first, and publishes its addresses in a JoinLink, which the
        orchestrator relays to the receiver.
        """
        if isinstance(command, JoinLink):
            addresses = command.addresses
        else:
            addresses = self._open_link(command)
            join_link = JoinLink(command.link, self._kv_format, addresses)
            self.change(self.core.links.on_opened, join_link)
        return self._connect_link(command.link, command.peer_kv_format, addresses)

    # A subclass supplies the rest. To wait, it may block, or return and call `_step` again later.

    @abstractmethod
    def _wait_for_work(self) -> None:
        """Waits for `_wake_engine`, or for a heartbeat's time. The caller holds the lock."""

    @abstractmethod
    def _wake_engine(self) -> None:
        """Ends `_wait_for_work`, if the engine is waiting in it. The caller holds the lock."""

    @abstractmethod
    def _launch(self, plan: StepPlan) -> None:
        """Gives a step to the model runner."""

    @abstractmethod
    def _wait_for_step(self) -> None:
        """Waits for the oldest step in flight, and calls `_end_step` with its outcomes."""

    @abstractmethod
    def _post_copy(self, copy: BlockCopy) -> None:
        """Queues a copy to or from the host tier. `on_copied` must follow each, in order."""

    @abstractmethod
    def _run_in_background(self, name: str, action: Callable[[], None]) -> None:
        """Starts `action` outside the lock, as on a thread with this name."""

    @abstractmethod
    def _make_link(self, command: OpenLink | JoinLink) -> None:
        """Calls `_open_and_connect`, and has `on_link_made` or `on_link_broken` follow."""

    @abstractmethod
    def _open_link(self, command: OpenLink) -> list[bytes]:
        """Opens a link at its sender, and returns the addresses to connect to."""

    @abstractmethod
    def _connect_link(
        self, link: LinkName, peer_kv_format: KvFormat, addresses: list[bytes]
    ) -> LinkEndT:
        """Connects to a link's addresses, and returns this worker's end."""

    @property
    @abstractmethod
    def _kv_format(self) -> KvFormat:
        """The layout of this worker's KV cache."""
