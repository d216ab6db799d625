"""Summarises a request for the dashboard: where its time went, and whether it met the SLO.

A *gap* is the time between two tokens, or inter-token latency. A summary holds none of the
request's text.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from baton.config import SloConfig
from orchestrator.dispatch.request_state import RequestState
from orchestrator.dispatch.timeline import INTERRUPTIONS, RequestTimeline, TimelinePhase

_TAIL_QUANTILE = 0.95


class PhaseSpan(NamedTuple):
    """A stretch of time that a request spent in one phase, in seconds after its arrival."""

    phase: str
    start: float
    end: float


class RequestSummary(NamedTuple):
    """A request's timings, and the limits that it has missed."""

    global_id: int
    as_of: float  # when the summary was made, which for an ended request is its end
    ending: str | None  # None while it is in flight
    workers: list[str]
    prompt_tokens: int
    output_tokens: int
    failovers: int
    spans: list[PhaseSpan]
    first_token_s: float | None
    tail_gap_s: float | None  # the p95 of its inter-token gaps
    longest_gap_s: float | None
    misses: list[str]  # any of "first_token", "gap", "pause" and "failed"

    @property
    def counts_for_slo(self) -> bool:
        """Whether the request is a success or a miss.

        It is neither if, with no miss so far, it has no token yet, or its client cancelled it or
        allotted it too little time.
        """
        if self.misses:
            return True
        return self.first_token_s is not None and self.ending not in ("cancelled", "timed_out")


def summarize_request(
    req_state: RequestState, ending: str | None, slo: SloConfig, now: float
) -> RequestSummary:
    timeline = req_state.timeline
    waited_s = _time_or(timeline.first_token, now) - timeline.arrival.at
    tail_gap_s = p95(timeline.gaps) if timeline.gaps else None
    longest_gap_s = None
    if timeline.last_token is not None:
        longest_gap_s = max([now - timeline.last_token, *timeline.gaps])
    misses = {
        "first_token": missed_ttft(timeline, slo, now),
        "gap": 1000 * (tail_gap_s or 0) > slo.gap_ms,
        "pause": timeline.has_had_long_gap or is_in_long_gap(req_state, slo, now),
        "failed": has_failed(req_state, ending, now),
    }
    return RequestSummary(
        global_id=req_state.key.global_id,
        as_of=now,
        ending=ending,
        workers=[worker.name for worker in dict.fromkeys(req_state.workers)],
        prompt_tokens=len(req_state.tokenized.prompt_token_ids),
        output_tokens=req_state.history.count_tokens(),
        failovers=len(timeline.failovers),
        spans=_build_spans(req_state, slo, now),
        first_token_s=None if timeline.first_token is None else waited_s,
        tail_gap_s=tail_gap_s,
        longest_gap_s=longest_gap_s,
        misses=[name for name, is_missed in misses.items() if is_missed],
    )


def has_failed(req_state: RequestState, ending: str | None, now: float) -> bool:
    """Returns whether the request ended in an error, or timed out for lack of progress.

    Reaching the end of the time that the client allotted is no failure.
    """
    return ending == "error" or (ending == "timed_out" and now < req_state.deadline)


def missed_ttft(timeline: RequestTimeline, slo: SloConfig, now: float) -> bool:
    """Returns whether the first token came, or can only come, after the TTFT limit."""
    return 1000 * (_time_or(timeline.first_token, now) - timeline.arrival.at) > slo.ttft_ms


def is_stalled(req_state: RequestState, slo: SloConfig, now: float) -> bool:
    """Returns whether a stream has waited longer for its next token than both limits allow."""
    timeline = req_state.timeline
    if timeline.last_token is None:
        return False
    # The client of a context-only request decides when its generation phase begins.
    if req_state.context_phase_params is not None and not timeline.last_position:
        return False
    return _is_too_long(now - timeline.last_token, slo)


def is_decode_stalled(timeline: RequestTimeline, slo: SloConfig, now: float) -> bool:
    """Returns whether a decoding request is stalled, not counting time in a queue or a transfer."""
    return timeline.phase is TimelinePhase.DECODE and _is_too_long(
        now - timeline.last_progress, slo
    )


def is_in_long_gap(req_state: RequestState, slo: SloConfig, now: float) -> bool:
    """Returns whether the present gap is a miss by itself: a stall, or a long interruption.

    The p95 alone would hide one gap of any length in an output of 22 tokens.
    """
    timeline = req_state.timeline
    if timeline.last_token is None or 1000 * (now - timeline.last_token) <= slo.gap_ms:
        return False
    return timeline.phase in INTERRUPTIONS or is_stalled(req_state, slo, now)


def p95(gaps: Sequence[float]) -> float:
    """Returns the 95th percentile, interpolated as `baton bench` does."""
    ordered = sorted(gaps)
    below, fraction = divmod(_TAIL_QUANTILE * (len(ordered) - 1), 1)
    neighbours = ordered[int(below) : int(below) + 2]
    return neighbours[0] + fraction * (neighbours[-1] - neighbours[0])


def _is_too_long(silence_s: float, slo: SloConfig) -> bool:
    return 1000 * silence_s > max(slo.ttft_ms, slo.gap_ms)


def _build_spans(req_state: RequestState, slo: SloConfig, now: float) -> list[PhaseSpan]:
    """Returns the phases in order, and then any part of the transfer that overlapped prefill."""
    timeline = req_state.timeline
    arrival = timeline.arrival.at
    changes = [(TimelinePhase.QUEUE, arrival), *timeline.phase_changes]
    if is_decode_stalled(timeline, slo, now):
        changes.append((TimelinePhase.STALLED, timeline.last_progress))
    changes.append((timeline.phase, now))
    spans = [(phase.value, start, end) for (phase, start), (_, end) in pairwise(changes)]
    if timeline.transfer_start is not None:
        overlap_end = min(_time_or(timeline.first_token, now), _time_or(timeline.transfer_end, now))
        spans.append(("early transfer", timeline.transfer_start, overlap_end))
    return [
        PhaseSpan(phase, start - arrival, end - arrival)
        for phase, start, end in spans
        if start < end
    ]


def _time_or(timestamp: float | None, otherwise: float) -> float:
    return otherwise if timestamp is None else timestamp
