"""The Recorder, which turns the dispatcher's events into timelines, metrics and log lines."""

import logging
from collections.abc import Callable

from baton.config import AutoscaleConfig, ClusterConfig, SloConfig
from baton.errors import BatonError, OverloadedError, UnavailableError
from baton.messages import (
    Admitted,
    BlocksAdded,
    Preempted,
    PrefillProgress,
    ProgressEvent,
    WorkerReport,
)
from orchestrator.dispatch.observer import DispatchObserver
from orchestrator.dispatch.request_state import RequestState, log_request
from orchestrator.dispatch.routing.worker_record import WorkerRecord
from orchestrator.dispatch.timeline import INTERRUPTIONS, TimelinePhase
from orchestrator.monitoring.demand import DemandMeter, SteadyDemandMeter
from orchestrator.monitoring.history import History
from orchestrator.monitoring.metrics import ClusterMetrics, WorkerMetrics
from orchestrator.monitoring.summary import is_decode_stalled, is_in_long_gap

Trace = Callable[[RequestState, str, float], None]  # takes the arguments of `Recorder.on_end`

_SILENT_AFTER_S = 3.0  # six heartbeats
_REFUSALS: dict[type[BatonError], str] = {
    OverloadedError: "overloaded",
    UnavailableError: "unavailable",
}


class Recorder(DispatchObserver):
    """The dispatcher's observer. It also feeds the demand meters, the history and the tracer.

    DispatchObserver says when each `on_` method is called. `on_token` runs for every token, so it
    must stay cheap.
    """

    def __init__(self, config: ClusterConfig) -> None:
        self.metrics: ClusterMetrics | None = None
        if config.enable_metrics:
            self.metrics = ClusterMetrics(name for name, _, _ in config.workers())
        self._slo = config.slo or SloConfig()
        self.demand = DemandMeter(self._slo, (config.autoscale or AutoscaleConfig()).window_seconds)
        self.steady_demand = SteadyDemandMeter(self._slo)
        self.history = History(self._slo)
        self._last_report_at: dict[str, float] = {}  # by worker; heartbeats count
        self.trace: Trace | None = None
        self._log_requests = config.log_requests

    def is_silent(self, worker: WorkerRecord, now: float) -> bool:
        """Returns whether a worker with requests has stopped reporting, but is not yet dead."""
        silent_s = now - self._last_report_at.get(worker.name, now)
        return worker.is_alive and bool(worker.requests) and silent_s > _SILENT_AFTER_S

    def on_worker_added(self, name: str) -> None:
        if self.metrics:
            self.metrics.workers.setdefault(name, WorkerMetrics())

    def on_refusal(self, error: BatonError, num_requests: int) -> None:
        if self.metrics and type(error) in _REFUSALS:
            self.metrics.dropped[_REFUSALS[type(error)]] += num_requests

    def on_report(self, worker: WorkerRecord, report: WorkerReport, now: float) -> None:
        """Records a worker's step. `worker.stats` must still be those of its previous report."""
        self._last_report_at[worker.name] = now
        if self.metrics and report.iteration:
            context_tokens = report.stats.prefill_tokens - worker.stats.prefill_tokens
            self.metrics.workers[worker.name].on_iteration(
                report.iteration, report.stats, context_tokens, now
            )
            self.demand.on_step(report.iteration, context_tokens, now)
            self.steady_demand.on_step(report.iteration, context_tokens, now)

    def on_progress(
        self, req_state: RequestState, worker: WorkerRecord, event: ProgressEvent, now: float
    ) -> None:
        timeline = req_state.timeline
        metrics = self.metrics.workers[worker.name] if self.metrics else None
        match event:
            case Admitted():
                if metrics:
                    metrics.on_admitted(event, timeline.is_preempted)
                if timeline.first_scheduled is None:
                    timeline.first_scheduled = now
                if timeline.is_preempted or not timeline.is_scheduled:
                    num_prompt_tokens = len(req_state.tokenized.prompt_token_ids)
                    timeline.prefill_position = min(event.cached_tokens, num_prompt_tokens)
                timeline.is_scheduled = True
                timeline.is_preempted = False
                timeline.allocated_blocks += event.num_new_blocks
                if worker is req_state.context and timeline.first_token is None:
                    timeline.enter(TimelinePhase.PREFILL, now)
                if worker is req_state.generation:
                    _enter_generation_phase(
                        req_state, _phase_after_admission(req_state, event), now
                    )
            case PrefillProgress():
                timeline.prefill_position = event.position
                timeline.last_progress = now
            case BlocksAdded():
                timeline.allocated_blocks += event.num_new_blocks
            case Preempted():
                timeline.is_preempted = True
                timeline.prefill_position = 0
                timeline.interrupt(TimelinePhase.PREEMPTED, now)
                if metrics:
                    metrics.num_preemptions += 1

    def on_token(self, req_state: RequestState, position: int, now: float) -> None:
        timeline = req_state.timeline
        metrics = self.metrics
        if timeline.last_token is None:
            self._on_first_token(req_state, now)
        elif position:
            self._on_decode_token(req_state, now)
        if position > timeline.last_position and timeline.last_token is not None:
            # With several sequences, only the one that is furthest ahead counts a gap.
            timeline.last_position = position
            timeline.gaps.append(now - timeline.last_token)
            if metrics:
                metrics.gaps.observe(now - timeline.last_token)
        timeline.last_token = now
        timeline.prefill_position = req_state.prompt.length
        timeline.last_progress = now
        # A pooling request's one token only says that its output is complete.
        if metrics and not req_state.tokenized.pooling:
            metrics.output_tokens += (
                req_state.tokenized.num_sequences if req_state.tokenized.beam_settings else 1
            )

    def on_transfer_granted(self, req_state: RequestState, now: float) -> None:
        timeline = req_state.timeline
        # If an earlier transfer has ended, this grant begins that of a later attempt.
        if timeline.transfer_start is None or timeline.transfer_end is not None:
            timeline.transfer_start = now
            timeline.transfer_end = None
        _enter_generation_phase(req_state, TimelinePhase.TRANSFER, now)

    def on_kv_received(self, req_state: RequestState, num_bytes: int, now: float) -> None:
        req_state.timeline.transfer_end = now
        _enter_generation_phase(req_state, TimelinePhase.DECODE, now)
        self.history.on_kv_received(req_state, num_bytes, now)
        if self.metrics:
            self.metrics.transfers.observe_span(req_state.timeline.transfer_start, now)
            self.metrics.transfer_bytes += num_bytes

    def on_failover(self, req_state: RequestState, cause: str, details: str, now: float) -> None:
        req_state.timeline.failovers.append((now, details))
        req_state.timeline.end_attempt(TimelinePhase.FAILOVER, now)
        if self.metrics:
            self.metrics.failovers[cause] += 1
        log_request(logging.INFO, req_state, "starts again: %s", details)

    def on_held_back(self, req_state: RequestState, now: float) -> None:
        """Records that the request is leaving its workers, to give other callers their turn."""
        worker = req_state.running_on
        if self.metrics and req_state.timeline.is_scheduled and worker:
            self.metrics.workers[worker.name].num_preemptions += 1
        has_begun = req_state.timeline.first_scheduled is not None
        req_state.timeline.end_attempt(
            TimelinePhase.PREEMPTED if has_begun else TimelinePhase.QUEUE, now
        )

    def on_end(self, req_state: RequestState, ending: str, now: float) -> None:
        """Records the end of a request. `ending` is a finish reason, or "error"."""
        self.history.on_end(req_state, ending, now)
        if self.metrics:
            self.metrics.on_end(req_state, ending, now)
        if self.trace:
            self.trace(req_state, ending, now)
        if self._log_requests or (ending == "timed_out" and now < req_state.deadline):
            _log_end(req_state, ending, now)

    def _on_first_token(self, req_state: RequestState, now: float) -> None:
        assert req_state.context
        timeline = req_state.timeline
        tokens_per_block = req_state.context.info.tokens_per_block
        timeline.first_token = now
        timeline.reused_blocks = req_state.cached_tokens // tokens_per_block
        timeline.missed_blocks = (
            -(-req_state.prompt.length // tokens_per_block) - timeline.reused_blocks
        )
        if not req_state.history.is_finished:
            timeline.enter(timeline.generation_phase, now)
        if self.metrics:
            self.metrics.on_first_token(req_state)
            self.demand.on_prefill_done()
            self.steady_demand.on_prefill_done()

    def _on_decode_token(self, req_state: RequestState, now: float) -> None:
        """Ends the wait for a token after the first. Call it before the timeline has that token."""
        timeline = req_state.timeline
        if is_in_long_gap(req_state, self._slo, now):
            timeline.has_had_long_gap = True
            if is_decode_stalled(timeline, self._slo, now):
                timeline.interrupt(TimelinePhase.STALLED, now)
        timeline.generation_phase = TimelinePhase.DECODE
        # A step that was under way can still give a preempted request a token.
        if not timeline.is_preempted:
            timeline.enter(TimelinePhase.DECODE, now)


def _phase_after_admission(req_state: RequestState, admitted: Admitted) -> TimelinePhase:
    """Returns what the generation worker does first for a request that it has given blocks."""
    is_all_cached = admitted.cached_tokens >= len(req_state.tokenized.prompt_token_ids)
    if req_state.generation is req_state.context or is_all_cached:
        return TimelinePhase.DECODE
    # With no KV to pull, the generation worker computes the prompt itself.
    return TimelinePhase.TRANSFER if req_state.context_may_hold_kv else TimelinePhase.PREFILL


def _enter_generation_phase(req_state: RequestState, phase: TimelinePhase, now: float) -> None:
    """Records the request's phase on its generation worker.

    The timeline enters that phase only once prefill is over, and not during an interruption, which
    lasts until the next token.
    """
    timeline = req_state.timeline
    timeline.generation_phase = phase
    if timeline.first_token is not None and timeline.phase not in INTERRUPTIONS:
        timeline.enter(phase, now)


def _log_end(req_state: RequestState, ending: str, now: float) -> None:
    usage = req_state.usage()
    timeline = req_state.timeline
    first_ms = timeline.ms_until(timeline.first_token)
    worker_names = dict.fromkeys(filter(None, (usage.context_worker, usage.generation_worker)))
    log_request(
        logging.INFO,
        req_state,
        "ended as %s after %.0f ms: %d tokens in (%d cached), %d out%s, on %s",
        ending,
        timeline.ms_until(now),
        usage.prompt_tokens,
        usage.cached_tokens,
        usage.output_tokens,
        "" if first_ms is None else f" (the first after {first_ms:.0f} ms)",
        " and ".join(worker_names) or "no worker",
    )
