"""One worker process: the real WorkerCore, driven as worker_process.loop drives it."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from baton.config import ClusterConfig
from baton.messages import JoinLink, KvFormat, OpenLink, WorkerCommand, WorkerInfo, WorkerReport
from model_engine.kv_cache.copies import BlockCopy
from model_engine.step_plan import StepPlan
from orchestrator.ipc import codec
from orchestrator.simulator.clock import Timer
from orchestrator.simulator.connection import SimulatedConnection
from orchestrator.simulator.hardware import DeviceCrashError
from orchestrator.simulator.links import SimulatedLinkEnd, SimulatedNetwork
from orchestrator.simulator.process import SimulatedProcess
from worker_process.core import WorkerCore

HEARTBEAT_S = 0.5
_COMMAND_CODEC = codec.encode_commands, codec.decode_commands
_REPORT_CODEC = codec.encode_report, codec.decode_report


class SimulatedWorker:
    def __init__(
        self,
        name: str,
        config: ClusterConfig,
        network: SimulatedNetwork,
        on_report: Callable[[str, WorkerReport], None],
        encodes: bool,
    ) -> None:
        clock = network.clock
        hardware = network.hardware
        self.name = name
        self.hooks = network.hooks
        self.process = SimulatedProcess(clock)
        self.engine = engine = hardware.new_engine(name)
        timeouts = config.lease_seconds, config.transfer_timeout_seconds
        self.core = WorkerCore(name, engine.scheduler, clock, *timeouts, config.enable_metrics)
        self.checks_deadlines = True
        self.loses_kv_change = False  # the next one
        handle = partial(self.process.run, self.change, self._handle)
        self.commands = SimulatedConnection(
            clock, hardware.message_s, handle, _COMMAND_CODEC if encodes else None
        )
        self.reports = SimulatedConnection(
            clock, hardware.message_s, partial(on_report, name), _REPORT_CODEC if encodes else None
        )
        self.ends: list[SimulatedLinkEnd] = []
        self._clock = clock
        self._hardware = hardware
        self._network = network
        self._published = self.core.stats()
        self._steps: deque[tuple[StepPlan, float]] = deque()  # in flight, and when each one ends
        self._copies: deque[BlockCopy] = deque()  # the first is running
        self._is_idle = True
        self._heartbeat: Timer | None = None
        self.hooks.started.fire(self)

    def describe(self) -> WorkerInfo:
        cache = self.engine.scheduler.cache
        return WorkerInfo(
            max_seq_len=self.engine.max_seq_len,
            kv_format=self.engine.kv_format,
            stats=self._published,
            num_blocks=cache.num_blocks,
            reuses_blocks=cache.reuses_blocks,
            max_batch_size=self.engine.scheduler.limits.max_batch_size,
        )

    def exit(self) -> None:
        self.process.is_dead = True
        for end in self.ends:
            end.close()

    def change(self, change: Callable[..., None], *arguments: Any) -> None:
        change(*arguments)
        self._post_copies()
        self._publish_news()
        self._wake()

    def _handle(self, commands: list[WorkerCommand]) -> None:
        self.core.acknowledge(commands)
        self._publish_news()
        for command in commands:
            self.core.handle(command)
            if isinstance(command, OpenLink):
                self.process.after(self._hardware.thread_s(), self._open_link, command)
            elif isinstance(command, JoinLink):
                self.process.after(
                    self._hardware.thread_s(),
                    self._connect,
                    *command.addresses,
                    command.peer_kv_format,
                )

    def _open_link(self, command: OpenLink) -> None:
        channel = self._network.open(command.link)
        self._connect(channel.address, command.peer_kv_format)
        self.hooks.opened.fire(channel)
        self.change(
            self.core.links.on_opened,
            JoinLink(command.link, self.engine.kv_format, [channel.address]),
        )

    def _connect(self, address: bytes, peer: KvFormat) -> None:
        self.ends.append(end := SimulatedLinkEnd(self._network.channels[address], self, peer))
        end.connect()

    def _post_copies(self) -> None:
        for copy in self.core.take_copies():
            self._copies.append(copy)
            if len(self._copies) == 1:
                self.process.after(self._hardware.copy_s(copy), self._end_copy)

    def _end_copy(self) -> None:
        self.engine.device.copy(copy := self._copies.popleft())
        self.hooks.copied.fire(self, copy)
        if self._copies:
            self.process.after(self._hardware.copy_s(self._copies[0]), self._end_copy)
        self.change(self.core.on_copied)

    def _publish_news(self) -> None:
        report = self.core.take_report()
        if self.loses_kv_change and report.kv_changes and report.kv_changes[0].hashes:
            self.loses_kv_change = False
            report = report._replace(kv_changes=report.kv_changes[1:])
        if report.has_changed_since(self._published):
            self._published = report.stats
            self.hooks.published.fire(self, report)
            self.reports.send(report)

    def _wake(self) -> None:
        if self._is_idle:
            self._is_idle = False
            self._clock.cancel(self._heartbeat)
            self.process.after(self._hardware.thread_s(), self._step)

    def _step(self) -> None:
        if self.checks_deadlines:
            self.core.check_deadlines()
        plan = self.core.schedule()
        self._post_copies()
        if self.core.has_events or plan is None:
            self._publish_news()
        if plan:
            self.hooks.launched.fire(self, plan)
            self.engine.device.launch(plan)
            begins_at = max(self._clock.now, self._steps[-1][1]) if self._steps else self._clock.now
            self._steps.append((plan, begins_at + self._hardware.step_s(self.name, plan)))
        if not self._steps:
            self._is_idle = True
            # whatever can expire has blocks
            if self.checks_deadlines and self._published.kv_blocks.in_use:
                self._heartbeat = self._clock.poll_after(
                    HEARTBEAT_S, self.process.run, self._on_heartbeat
                )
        elif plan is None or len(self._steps) > self.engine.device.steps_ahead:
            self.process.after(self._steps[0][1] - self._clock.now, self._collect)
        else:
            self._step()

    def _on_heartbeat(self) -> None:
        if self._is_idle and self.checks_deadlines:
            self._is_idle = False
            self._step()

    def _collect(self) -> None:
        self.hooks.computing.fire(self, self._steps.popleft()[0])
        try:
            token_ids = self.engine.device.collect()
        except DeviceCrashError as error:
            self.exit()
            self.hooks.crashed.fire(self, error)
            return
        self.change(self.core.apply, token_ids)
        self.process.after(self._hardware.thread_s(), self._step)
