"""Every layout of the devices, and the few that are worth simulating."""

from itertools import product, takewhile
from typing import NamedTuple

from baton.config import MAX_INSTANCES, Role
from orchestrator.cli.bench.timeline import LatencyLimits
from orchestrator.cli.plan.estimate import Estimate, Estimator
from orchestrator.cli.plan.layout import Layout, PoolLayout
from orchestrator.cli.plan.profile import Profile, WorkerCosts
from orchestrator.cli.plan.traffic import Traffic

_CHUNKS = sorted(factor << power for factor in (2, 3) for power in range(2, 13))
_LARGEST_CHUNK = {"cpu": 256, "cuda": 8192}  # the defaults
_FINALISTS = 3  # of each kind
_ALIKE_SHARE = 0.05


class CandidateLayout(NamedTuple):
    layout: Layout
    estimate: Estimate  # for all of it


class CandidateLayouts:
    def __init__(
        self, profile: Profile, devices: int, traffic: Traffic, limits: LatencyLimits
    ) -> None:
        self._devices = devices
        self._limits = limits
        self._chunks = [each for each in _CHUNKS if each <= _LARGEST_CHUNK[profile.device]]
        self._estimators = {
            costs: Estimator(costs, profile.request_s, traffic, limits)
            for costs in profile.workers
            if costs.devices <= devices
        }
        mixed = [each for costs in self._estimators for each in self._mixed(costs)]
        split = [
            each for sizes in product(self._estimators, repeat=2) for each in self._split(*sizes)
        ]
        self.ranked = sorted(mixed + split, key=lambda each: each.estimate, reverse=True)

    def finalists(self) -> list[CandidateLayout]:
        """The best few of each kind. A split that is much like a better one would say nothing new."""
        split: list[CandidateLayout] = []
        mixed: list[CandidateLayout] = []
        for candidate in takewhile(lambda each: each.estimate.goodput, self.ranked):
            kind = split if candidate.layout.is_split else mixed
            if len(kind) < _FINALISTS and not any(
                self._are_alike(candidate.layout, each.layout) for each in split
            ):
                kind.append(candidate)
        return split + mixed

    def nearest_limits(self) -> LatencyLimits:
        limits = self._limits
        options = [each.nearest_limits(self._chunks[-1]) for each in self._estimators.values()]
        return min(
            options, key=lambda each: each.ttft_ms / limits.ttft_ms * each.gap_ms / limits.gap_ms
        )

    def _are_alike(self, one: Layout, other: Layout) -> bool:
        if [side.costs for side in one.sides] != [side.costs for side in other.sides]:
            return False
        return abs(one.sides[0].devices - other.sides[0].devices) < _ALIKE_SHARE * self._devices

    def _mixed(self, costs: WorkerCosts) -> list[CandidateLayout]:
        estimator = self._estimators[costs]
        count = min(self._devices // costs.devices, MAX_INSTANCES)
        max_batch = estimator.max_batch_size()
        candidates = []
        for chunk in reversed(self._chunks):  # in a tie, the larger has more to spare
            layout = Layout((PoolLayout(Role.MIXED, count, costs),), chunk, min(max_batch, chunk))
            goodput, saturation = estimator.of_mixed(chunk, layout.max_batch_size)
            candidates.append(
                CandidateLayout(layout, Estimate(count * goodput, count * saturation))
            )
        return candidates

    def _split(self, context: WorkerCosts, generation: WorkerCosts) -> list[CandidateLayout]:
        """A context worker has no streams to hold up, so it gets the largest chunk."""
        chunk = self._chunks[-1]
        batch = min(self._estimators[generation].max_batch_size(), chunk)
        reading = self._estimators[context].of_context(chunk)
        writing = self._estimators[generation].of_generation(batch)
        candidates = []
        for writers in range(
            1, min((self._devices - context.devices) // generation.devices, MAX_INSTANCES) + 1
        ):
            readers = min(
                (self._devices - writers * generation.devices) // context.devices, MAX_INSTANCES
            )
            sides = (
                PoolLayout(Role.CONTEXT, readers, context),
                PoolLayout(Role.GENERATION, writers, generation),
            )
            rates = (
                min(readers * one, writers * other)
                for one, other in zip(reading, writing, strict=True)
            )
            candidates.append(CandidateLayout(Layout(sides, chunk, batch), Estimate(*rates)))
        return candidates
