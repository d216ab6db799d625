"""A worker that drains gives up its requests, gets no new prompt, and ends up empty."""

from collections import Counter

from baton.messages import Command, Prefill
from benchmarks.simulation.checks.tries import TryCheck
from benchmarks.simulation.checks.violation import require
from orchestrator.requests.workers import State
from orchestrator.simulator.cluster import Cluster


class DrainCheck:
    def __init__(self, cluster: Cluster, tries: TryCheck, seen: Counter[str]) -> None:
        self._clock, self._workers, self._tries, self._seen = cluster.clock, cluster.dispatcher.workers, tries, seen
        self._draining: set[str] = set()
        cluster.hooks.drained.add(self._on_drain)
        cluster.hooks.resumed.add(lambda name: self._draining.discard(name) if name else self._draining.clear())
        cluster.hooks.lost.add(lambda name, cause: self._draining.discard(name))
        cluster.hooks.commanded.add(self._on_commands)

    def require_finished(self) -> None:
        for name in sorted(self._draining):
            require(self._workers[name].is_drained, "{} never finished draining", name)
            self._seen["drains finished"] += 1

    def _on_drain(self, name: str | None) -> None:
        if name:
            self._draining.add(name)
            if any(each.role.generates and each.state is State.READY for each in self._workers.values()):
                self._clock.after(0, self._require_vacated, name)

    def _require_vacated(self, name: str) -> None:
        require(not self._tries.running_on(name), "{} drains, but keeps {}", name, self._tries.running_on(name))

    def _on_commands(self, name: str, commands: list[Command]) -> None:
        if name in self._draining:
            require(not any(isinstance(each, Prefill) for each in commands), "{} drains, but got a prompt", name)
