"""Estimates how many prefill and decode workers the recent traffic needs to meet the SLO.

Autoscaling and the dashboard read the estimate.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

from baton.config import Role, SloConfig
from baton.messages import IterationStats
from orchestrator.dispatch.request_state import RequestState
from orchestrator.dispatch.routing.worker_record import WorkerRecord

# Steady traffic should use this share of a worker's capacity, and of the limit on gaps.
_HEADROOM = 0.85
# A context worker should compute for this share of its time, however tight the TTFT limit is.
_MIN_TARGET_UTILIZATION = 0.5
# However tight the limit on gaps, batching may make a step this many times as long as the shortest.
_MIN_STEP_GROWTH = 1.1
# A backlog adds at most this many times the work that is being done, because requests also queue
# when the other side is full.
_MAX_BACKLOG_RATIO = 2
# With fewer prompts than this in the window, their mean cost says nothing.
_MIN_PROMPTS = 0.5
_STEADY_WINDOW_S = 45.0
_MIN_STEADY_WINDOW_S = 5.0


class Demand(NamedTuple):
    """The workers that each phase needs. A side that has fewer is overloaded."""

    context: float
    generation: float


class DemandMeter:
    """Estimates Demand from sums over all workers' steps, which decay exponentially.

    `window_s` is the time constant of the decay.
    """

    def __init__(self, slo: SloConfig, window_s: float) -> None:
        self._ttft_s = slo.ttft_ms / 1000
        self._gap_s = slo.gap_ms / 1000
        self._window_s = window_s
        self._decayed_at = -math.inf
        self._prefill_s = 0.0
        self._prefill_tokens = 0.0
        self._num_prompts = 0.0
        self._decode_s = 0.0
        self._decode_steps = 0.0
        self._decode_tokens = 0.0
        self._shortest_decode_s = math.inf
        self._max_batch_size = 1

    def on_step(self, step: IterationStats, context_tokens: int, now: float) -> None:
        """Counts a step: as prefill if it computed any prompt tokens, and otherwise as decode."""
        self._decay(now)
        if context_tokens:
            self._prefill_s += step.seconds
            self._prefill_tokens += context_tokens
        else:
            self._decode_s += step.seconds
            self._decode_steps += 1
            self._decode_tokens += step.num_sequences
            self._shortest_decode_s = min(self._shortest_decode_s, step.seconds)
            self._max_batch_size = min(step.max_batch_size, step.max_num_tokens)

    def on_prefill_done(self) -> None:
        self._num_prompts += 1

    def read(
        self,
        workers: Collection[WorkerRecord],
        now: float,
        held_back: Collection[RequestState] = (),
    ) -> Demand:
        """Returns the demand as of `now`.

        `held_back` requests wait in the orchestrator, and count as if they were in the workers'
        queues.
        """
        self._decay(now)
        held_tokens = sum(req_state.prompt.length for req_state in held_back)
        held_sequences = sum(
            req_state.tokenized.num_sequences for req_state in held_back if req_state.needs_decode
        )
        generation_workers = [worker for worker in workers if worker.role.runs_decode]
        return Demand(
            context=self._context_demand(workers, held_tokens),
            generation=self._generation_demand(generation_workers, held_sequences),
        )

    def _covered_s(self) -> float:
        """Returns the time that the sums stand for, by which they are divided to give rates."""
        return self._window_s

    def _decay(self, now: float) -> None:
        factor = math.exp((self._decayed_at - now) / self._window_s)
        self._decayed_at = now
        self._prefill_s *= factor
        self._prefill_tokens *= factor
        self._num_prompts *= factor
        self._decode_s *= factor
        self._decode_steps *= factor
        self._decode_tokens *= factor

    def _context_demand(self, workers: Collection[WorkerRecord], held_tokens: int) -> float:
        """Returns the workers that prefill needs, with slack for TTFT, and to clear its queue."""
        if self._prefill_tokens < 1:
            return 0.0
        busy = self._prefill_s / self._covered_s()
        queued_tokens = held_tokens + sum(worker.load_estimate.queued_tokens for worker in workers)
        queued_s = queued_tokens * self._prefill_s / self._prefill_tokens
        backlog = min(queued_s / (2 * self._covered_s()), _MAX_BACKLOG_RATIO * busy)
        prompt_s = self._prefill_s / max(self._num_prompts, _MIN_PROMPTS)
        target_utilization = min(
            max(1 - prompt_s / self._ttft_s, _MIN_TARGET_UTILIZATION), _HEADROOM
        )
        return busy / target_utilization + backlog

    def _generation_demand(self, workers: list[WorkerRecord], held_sequences: int) -> float:
        """Returns the workers that decode needs: the token rate over a full batch's, plus backlog.

        A step's time is assumed to grow linearly with its batch size.
        """
        if self._decode_steps < 1:
            return 0.0
        step_s = self._decode_s / self._decode_steps
        mean_batch = self._decode_tokens / self._decode_steps
        base_s = self._shortest_decode_s
        per_sequence_s = max(step_s - base_s, 1e-9) / max(mean_batch - 1, 1)
        max_step_s = max(self._gap_s * _HEADROOM, base_s * _MIN_STEP_GROWTH)
        max_by_gap = 1 + (max_step_s - base_s) / per_sequence_s
        max_by_config = _HEADROOM * self._max_batch_size
        max_by_kv = _HEADROOM * _estimate_pool_capacity(workers)
        full_batch = max(1.0, min(max_by_gap, max_by_config, max_by_kv))
        full_step_s = base_s + (full_batch - 1) * per_sequence_s
        running = self._decode_tokens / self._covered_s() * full_step_s / full_batch
        # The backlog is the requests that wait for a batch slot, and those beyond a full batch.
        waiting = sum(
            worker.stats.requests.queued for worker in workers if worker.role is Role.GENERATION
        )
        excess = sum(max(0.0, worker.stats.requests.generation - full_batch) for worker in workers)
        backlog = held_sequences + waiting + excess
        return running + min(backlog / full_batch, _MAX_BACKLOG_RATIO * running)


class SteadyDemandMeter(DemandMeter):
    """The dashboard's DemandMeter, whose window is long enough to even out random arrivals.

    After a quiet spell the window grows from a short one, so that a sudden overload still shows
    within seconds.
    """

    def __init__(self, slo: SloConfig) -> None:
        super().__init__(slo, _STEADY_WINDOW_S)
        self._traffic_began_at = -math.inf
        self._last_step_at = -math.inf

    def on_step(self, step: IterationStats, context_tokens: int, now: float) -> None:
        if now - step.seconds - self._last_step_at > _STEADY_WINDOW_S:
            self._decayed_at = -math.inf  # the next decay then zeroes the sums
            self._traffic_began_at = now - step.seconds
        self._last_step_at = now
        super().on_step(step, context_tokens, now)

    def _covered_s(self) -> float:
        share = 1 - math.exp((self._traffic_began_at - self._decayed_at) / _STEADY_WINDOW_S)
        return max(share * _STEADY_WINDOW_S, _MIN_STEADY_WINDOW_S)


def _estimate_pool_capacity(workers: list[WorkerRecord]) -> float:
    """Returns how many requests like the present ones a worker has KV blocks for."""
    all_stats = [worker.stats for worker in workers if worker.is_alive]
    all_counts = [stats.requests for stats in all_stats]
    num_requests = sum(
        counts.context + counts.transfer + counts.generation for counts in all_counts
    )
    in_use = sum(stats.kv_blocks.in_use for stats in all_stats)
    total = sum(stats.kv_blocks.total for stats in all_stats)
    return num_requests * total / in_use / len(all_stats) if num_requests and in_use else math.inf
