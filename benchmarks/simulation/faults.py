"""Random faults. Most follow a message closely, so that they hit the short stages too."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from random import Random

from baton.config import Role
from baton.errors import InvalidRequestError
from baton.messages import RequestCommand, WorkerCommand
from benchmarks.simulation.stages import Stage, Stages
from benchmarks.simulation.toy_model import NOT_FINITE, ToyDevice
from orchestrator.simulator.cluster import SimulatedCluster
from orchestrator.simulator.links import SimulatedChannel
from orchestrator.simulator.worker import SimulatedWorker


class Faults:
    """A run has only some kinds of fault, so that the drastic ones do not always hide the others."""

    def __init__(
        self,
        rng: Random,
        cluster: SimulatedCluster,
        stages: Stages,
        seen: Counter[str],
        log: Callable[[str], None],
    ) -> None:
        # the end of the last freeze or delay, which can make a healthy link time out
        self.slow_until = -1.0
        self._log = log
        self._rng = rng
        self._cluster = cluster
        self._clock = cluster.clock
        self._stages = stages
        self._seen = seen
        self._num_left = 0
        self._chance = rng.choice([0.02, 0.05, 0.15])
        self._spoils_making = rng.choice([0, 0.3, 0.6])
        self._ends_at = 0.0
        kinds = [self._cancel] * 3 + [self._kill, self._freeze, self._break_link] * 2
        kinds += [
            self._disconnect,
            self._hang_link,
            self._delay_callbacks,
            self._stall_wire,
            self._poison,
        ]
        kinds += [self._drain, self._drain_all, self._lose_kv_event, self._change_role]
        self._kinds = rng.sample(kinds, rng.randint(1, 6))

    def inject(self, num_faults: int, within_s: float) -> None:
        self._num_left, self._ends_at = num_faults, self._clock.now + within_s
        self._cluster.hooks.commanded.add(self._on_message)
        self._cluster.hooks.reported.add(self._on_message)
        self._cluster.hooks.opened.add(self._on_opened)
        if self._drain in self._kinds:
            self._cluster.hooks.commanded.add(self._drain_behind_a_task)
        for _ in range(self._rng.randint(0, 2)):
            name = self._rng.choice(list(self._cluster.workers))
            self._clock.after(self._rng.uniform(0, within_s), self._strike, name)

    def _on_message(self, name: str, message: object) -> None:
        if self._num_left and self._rng.random() < self._chance:
            self._num_left -= 1
            target = (
                name if self._rng.random() < 0.7 else self._rng.choice(list(self._cluster.workers))
            )
            self._clock.after(0.1 * self._rng.random() ** 3, self._strike, target)

    def _drain_behind_a_task(self, name: str, commands: list[WorkerCommand]) -> None:
        """Drains a worker while a task is on its way there, so that its last report knows nothing of that task."""
        has_task = any(isinstance(each, RequestCommand) for each in commands)
        if has_task and self._num_left and self._rng.random() < 0.2:
            self._num_left -= 1
            self._clock.after(0, self._strike, name, self._drain)

    def _strike(self, name: str, fault: Callable[[SimulatedWorker], None] | None = None) -> None:
        worker = self._cluster.workers[name]
        if self._clock.now < self._ends_at and not (
            worker.process.is_dead or worker.reports.is_closed
        ):
            fault = fault or self._rng.choice(self._kinds)
            fault(worker)

    def _count(self, fault: str, target: object, stages: list[Stage]) -> None:
        self._log(f"FAULT {fault}: {target}")
        self._seen.update([fault, *(f"{fault}: {stage}" for stage in Stage if stage in stages)])

    def _slow_for(self, duration_s: float) -> float:
        self.slow_until = max(self.slow_until, self._clock.now + duration_s)
        return duration_s

    def _cancel(self, worker: SimulatedWorker) -> None:
        if places := [each for each in self._stages.places.values() if worker.name in each.workers]:
            place = self._rng.choice(places)
            self._count("cancel", place.key.global_id, [place.stage])
            self._cluster.cancel(place.key.global_id)

    def _kill(self, worker: SimulatedWorker) -> None:
        self._count("kill", worker.name, self._stages.on(worker.name))
        self._cluster.failing_starts[worker.name] = self._rng.choice([0, 0, 0, 1, 2])
        self._cluster.kill(worker)

    def _disconnect(self, worker: SimulatedWorker) -> None:
        self._count("connection lost", worker.name, self._stages.on(worker.name))
        self._cluster.disconnect(worker, "disconnected")

    def _freeze(self, worker: SimulatedWorker) -> None:
        if not worker.process.is_frozen:
            limit_s = self._cluster.config.worker_timeout_seconds
            duration_s = self._slow_for(limit_s * self._rng.choice([self._rng.random(), 1.02, 2]))
            fault = "freeze and thaw" if duration_s < limit_s else "freeze to death"
            self._count(fault, worker.name, self._stages.on(worker.name))
            self._cluster.freeze(worker)
            self._clock.after(duration_s, self._cluster.thaw, worker)

    def _stall_wire(self, worker: SimulatedWorker) -> None:
        self._count("slow connection", worker.name, self._stages.on(worker.name))
        self._rng.choice([worker.commands.stall, worker.reports.stall])(
            self._slow_for(1.5 * self._rng.random())
        )

    def _a_link_of(self, worker: SimulatedWorker, fault: str) -> SimulatedChannel | None:
        if not (channels := [end.channel for end in worker.ends if not end.channel.is_severed]):
            return None
        channel = self._rng.choice(channels)
        self._count(
            fault, channel.name, self._stages.on(channel.name.sender, channel.name.receiver)
        )
        return channel

    def _break_link(self, worker: SimulatedWorker) -> None:
        if channel := self._a_link_of(worker, "link breaks"):
            channel.sever()
            for end in self._rng.sample(channel.ends, self._rng.randint(1, len(channel.ends))):
                end.worker.process.run(end.fail)

    def _hang_link(self, worker: SimulatedWorker) -> None:
        if channel := self._a_link_of(worker, "link hangs"):
            channel.is_hung = True

    def _delay_callbacks(self, worker: SimulatedWorker) -> None:
        """One end's news comes only after the other has broken the link, and perhaps after the next is made."""
        if channel := self._a_link_of(worker, "late link callback"):
            late, *others = self._rng.sample(channel.ends, len(channel.ends))
            late.callback_lag_s = self._rng.random()
            for end in others or [late]:
                end.worker.process.after(0.2 * self._rng.random(), end.fail)

    def _on_opened(self, channel: SimulatedChannel) -> None:
        if self._clock.now >= self._ends_at or self._rng.random() >= self._spoils_making:
            return
        fault = self._rng.choice(
            ["making a link fails", "making a link hangs", "making a link lags"]
        )
        self._count(fault, channel.name, [])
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

    def _poison(self, worker: SimulatedWorker) -> None:
        device = worker.engine.device
        assert isinstance(device, ToyDevice)
        self._count("poisoned block", worker.name, self._stages.on(worker.name))
        blocks = self._rng.choice(device.blocks)
        for slots in self._rng.sample(blocks, 1 + len(blocks) // 4):
            slots[0] = NOT_FINITE

    def _lose_kv_event(self, worker: SimulatedWorker) -> None:
        self._count("KV event lost", worker.name, [])
        worker.loses_kv_change = True

    def _drain(self, worker: SimulatedWorker) -> None:
        stages = self._stages.on(worker.name)
        with suppress(InvalidRequestError):  # it is the only one that is ready
            self._cluster.drain(worker.name)
            self._count("drain", worker.name, stages)
            if self._rng.random() < 0.6:
                self._clock.after(self._rng.random() ** 2, self._cluster.resume, worker.name)

    def _change_role(self, worker: SimulatedWorker) -> None:
        """As the scaler would: one at a time, with both phases covered, and only if it can hold any answer."""
        records = self._cluster.dispatcher.workers.values()
        role = self._rng.choice(list(Role))
        roles = [role if each.name == worker.name else each.role for each in records]
        shortest = min(each.process.max_seq_len for each in records if each.role.runs_decode)
        is_covered = any(each.runs_prefill for each in roles) and any(
            each.runs_decode for each in roles
        )
        if is_covered and worker.engine.max_seq_len >= shortest and not self._cluster.coming_roles:
            stages = self._stages.on(worker.name)
            with suppress(InvalidRequestError):
                self._cluster.change_role(worker.name, role)
                self._count("role change", worker.name, stages)

    def _drain_all(self, worker: SimulatedWorker) -> None:
        self._count("drain of all", "", self._stages.on())
        self._cluster.drain(None)
        self._clock.after(3 * self._rng.random(), self._cluster.resume, None)
