"""A closed-form model of one worker's steady state, from step costs and queueing theory.

It is rough, and only says which layouts are worth simulating. Its arrays have one entry for each of
a sample of typical requests.
"""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from model_engine.kv_cache.state_policy import TOKENS_PER_CACHED_STATE
from orchestrator.cli.bench.timing import GAP_PERCENTILE, LatencyLimits
from orchestrator.cli.plan.layout import MAX_BATCH_SIZE
from orchestrator.cli.plan.profile import WorkerCosts
from orchestrator.cli.plan.traffic import TrafficModel

# Goodput is the highest rate at which this share of the requests is within both limits.
TARGET_SHARE = 0.9
# Goodput is at most this share of the rate at saturation. Nearer to saturation, a queue takes
# longer to build than a simulation lasts.
MAX_LOAD = 0.9
_MIN_LOAD = 0.002  # the lowest that is tried
# A batch may use this share of what the gap limit leaves over a lone decode. The rest is for
# contexts that are longer than their mean.
_GAP_MARGIN = 0.8
_QUEUE_SERVERS = 2  # the k of M/G/k: the workers that a prompt can choose from
# The nearest limits are those that this share of the requests meets on an idle worker, times the
# margin. Both allow for some queueing.
_NEAREST_SHARE = 0.95
_NEAREST_MARGIN = 1.1


class RateEstimate(NamedTuple):
    """Two estimated rates, in requests a second. Estimates compare by goodput first."""

    goodput: float
    saturation: float  # the most that can be served, whatever the latency


class RateEstimator:
    """The model for one size of worker, which gives that worker's rates in each of the roles."""

    def __init__(
        self, costs: WorkerCosts, request_s: float, traffic: TrafficModel, limits: LatencyLimits
    ) -> None:
        self._costs = costs
        self._request_s = request_s
        self._traffic = traffic
        self._limits = limits
        # A p95 step on a crowded machine takes this many times as long as `costs.step_s` says.
        tail_deviations = NormalDist().inv_cdf(GAP_PERCENTILE / 100)
        self._tail_slowdown = costs.crowding * math.exp(tail_deviations * costs.jitter)
        self._max_ttft_s = limits.ttft_ms / 1000
        self._max_step_s = limits.gap_ms / 1000 / self._tail_slowdown

        typical = traffic.pick_typical()
        inputs = np.array([shape.input_tokens for shape in typical], float)
        outputs = np.array([shape.output_tokens for shape in typical], float)
        self._prefill_tokens = np.maximum(inputs * (1 - traffic.reusable_share), 1)  # not cached
        self._attention_pairs = self._prefill_tokens * (inputs - self._prefill_tokens / 2)
        # This is a request's last gap if it decodes alone. One with a single token has no gap.
        lone_step_s = costs.step_s(1, 1) + (inputs + outputs) * costs.read_s
        self._lone_gaps_s = lone_step_s * (outputs > 1)
        self._is_too_slow_alone = self._lone_gaps_s > self._max_step_s
        self._is_too_long = inputs + outputs > costs.pool_tokens
        # A sequence's states, with its share of the cached ones, can have half of the pool at most.
        state_tokens = costs.state_tokens * (1 + traffic.mean_context / TOKENS_PER_CACHED_STATE)
        sequence_tokens = traffic.mean_context + min(state_tokens, traffic.mean_context)
        num_fitting = int(costs.pool_tokens / max(sequence_tokens, 2 * costs.state_tokens))
        self._max_fitting_batch = min(MAX_BATCH_SIZE, max(1, num_fitting))

    def find_max_batch_size(self) -> int:
        """Returns the largest batch that fits the KV pool and decodes within the limit on gaps."""
        sizes = range(1, self._max_fitting_batch + 1)
        lone_s = self._step_s(1)
        allowed_s = lone_s + _GAP_MARGIN * (self._max_step_s - lone_s)
        return max((size for size in sizes if self._step_s(size) <= allowed_s), default=1)

    def estimate_context(self, chunk_size: int) -> RateEstimate:
        """Estimates a context worker's rates. Queueing before the first token limits goodput."""
        costs = self._costs
        matmul_s = self._prefill_tokens.mean() * costs.matmul_s(chunk_size) / chunk_size
        busy_s = matmul_s + self._attention_pairs.mean() * costs.pair_s  # for one request
        prefills_s = self._prefills_s(chunk_size, batch_size=0)
        good_loads = [
            load
            for load in np.geomspace(_MIN_LOAD, MAX_LOAD, 80)
            if self._meets_target(self._ttft_miss_chances(prefills_s, load))
        ]
        return RateEstimate(float(max(good_loads, default=0) / busy_s), float(1 / busy_s))

    def estimate_generation(self, batch_size: int) -> RateEstimate:
        """Estimates a generation worker's rates, if every step decodes a full batch."""
        saturation = batch_size / self._step_s(batch_size) / self._traffic.mean_output
        goodput = MAX_LOAD * saturation if self._meets_target(self._is_too_slow_alone) else 0.0
        return RateEstimate(goodput, saturation)

    def estimate_mixed(self, chunk_size: int, max_batch_size: int) -> RateEstimate:
        """Estimates the rates of a worker whose steps mix decodes with chunked prefill.

        Each mean size of the decode batch implies a rate of requests, so it tries sizes from nearly
        idle upwards. The rate of the last one is saturation.
        """
        mean_prefill = self._prefill_tokens.mean()
        mean_output = self._traffic.mean_output
        lone_decode_s = mean_output * self._step_s(1)
        lone_prefill_s = self._prefills_s(chunk_size, batch_size=0).mean()
        min_batch = _MIN_LOAD * lone_decode_s / (lone_decode_s + lone_prefill_s)
        # Beyond this size, the prompts would need more steps than the decodes provide.
        max_batch = min(max_batch_size, chunk_size * mean_output / (mean_prefill + mean_output))
        long_prefill = np.quantile(self._prefill_tokens, TARGET_SHARE)
        goodput = 0.0
        rate = 0.0
        for batch_size in np.geomspace(min_batch, max_batch, 70):
            # Each request accounts for `num_steps` steps. A mixed one also has a prefill chunk.
            num_steps = mean_output / batch_size
            num_mixed_steps = mean_prefill / (chunk_size - batch_size)
            attention_s = self._attention_pairs.mean() * self._costs.pair_s / num_mixed_steps
            mixed_step_s = self._step_s(batch_size, chunk_size) + attention_s
            decode_only_s = (num_steps - num_mixed_steps) * self._step_s(max(batch_size, 1))
            rate = 1 / (num_mixed_steps * mixed_step_s + decode_only_s)

            prefill_load = min(rate * num_mixed_steps * mixed_step_s, 0.999)
            misses = self._ttft_miss_chances(self._prefills_s(chunk_size, batch_size), prefill_load)
            num_tokens = min(chunk_size, batch_size + long_prefill)
            stall_s = self._step_s(batch_size, num_tokens) + attention_s * num_tokens / chunk_size
            if stall_s > self._max_step_s:
                # Mixed steps are over the gap limit. Where they are 5% of all steps, about half of
                # the requests have their p95 gap among them.
                misses += num_mixed_steps / num_steps / (2 * (1 - GAP_PERCENTILE / 100))
            if self._meets_target(misses + self._is_too_slow_alone):
                goodput = rate
        return RateEstimate(float(min(goodput, MAX_LOAD * rate)), float(rate))

    def find_nearest_limits(self, chunk_size: int) -> LatencyLimits:
        """Returns limits that a nearly idle worker can meet. One that is no obstacle stays."""
        ttfts_s = self._prefills_s(chunk_size, batch_size=0) + self._request_s
        gaps_s = self._lone_gaps_s
        excess = np.maximum(ttfts_s / self._max_ttft_s, gaps_s / self._max_step_s)
        is_kept = excess <= np.quantile(excess, _NEAREST_SHARE)

        def limit_ms(seconds: np.ndarray) -> int:
            slowest_s = self._tail_slowdown * seconds[is_kept].max()
            return math.ceil(1000 * _NEAREST_MARGIN * slowest_s)

        return LatencyLimits(
            ttft_ms=max(limit_ms(ttfts_s), self._limits.ttft_ms),
            gap_ms=max(limit_ms(gaps_s), self._limits.gap_ms),
        )

    def _step_s(self, batch_size: float, num_tokens: float | None = None) -> float:
        """Returns the time of a step with `batch_size` decodes, and `num_tokens` tokens in all.

        The attention of a prefill chunk among those tokens is not included.
        """
        num_context_tokens = batch_size * self._traffic.mean_context
        return self._costs.step_s(num_tokens or batch_size, batch_size, num_context_tokens)

    def _prefills_s(self, chunk_size: int, batch_size: float) -> np.ndarray:
        """Returns the time of each request's prefill, in steps shared with `batch_size` decodes."""
        costs = self._costs
        num_full_steps, last_chunk = np.divmod(self._prefill_tokens, chunk_size - batch_size)
        # `np.interp` does not extrapolate, so the table gets a point beyond any step.
        sizes = [*costs.rows, 2 * max(chunk_size, costs.rows[-1])]
        last_step_s = np.interp(last_chunk + batch_size, sizes, list(map(costs.matmul_s, sizes)))
        last_step_s += self._step_s(batch_size, 1) - costs.matmul_s(1)  # the rest of the decodes
        return (
            num_full_steps * self._step_s(batch_size, chunk_size)
            + (last_chunk > 0) * last_step_s
            + self._attention_pairs * costs.pair_s
            + costs.draw_s
        )

    def _ttft_miss_chances(self, prefills_s: np.ndarray, load: float) -> np.ndarray:
        """Returns each request's chance of a late first token, if prefill has that load.

        It follows the exponential tail of the wait in an M/G/k queue.
        """
        slack_s = self._max_ttft_s - self._request_s - prefills_s
        residual_s = (prefills_s**2).mean() / (2 * prefills_s.mean())
        exponent = -np.maximum(slack_s, 0) * _QUEUE_SERVERS * (1 - load) / residual_s
        return np.where(slack_s < 0, 1, load * np.exp(exponent))

    def _meets_target(self, miss_chances: np.ndarray) -> bool:
        """Says whether enough requests are within the limits. One too long for the pool is not."""
        return bool(np.minimum(miss_chances + self._is_too_long, 1).mean() <= 1 - TARGET_SHARE)
