"""The cluster's counters and histograms, as plain numbers.

The Recorder updates them, and `prometheus.py` gives them their exported names.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from baton.messages import Admitted, IterationStats, WorkerStats
from orchestrator.dispatch.request_state import RequestState

MAX_ITERATIONS = 1000  # kept for each worker

# These are the upper bounds of histogram buckets. The first two are in seconds.
_LATENCY_BOUNDS = [
    round(step * 10.0**power, 6) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6)
]
_STEP_BOUNDS = [round(step * 10.0**power, 6) for power in range(-3, 1) for step in (1, 2.5, 5)]
_TOKEN_BOUNDS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
_POWERS_OF_TWO = [2**power for power in range(15)]

# This maps a request's ending to vLLM's `finished_reason` label. Any other ending is "abort".
_FINISHED_REASONS = {"length": "length", "end_id": "stop", "stop_words": "stop", "error": "error"}


class Histogram:
    """A histogram with fixed buckets.

    prometheus-client's own takes a lock and scans its buckets, which is too slow for every token.
    """

    def __init__(self, bounds: Sequence[float] = _LATENCY_BOUNDS) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value

    def observe_span(self, start: float | None, end: float | None) -> None:
        """Observes the time from `start` to `end`, if both have happened."""
        if start is not None and end is not None:
            self.observe(end - start)


class IterationRecord(NamedTuple):
    """One step of a worker, with the worker's stats as they were after it."""

    ended_at: float
    step: IterationStats
    stats: WorkerStats
    context_tokens: int
    num_admitted: int  # since the step before
    longest_wait_s: float  # in the queue, among those admitted
    hit_rate: float  # of the prefix cache, in tokens, so far


class WorkerMetrics:
    """One worker's metrics, which carry on across restarts of its process."""

    def __init__(self) -> None:
        self.queried_tokens = 0
        self.hit_tokens = 0
        self.num_preemptions = 0
        self.step_seconds = Histogram(_STEP_BOUNDS)
        self.step_sequences = Histogram(_POWERS_OF_TWO[:11])
        self.step_tokens = Histogram(_POWERS_OF_TWO)
        self.iterations: deque[IterationRecord] = deque(maxlen=MAX_ITERATIONS)
        self._num_admitted = 0
        self._longest_wait_s = 0.0

    def on_admitted(self, admitted: Admitted, was_preempted: bool) -> None:
        self._num_admitted += 1
        self._longest_wait_s = max(self._longest_wait_s, admitted.waited_s)
        if not was_preempted:  # a preempted request would hit the blocks that it computed itself
            self.queried_tokens += admitted.num_tokens
            self.hit_tokens += admitted.cached_tokens

    def on_iteration(
        self, step: IterationStats, stats: WorkerStats, context_tokens: int, now: float
    ) -> None:
        self.step_seconds.observe(step.seconds)
        self.step_sequences.observe(step.num_sequences)
        self.step_tokens.observe(step.num_tokens)
        hit_rate = self.hit_tokens / (self.queried_tokens or 1)
        record = IterationRecord(
            ended_at=now,
            step=step,
            stats=stats,
            context_tokens=context_tokens,
            num_admitted=self._num_admitted,
            longest_wait_s=self._longest_wait_s,
            hit_rate=hit_rate,
        )
        self.iterations.append(record)
        self._num_admitted = 0
        self._longest_wait_s = 0.0


class ClusterMetrics:
    """The metrics of requests across the cluster, and each worker's metrics.

    Every label exists from the start, so that another thread can read them, and so that a
    Prometheus rate sees the first count.
    """

    def __init__(self, worker_names: Iterable[str]) -> None:
        self.workers = {name: WorkerMetrics() for name in worker_names}
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.output_tokens = 0
        self.transfer_bytes = 0
        self.finished = dict.fromkeys(("stop", "length", "abort", "error"), 0)
        self.dropped = dict.fromkeys(
            ("overloaded", "unavailable", "cancelled", "timed_out", "error"), 0
        )
        self.failovers = dict.fromkeys(("worker_lost", "failed", "drain"), 0)
        self.first_token = Histogram()  # TTFT
        self.gaps = Histogram()  # inter-token latency
        self.transfers = Histogram()
        self.queued = Histogram()
        self.prefill = Histogram()
        self.decode = Histogram()
        self.e2e_latency = Histogram()
        self.time_per_output_token = Histogram()
        self.prompt_lengths = Histogram(_TOKEN_BOUNDS)
        self.output_lengths = Histogram(_TOKEN_BOUNDS)

    def on_first_token(self, req_state: RequestState) -> None:
        self.prompt_tokens += len(req_state.tokenized.prompt_token_ids)
        self.cached_tokens += req_state.cached_tokens
        self.first_token.observe_span(req_state.timeline.arrival.at, req_state.timeline.first_token)

    def on_end(self, req_state: RequestState, ending: str, now: float) -> None:
        timeline = req_state.timeline
        num_outputs = req_state.history.count_tokens()
        reason = _FINISHED_REASONS.get(ending, "abort")
        # An embedding ends at its length limit, but is complete and not cut short.
        if req_state.tokenized.pooling and reason == "length":
            reason = "stop"
        self.finished[reason] += 1
        if ending in self.dropped:
            self.dropped[ending] += 1
        self.e2e_latency.observe(now - timeline.arrival.at)
        left_queue_at = now if timeline.first_scheduled is None else timeline.first_scheduled
        self.queued.observe(left_queue_at - timeline.arrival.at)
        self.prefill.observe_span(timeline.first_scheduled, timeline.first_token)
        self.decode.observe_span(timeline.first_token, timeline.last_token)
        self.prompt_lengths.observe(len(req_state.tokenized.prompt_token_ids))
        self.output_lengths.observe(num_outputs)
        first_token = timeline.first_token
        last_token = timeline.last_token
        if first_token is not None and last_token is not None and timeline.last_position:
            self.time_per_output_token.observe((last_token - first_token) / timeline.last_position)
