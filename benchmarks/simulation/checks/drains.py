"""Checks drains: the worker gives up its requests, gets no prompt, empties and stays empty."""

from collections import Counter

from baton.messages import Prefill, WorkerCommand, WorkerReport
from benchmarks.simulation.checks.attempts import AttemptCheck
from benchmarks.simulation.checks.violation import require
from orchestrator.dispatch.routing.worker_record import WorkerState
from orchestrator.simulator.cluster import SimulatedCluster
from orchestrator.simulator.worker import SimulatedWorker


class DrainCheck:
    """The record of which workers are draining, and the checks on them."""

    def __init__(
        self, cluster: SimulatedCluster, attempts: AttemptCheck, seen: Counter[str]
    ) -> None:
        self._clock = cluster.clock
        self._workers = cluster.dispatcher.workers
        self._attempts = attempts
        self._seen = seen
        self._processes = cluster.workers
        self._draining: set[str] = set()
        self._drained: set[str] = set()  # the draining workers that the dispatcher calls drained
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
        """Has a worker's requests checked to move at once, if another worker can decode them."""
        if name:
            self._draining.add(name)
            if any(
                worker.role.runs_decode and worker.state is WorkerState.READY
                for worker in self._workers.values()
            ):
                self._clock.after(0, self._require_vacated, name)

    def _end_drain(self, name: str | None) -> None:
        ended = {name} if name else set(self._draining)
        self._draining -= ended
        self._drained -= ended

    def _require_vacated(self, name: str) -> None:
        global_ids = self._attempts.running_on(name)
        require(not global_ids, "{} drains, but keeps {}", name, global_ids)

    def _on_commands(self, name: str, commands: list[WorkerCommand]) -> None:
        if name in self._draining:
            has_prompt = any(isinstance(command, Prefill) for command in commands)
            require(not has_prompt, "{} drains, but got a prompt", name)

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
        """Requires the worker's own scheduler to be empty, whatever the orchestrator has heard."""
        scheduler = worker.engine.scheduler
        in_use = scheduler.cache.counts().in_use
        require(not in_use, "{} had drained, but has {} blocks in use", worker.name, in_use)
        queued = scheduler.count_requests(num_not_added=0).queued
        require(not queued, "{} had drained, but has {} requests queued", worker.name, queued)
