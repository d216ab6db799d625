"""A worker's steady state in closed form. It is rough, and only says which layouts are worth simulating."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from orchestrator.cli.bench.timeline import GAP_PERCENTILE, LatencyLimits
from orchestrator.cli.plan.profile import WorkerCosts
from orchestrator.cli.plan.traffic import Traffic

WITHIN_LIMITS = 0.9  # goodput is the highest rate at which this share of the requests is
# of the rate at saturation. Nearer to it, a queue takes longer to build than a simulation lasts.
BUSIEST = 0.9
_MAX_BATCH_SIZE = 256
# of what the limit leaves over a lone decode: contexts are sometimes longer than their mean
_GAP_MARGIN = 0.8
_NEARLY_IDLE = 0.002  # the lowest load that is tried
_SHARERS = 2  # workers that a prompt can choose from, as the queueing formula sees it
_NEAREST_SHARE, _NEAREST_MARGIN = 0.95, 1.1  # these leave room for some queueing


class Estimate(NamedTuple):
    """In requests a second, for one worker."""

    goodput: float
    saturation: float


class Estimator:
    def __init__(
        self, costs: WorkerCosts, request_s: float, traffic: Traffic, limits: LatencyLimits
    ) -> None:
        self._costs = costs
        self._request_s = request_s
        self._traffic = traffic
        self._limits = limits
        self._slow_step = costs.crowding * math.exp(
            NormalDist().inv_cdf(GAP_PERCENTILE / 100) * costs.jitter
        )
        self._ttft_s, self._gap_s = limits.ttft_ms / 1000, limits.gap_ms / 1000 / self._slow_step
        typical = traffic.typical()
        inputs, outputs = np.array(
            [(each.input_tokens, each.output_tokens) for each in typical], float
        ).T
        self._computed = np.maximum(inputs * (1 - traffic.reusable_share), 1)
        self._pairs = self._computed * (inputs - self._computed / 2)
        self._lone_gaps_s = (costs.step_s(1, 1) + (inputs + outputs) * costs.read_s) * (outputs > 1)
        self._too_long = inputs + outputs > costs.pool_tokens
        self._longest_batch = min(
            _MAX_BATCH_SIZE, max(1, int(costs.pool_tokens / traffic.mean_context))
        )

    def max_batch_size(self) -> int:
        """The largest whose decodes are within the limit on gaps."""
        sizes = range(1, self._longest_batch + 1)
        lone_s = self._decode_s(1)
        longest_s = lone_s + _GAP_MARGIN * (self._gap_s - lone_s)
        return max((size for size in sizes if self._decode_s(size) <= longest_s), default=1)

    def of_context(self, chunk: int) -> Estimate:
        costs = self._costs
        busy_s = (
            self._computed.mean() * costs.matrices_s(chunk) / chunk
            + self._pairs.mean() * costs.pair_s
        )
        prompts_s = self._prompts_s(chunk, 0)
        loads = [
            load
            for load in np.geomspace(_NEARLY_IDLE, BUSIEST, 80)
            if self._is_met(self._late(prompts_s, load))
        ]
        return Estimate(float(max(loads, default=0) / busy_s), float(1 / busy_s))

    def of_generation(self, batch: int) -> Estimate:
        saturation = batch / self._decode_s(batch) / self._traffic.mean_output
        return Estimate(
            BUSIEST * saturation * self._is_met(self._lone_gaps_s > self._gap_s), saturation
        )

    def of_mixed(self, chunk: int, max_batch: int) -> Estimate:
        """Each mean batch has its rate. Beyond the last, the prompts would need more steps than the answers give."""
        prompt = self._computed.mean()
        output = self._traffic.mean_output
        goodput = rate = 0.0
        answer_s = output * self._decode_s(1)
        least = _NEARLY_IDLE * answer_s / (answer_s + self._prompts_s(chunk, 0).mean())
        for batch in np.geomspace(least, min(max_batch, chunk * output / (prompt + output)), 70):
            shared_steps = prompt / (chunk - batch)
            steps = output / batch
            attention_s = self._pairs.mean() * self._costs.pair_s / shared_steps
            shared_s = self._decode_s(batch, chunk) + attention_s
            rate = 1 / (
                shared_steps * shared_s + (steps - shared_steps) * self._decode_s(max(batch, 1))
            )
            late = self._late(
                self._prompts_s(chunk, batch), min(rate * shared_steps * shared_s, 0.999)
            )
            rows = min(chunk, batch + np.quantile(self._computed, WITHIN_LIMITS))
            if self._decode_s(batch, rows) + attention_s * rows / chunk > self._gap_s:
                late += shared_steps / steps / (2 * (1 - GAP_PERCENTILE / 100))
            if self._is_met(late + (self._lone_gaps_s > self._gap_s)):
                goodput = rate
        return Estimate(float(min(goodput, BUSIEST * rate)), float(rate))

    def nearest_limits(self, chunk: int) -> LatencyLimits:
        """That it can meet when it is nearly idle. A limit that is no obstacle stays."""
        ttfts_s = self._prompts_s(chunk, 0) + self._request_s
        gaps_s = self._lone_gaps_s
        excess = np.maximum(ttfts_s / self._ttft_s, gaps_s / self._gap_s)
        kept = excess <= np.quantile(excess, _NEAREST_SHARE)
        slowest_s = (self._slow_step * each[kept].max() for each in (ttfts_s, gaps_s))
        ttft_ms, gap_ms = (math.ceil(1000 * _NEAREST_MARGIN * each) for each in slowest_s)
        return LatencyLimits(max(ttft_ms, self._limits.ttft_ms), max(gap_ms, self._limits.gap_ms))

    def _decode_s(self, batch: float, rows: float | None = None) -> float:
        return self._costs.step_s(rows or batch, batch, batch * self._traffic.mean_context)

    def _prompts_s(self, chunk: int, batch: float) -> np.ndarray:
        """Each one's steps, beside so many decodes."""
        costs = self._costs
        full, rest = np.divmod(self._computed, chunk - batch)
        sizes = [*costs.rows, 2 * max(chunk, costs.rows[-1])]
        last_s = np.interp(rest + batch, sizes, list(map(costs.matrices_s, sizes)))
        last_s += self._decode_s(batch, 1) - costs.matrices_s(1)
        return (
            full * self._decode_s(batch, chunk)
            + (rest > 0) * last_s
            + self._pairs * costs.pair_s
            + costs.draw_s
        )

    def _late(self, prompts_s: np.ndarray, load: float) -> np.ndarray:
        """Each prompt's chance of missing its limit, by the exponential tail of the wait in an M/G/k queue."""
        slack_s = self._ttft_s - self._request_s - prompts_s
        residual_s = (prompts_s**2).mean() / (2 * prompts_s.mean())
        return np.where(
            slack_s < 0,
            1,
            load * np.exp(-np.maximum(slack_s, 0) * _SHARERS * (1 - load) / residual_s),
        )

    def _is_met(self, misses: np.ndarray) -> bool:
        return bool(np.minimum(misses + self._too_long, 1).mean() <= 1 - WITHIN_LIMITS)
