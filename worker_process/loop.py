"""The threads around a WorkerCore."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from baton.errors import BatonError
from baton.messages import (
    JoinLink,
    MemoryUsage,
    OpenLink,
    SendDebugTensors,
    WorkerCommand,
    WorkerReport,
    WorkerStats,
)
from kv_transfer.transport import TransportError
from model_engine.step_plan import StepRunner
from worker_process.core import WorkerCore
from worker_process.host_copier import HostCopier
from worker_process.link_maker import LinkMaker
from worker_process.settings import HEARTBEAT_S

log = logging.getLogger("baton")

Publish = Callable[[WorkerReport], None]  # called under the worker's lock, so it must not wait


class WorkerLoop:
    """One lock guards the core. A step computes outside it, so commands and transfers never wait for a step.

    The thread that makes news also publishes it. Waking another would cost the engine's thread the GIL in every step.
    """

    def __init__(
        self,
        core: WorkerCore,
        runner: StepRunner,
        link_maker: LinkMaker,
        step_timeout_s: float,
        copier: HostCopier | None = None,
        measure_memory: Callable[[], MemoryUsage] = MemoryUsage,
        debug_tensors: Callable[[], bytes] = bytes,
    ) -> None:
        self._copier = copier
        self._measure_memory = measure_memory
        self._debug_tensors = debug_tensors
        self._core = core
        self._runner = runner
        self._link_maker = link_maker
        self._step_timeout_s = step_timeout_s
        self._lock = threading.Lock()
        self._may_have_work = threading.Condition(self._lock)
        self._has_ended = threading.Condition(self._lock)
        self._publish: Publish | None = None
        self._published: WorkerStats | None = None
        # not a clock, which would also count time that the process spent suspended
        self._heartbeats_in_step = 0
        self._steps_in_flight = 0
        self._end: Exception | None = None
        if copier:
            copier.start(partial(self._change, core.on_copied), self.fail)
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, commands: list[WorkerCommand]) -> None:
        self._change(self._handle, commands)

    def report_to(self, publish: Publish) -> None:
        """Has news published as it happens, and adds heartbeats on the calling thread. Raises once the engine stops."""
        with self._lock:
            self._publish = publish
            while not self._end:
                if self._heartbeats_in_step * HEARTBEAT_S > self._step_timeout_s:
                    raise TimeoutError(
                        f"a step took over {self._step_timeout_s:g} s (step_timeout_seconds)"
                    )
                self._core.memory = self._measure_memory()
                self._publish_news(is_heartbeat=True)
                self._has_ended.wait(HEARTBEAT_S)
                self._heartbeats_in_step += 1
            raise self._end

    def renew_step(self) -> None:
        with self._lock:
            self._heartbeats_in_step = 0

    def wake(self) -> None:
        with self._lock:
            self._may_have_work.notify()

    def fail(self, error: Exception) -> None:
        with self._lock:
            self._end = self._end or error
            self._may_have_work.notify()
            self._has_ended.notify()

    def stop(self) -> None:
        self.fail(RuntimeError("the worker was stopped"))
        self._thread.join()
        if self._copier:
            self._copier.stop()
        self._change(self._core.links.close_all)

    def _handle(self, commands: list[WorkerCommand]) -> None:
        self._core.acknowledge(commands)
        self._publish_news()
        for command in commands:
            self._core.handle(command)
            if isinstance(command, OpenLink | JoinLink):
                threading.Thread(
                    target=self._make_link, args=(command,), name="link-maker", daemon=True
                ).start()
            elif isinstance(command, SendDebugTensors):
                threading.Thread(target=self._send_tensors, name="debug", daemon=True).start()

    def _send_tensors(self) -> None:
        self._change(self._core.on_tensors, self._debug_tensors())

    def _make_link(self, command: OpenLink | JoinLink) -> None:
        name = command.link
        links = self._core.links
        try:
            if isinstance(command, JoinLink):
                addresses = command.addresses
            else:
                addresses = self._link_maker.open(command.peer_kv_format)
                self._change(links.on_opened, JoinLink(name, self._link_maker.kv_format, addresses))
            link = self._link_maker.connect(name, command.peer_kv_format, addresses)
        except Exception as error:
            is_expected = isinstance(error, TransportError | BatonError)
            log.warning(
                "No link from %s to %s: %s",
                name.sender,
                name.receiver,
                error,
                exc_info=not is_expected,
            )
            self._change(links.on_broken, name)
        else:
            link.start(
                partial(self._change, links.on_transferred, name),
                partial(self._change, links.on_broken, name),
            )
            self._change(links.on_made, name, link)

    def _change(self, change: Callable[..., None], *arguments: Any) -> None:
        with self._lock:
            change(*arguments)
            self._post_copies()
            self._publish_news()
            self._may_have_work.notify()

    def _post_copies(self) -> None:
        if self._copier:
            for copy in self._core.take_copies():
                self._copier.post(copy)

    def _publish_news(self, is_heartbeat: bool = False) -> None:
        if self._publish:
            report = self._core.take_report()
            if is_heartbeat or report.has_changed_since(self._published):
                self._published = report.stats
                self._publish(report)

    def _run(self) -> None:
        try:
            while not self._end:
                self._step()
        except Exception as error:
            log.exception("The engine failed")
            self.fail(error)

    def _step(self) -> None:
        with self._lock:
            self._heartbeats_in_step = 0
            self._core.check_deadlines()
            plan = self._core.schedule()
            self._post_copies()
            if self._core.has_events or plan is None:
                self._publish_news()
            if plan is None and not self._steps_in_flight:
                self._may_have_work.wait(HEARTBEAT_S)
                return
        if plan:
            self._runner.launch(plan)
            self._steps_in_flight += 1
        if plan is None or self._steps_in_flight > self._runner.steps_ahead:
            self._change(self._core.apply, self._runner.collect())
            self._steps_in_flight -= 1
