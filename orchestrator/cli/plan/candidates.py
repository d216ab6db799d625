"""Lists the layouts of the devices, ranks them by a rough estimate, and picks a few to simulate."""

from itertools import product
from typing import NamedTuple

from baton.config import MAX_INSTANCES, Role
from orchestrator.cli.bench.timing import LatencyLimits
from orchestrator.cli.plan.estimate import RateEstimate, RateEstimator
from orchestrator.cli.plan.layout import ClusterLayout, PoolLayout
from orchestrator.cli.plan.profile import Profile, WorkerCosts
from orchestrator.cli.plan.traffic import TrafficModel

# These are the values of `max_num_tokens` to try, the chunk size of chunked prefill: 8, 12, 16...
_CHUNK_SIZES = sorted(factor << power for factor in (2, 3) for power in range(2, 13))
_MAX_CHUNK_SIZE = {"cpu": 256, "cuda": 8192}  # a cluster's defaults
_FINALISTS_PER_KIND = 3
_SIMILAR_SHARE = 0.05  # of all devices: splits whose ratios are this close are similar


class CandidateLayout(NamedTuple):
    """A layout, with the estimated rates of all its workers together."""

    layout: ClusterLayout
    estimate: RateEstimate


class CandidateLayouts:
    """Every mixed and split layout of a number of devices. `ranked` has the best estimate first."""

    def __init__(
        self, profile: Profile, devices: int, traffic: TrafficModel, limits: LatencyLimits
    ) -> None:
        self._num_devices = devices
        self._limits = limits
        max_chunk_size = _MAX_CHUNK_SIZE[profile.device]
        self._chunk_sizes = [size for size in _CHUNK_SIZES if size <= max_chunk_size]
        # There is one estimator for each size of worker that fits.
        self._estimators = {
            costs: RateEstimator(costs, profile.request_s, traffic, limits)
            for costs in profile.workers
            if costs.devices <= devices
        }
        candidates = []
        for costs in self._estimators:
            candidates += self._list_mixed(costs)
        for context_costs, generation_costs in product(self._estimators, repeat=2):
            candidates += self._list_split(context_costs, generation_costs)
        self.ranked = sorted(candidates, key=lambda candidate: candidate.estimate, reverse=True)

    def pick_finalists(self) -> list[CandidateLayout]:
        """Returns the best few split layouts and the best few mixed ones.

        A split that is much like a better one is skipped, since it would show nothing new.
        """
        split: list[CandidateLayout] = []
        mixed: list[CandidateLayout] = []
        for candidate in self.ranked:
            if not candidate.estimate.goodput:
                break
            finalists = split if candidate.layout.is_split else mixed
            if len(finalists) == _FINALISTS_PER_KIND:
                continue
            if not any(self._are_similar(candidate.layout, better.layout) for better in split):
                finalists.append(candidate)
        return split + mixed

    def find_nearest_limits(self) -> LatencyLimits:
        """Returns the limits nearest to the given ones that some size of worker can meet."""
        wanted = self._limits

        def loosening(limits: LatencyLimits) -> float:
            return limits.ttft_ms / wanted.ttft_ms * limits.gap_ms / wanted.gap_ms

        chunk_size = self._chunk_sizes[-1]
        estimators = self._estimators.values()
        options = [estimator.find_nearest_limits(chunk_size) for estimator in estimators]
        return min(options, key=loosening)

    def _are_similar(self, one: ClusterLayout, other: ClusterLayout) -> bool:
        if [pool.costs for pool in one.pools] != [pool.costs for pool in other.pools]:
            return False
        difference = abs(one.pools[0].devices - other.pools[0].devices)
        return difference < _SIMILAR_SHARE * self._num_devices

    def _list_mixed(self, costs: WorkerCosts) -> list[CandidateLayout]:
        """Lists the mixed layouts of one size of worker: one for each chunk size."""
        estimator = self._estimators[costs]
        num_workers = min(self._num_devices // costs.devices, MAX_INSTANCES)
        pool = PoolLayout(Role.MIXED, num_workers, costs)
        max_batch_size = estimator.find_max_batch_size()
        candidates = []
        # The largest comes first, so that it wins a tie: it has more capacity to spare.
        for chunk_size in reversed(self._chunk_sizes):
            layout = ClusterLayout((pool,), chunk_size, min(max_batch_size, chunk_size))
            worker = estimator.estimate_mixed(chunk_size, layout.max_batch_size)
            estimate = RateEstimate(num_workers * worker.goodput, num_workers * worker.saturation)
            candidates.append(CandidateLayout(layout, estimate))
        return candidates

    def _list_split(
        self, context_costs: WorkerCosts, generation_costs: WorkerCosts
    ) -> list[CandidateLayout]:
        """Lists the split layouts of two sizes of worker: one for each ratio of the pools."""
        # A context worker has no decodes to hold up, so it gets the largest chunk size.
        chunk_size = self._chunk_sizes[-1]
        max_batch_size = min(self._estimators[generation_costs].find_max_batch_size(), chunk_size)
        prefill = self._estimators[context_costs].estimate_context(chunk_size)
        decode = self._estimators[generation_costs].estimate_generation(max_batch_size)
        max_generation = (self._num_devices - context_costs.devices) // generation_costs.devices
        candidates = []
        for num_generation in range(1, min(max_generation, MAX_INSTANCES) + 1):
            devices_left = self._num_devices - num_generation * generation_costs.devices
            num_context = min(devices_left // context_costs.devices, MAX_INSTANCES)
            pools = (
                PoolLayout(Role.CONTEXT, num_context, context_costs),
                PoolLayout(Role.GENERATION, num_generation, generation_costs),
            )
            # The slower pool sets each rate.
            goodput = min(num_context * prefill.goodput, num_generation * decode.goodput)
            saturation = min(num_context * prefill.saturation, num_generation * decode.saturation)
            layout = ClusterLayout(pools, chunk_size, max_batch_size)
            candidates.append(CandidateLayout(layout, RateEstimate(goodput, saturation)))
        return candidates
