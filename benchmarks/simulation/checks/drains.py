"""A worker that drains gives up its requests, gets no new prompt, ends up empty, and then stays empty."""

from collections import Counter

from baton.messages import Prefill, WorkerCommand, WorkerReport
from benchmarks.simulation.checks.tries import TryCheck
from benchmarks.simulation.checks.violation import require
from orchestrator.dispatch.routing.worker_record import WorkerState
from orchestrator.simulator.cluster import SimulatedCluster
from orchestrator.simulator.worker import SimulatedWorker


class DrainCheck:
    def __init__(self, cluster: SimulatedCluster, tries: TryCheck, seen: Counter[str]) -> None:
        self._clock = cluster.clock
        self._workers = cluster.dispatcher.workers
        self._tries = tries
        self._seen = seen
        self._processes = cluster.workers
        self._draining: set[str] = set()
        self._drained: set[str] = set()  # those of them that the orchestrator has called drained
        cluster.hooks.drained.add(self._on_drain)
        cluster.hooks.resumed.add(self._end_drain)
        cluster.hooks.lost.add(lambda name, cause: self._end_drain(name))
        cluster.hooks.commanded.add(self._on_commands)
        cluster.hooks.decided.add(self._on_decided)
        cluster.hooks.published.add(self._on_published)

    def require_finished(self) -> None:
        for name in sorted(self._draining):
            require(self._workers[name].is_drained, "{} never finished draining", name)
            self._seen["drains finished"] += 1

    def _on_drain(self, name: str | None) -> None:
        if name:
            self._draining.add(name)
            if any(
                each.role.runs_decode and each.state is WorkerState.READY
                for each in self._workers.values()
            ):
                self._clock.after(0, self._require_vacated, name)

    def _end_drain(self, name: str | None) -> None:
        ended = {name} if name else set(self._draining)
        self._draining -= ended
        self._drained -= ended

    def _require_vacated(self, name: str) -> None:
        require(
            not self._tries.running_on(name),
            "{} drains, but keeps {}",
            name,
            self._tries.running_on(name),
        )

    def _on_commands(self, name: str, commands: list[WorkerCommand]) -> None:
        if name in self._draining:
            require(
                not any(isinstance(each, Prefill) for each in commands),
                "{} drains, but got a prompt",
                name,
            )

    def _on_decided(self) -> None:
        for name in sorted(self._draining):
            if name in self._drained:
                require(
                    self._workers[name].is_drained, "{} had drained, but is draining again", name
                )
            elif self._workers[name].is_drained:
                self._drained.add(name)
                self._require_empty(self._processes[name])

    def _on_published(self, worker: SimulatedWorker, report: WorkerReport) -> None:
        if worker.name in self._drained and worker is self._processes[worker.name]:
            self._require_empty(worker)

    def _require_empty(self, worker: SimulatedWorker) -> None:
        """Asks the worker's scheduler, whatever the orchestrator has heard."""
        scheduler = worker.engine.scheduler
        in_use = scheduler.cache.counts().in_use
        require(not in_use, "{} had drained, but has {} blocks in use", worker.name, in_use)
        queued = scheduler.count_requests(num_not_added=0).queued
        require(not queued, "{} had drained, but has {} requests queued", worker.name, queued)
