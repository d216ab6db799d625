"""Injects random faults. Most follow a message closely, so that they hit the short stages too."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from random import Random

from baton.config import Role
from baton.errors import InvalidRequestError
from baton.messages import RequestCommand, WorkerCommand
from benchmarks.simulation.stages import Stage, StageTracker
from benchmarks.simulation.toy_model import NOT_FINITE, ToyDevice
from orchestrator.simulator.cluster import SimulatedCluster
from orchestrator.simulator.links import SimulatedChannel
from orchestrator.simulator.worker import SimulatedWorker


class Faults:
    """The fault injector of one run.

    A run has only some kinds of fault, so that the drastic ones do not always hide the others.
    """

    def __init__(
        self,
        rng: Random,
        cluster: SimulatedCluster,
        stages: StageTracker,
        seen: Counter[str],
        log: Callable[[str], None],
    ) -> None:
        # Until this time, a freeze or a delay can make a healthy link time out.
        self.slow_until = -1.0
        self._log = log
        self._rng = rng
        self._cluster = cluster
        self._clock = cluster.clock
        self._stages = stages
        self._seen = seen
        self._num_left = 0
        self._chance_per_message = rng.choice([0.02, 0.05, 0.15])
        self._link_making_fault_chance = rng.choice([0, 0.3, 0.6])
        self._ends_at = 0.0
        # A kind that is listed more than once is more likely.
        kinds = [self._cancel] * 3 + [self._kill, self._freeze, self._break_link] * 2
        kinds += [
            self._disconnect,
            self._hang_link,
            self._delay_callbacks,
            self._stall_connection,
            self._poison_blocks,
        ]
        kinds += [self._drain, self._drain_all, self._lose_kv_event, self._change_role]
        self._kinds = rng.sample(kinds, rng.randint(1, 6))

    def inject(self, num_faults: int, within_s: float) -> None:
        """Arms up to `num_faults` faults that follow messages, within the next `within_s`.

        Up to two more come at random times, and the making of any link may go wrong too.
        """
        self._num_left = num_faults
        self._ends_at = self._clock.now + within_s
        self._cluster.hooks.commanded.add(self._on_message)
        self._cluster.hooks.reported.add(self._on_message)
        self._cluster.hooks.opened.add(self._on_opened)
        if self._drain in self._kinds:
            self._cluster.hooks.commanded.add(self._drain_behind_request)
        for _ in range(self._rng.randint(0, 2)):
            name = self._rng.choice(list(self._cluster.workers))
            self._clock.after(self._rng.uniform(0, within_s), self._inject_one, name)

    def _on_message(self, name: str, message: object) -> None:
        if self._num_left and self._rng.random() < self._chance_per_message:
            self._num_left -= 1
            target = name
            if self._rng.random() >= 0.7:
                target = self._rng.choice(list(self._cluster.workers))
            self._clock.after(0.1 * self._rng.random() ** 3, self._inject_one, target)

    def _drain_behind_request(self, name: str, commands: list[WorkerCommand]) -> None:
        """May drain a worker while a request is on its way there.

        The worker's last report then knows nothing of that request.
        """
        has_request = any(isinstance(command, RequestCommand) for command in commands)
        if has_request and self._num_left and self._rng.random() < 0.2:
            self._num_left -= 1
            self._clock.after(0, self._inject_one, name, self._drain)

    def _inject_one(
        self, name: str, fault: Callable[[SimulatedWorker], None] | None = None
    ) -> None:
        """Injects this fault, or a random one, unless the time is up or the worker is gone."""
        worker = self._cluster.workers[name]
        is_gone = worker.process.is_dead or worker.reports.is_closed
        if self._clock.now < self._ends_at and not is_gone:
            fault = fault or self._rng.choice(self._kinds)
            fault(worker)

    def _record(self, fault: str, target: object, stages: list[Stage]) -> None:
        """Logs a fault, and counts it once, and once more for each stage that it hit."""
        self._log(f"FAULT {fault}: {target}")
        self._seen.update([fault, *(f"{fault}: {stage}" for stage in Stage if stage in stages)])

    def _mark_slow_for(self, duration_s: float) -> None:
        self.slow_until = max(self.slow_until, self._clock.now + duration_s)

    def _cancel(self, worker: SimulatedWorker) -> None:
        locations = self._stages.locations.values()
        on_worker = [location for location in locations if worker.name in location.workers]
        if on_worker:
            location = self._rng.choice(on_worker)
            self._record("cancel", location.key.global_id, [location.stage])
            self._cluster.cancel(location.key.global_id)

    def _kill(self, worker: SimulatedWorker) -> None:
        self._record("kill", worker.name, self._stages.on(worker.name))
        self._cluster.num_failing_starts[worker.name] = self._rng.choice([0, 0, 0, 1, 2])
        self._cluster.kill(worker)

    def _disconnect(self, worker: SimulatedWorker) -> None:
        self._record("connection lost", worker.name, self._stages.on(worker.name))
        self._cluster.disconnect(worker, "disconnected")

    def _freeze(self, worker: SimulatedWorker) -> None:
        if not worker.process.is_frozen:
            limit_s = self._cluster.config.worker_timeout_seconds
            duration_s = limit_s * self._rng.choice([self._rng.random(), 1.02, 2])
            self._mark_slow_for(duration_s)
            fault = "freeze and thaw" if duration_s < limit_s else "freeze to death"
            self._record(fault, worker.name, self._stages.on(worker.name))
            self._cluster.freeze(worker)
            self._clock.after(duration_s, self._cluster.thaw, worker)

    def _stall_connection(self, worker: SimulatedWorker) -> None:
        self._record("slow connection", worker.name, self._stages.on(worker.name))
        stall = self._rng.choice([worker.commands.stall, worker.reports.stall])
        duration_s = 1.5 * self._rng.random()
        self._mark_slow_for(duration_s)
        stall(duration_s)

    def _pick_link(self, worker: SimulatedWorker, fault: str) -> SimulatedChannel | None:
        """Returns one of a worker's unsevered links, if it has any, and records a fault on it."""
        channels = [end.channel for end in worker.ends if not end.channel.is_severed]
        if not channels:
            return None
        channel = self._rng.choice(channels)
        link = channel.name
        self._record(fault, link, self._stages.on(link.sender, link.receiver))
        return channel

    def _break_link(self, worker: SimulatedWorker) -> None:
        if channel := self._pick_link(worker, "link breaks"):
            channel.sever()
            for end in self._rng.sample(channel.ends, self._rng.randint(1, len(channel.ends))):
                end.worker.process.run(end.fail)

    def _hang_link(self, worker: SimulatedWorker) -> None:
        if channel := self._pick_link(worker, "link hangs"):
            channel.is_hung = True

    def _delay_callbacks(self, worker: SimulatedWorker) -> None:
        """Delays one end's callbacks, and breaks the link from the other end.

        The callbacks may then come after the break, or even after the next link is made.
        """
        if channel := self._pick_link(worker, "late link callback"):
            late, *others = self._rng.sample(channel.ends, len(channel.ends))
            late.callback_lag_s = self._rng.random()
            for end in others or [late]:
                end.worker.process.after(0.2 * self._rng.random(), end.fail)

    def _on_opened(self, channel: SimulatedChannel) -> None:
        """May have the making of a link fail, hang or lag."""
        if self._clock.now >= self._ends_at or self._rng.random() >= self._link_making_fault_chance:
            return
        fault = self._rng.choice(
            ["making a link fails", "making a link hangs", "making a link lags"]
        )
        self._record(fault, channel.name, [])
        if fault.endswith("hangs"):
            channel.is_hung = True
        else:
            spoil = self._fail_one_end if fault.endswith("fails") else self._lag_one_end
            self._clock.after(0.1 * self._rng.random() ** 2, spoil, channel)

    def _fail_one_end(self, channel: SimulatedChannel) -> None:
        end = self._rng.choice(channel.ends)
        end.worker.process.run(end.fail)

    def _lag_one_end(self, channel: SimulatedChannel) -> None:
        end = self._rng.choice(channel.ends)
        if not end.is_made:
            end.connect_lag_s = 2.5 * self._rng.random()

    def _poison_blocks(self, worker: SimulatedWorker) -> None:
        """Writes non-finite KV into a quarter of the blocks of one cache group."""
        device = worker.engine.device
        assert isinstance(device, ToyDevice)
        self._record("poisoned block", worker.name, self._stages.on(worker.name))
        blocks = self._rng.choice(device.blocks)
        for slots in self._rng.sample(blocks, 1 + len(blocks) // 4):
            slots[0] = NOT_FINITE

    def _lose_kv_event(self, worker: SimulatedWorker) -> None:
        self._record("KV event lost", worker.name, [])
        worker.loses_kv_change = True

    def _drain(self, worker: SimulatedWorker) -> None:
        stages = self._stages.on(worker.name)
        with suppress(InvalidRequestError):  # raised for the only worker that is ready
            self._cluster.drain(worker.name)
            self._record("drain", worker.name, stages)
            if self._rng.random() < 0.6:
                self._clock.after(self._rng.random() ** 2, self._cluster.resume, worker.name)

    def _change_role(self, worker: SimulatedWorker) -> None:
        """Gives a worker a random role, if the scaler could have done so.

        That is one change at a time, with both phases still covered, and only for a worker that can
        hold any output.
        """
        records = self._cluster.dispatcher.workers.values()
        new_role = self._rng.choice(list(Role))
        roles = [new_role if record.name == worker.name else record.role for record in records]
        shortest = min(record.info.max_seq_len for record in records if record.role.runs_decode)
        has_prefill = any(role.runs_prefill for role in roles)
        has_decode = any(role.runs_decode for role in roles)
        is_covered = has_prefill and has_decode
        if is_covered and worker.engine.max_seq_len >= shortest and not self._cluster.pending_roles:
            stages = self._stages.on(worker.name)
            with suppress(InvalidRequestError):
                self._cluster.change_role(worker.name, new_role)
                self._record("role change", worker.name, stages)

    def _drain_all(self, worker: SimulatedWorker) -> None:
        self._record("drain of all", "", self._stages.on())
        self._cluster.drain(None)
        self._clock.after(3 * self._rng.random(), self._cluster.resume, None)
