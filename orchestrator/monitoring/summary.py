"""Where a request's time went, and whether it kept the limits on latency. It holds none of the request's text."""

from collections.abc import Sequence
from typing import NamedTuple

from baton.config import SloConfig
from orchestrator.requests.flight import Flight

_TAIL = 0.95


class Span(NamedTuple):
    """In seconds after the request's arrival."""

    phase: str
    start: float
    end: float


class RequestSummary(NamedTuple):
    global_id: int
    until: float
    ending: str | None  # None while it is in flight
    workers: list[str]
    prompt_tokens: int
    output_tokens: int
    failovers: int
    spans: list[Span]
    first_token_s: float | None
    tail_gap_s: float | None
    misses: list[str]  # of "first_token", "gap" and "failed"

    @property
    def is_judged(self) -> bool:
        """One that its client gave up in good time is neither a success nor a miss."""
        return bool(self.misses) or (self.first_token_s is not None and self.ending != "cancelled")


def summarise(flight: Flight, ending: str | None, slo: SloConfig, now: float) -> RequestSummary:
    timeline = flight.timeline
    waited_s = _or(timeline.first_token, now) - timeline.arrival.at
    tail_gap_s = tail_of(timeline.gaps) if timeline.gaps else None
    misses = {
        "first_token": 1000 * waited_s > slo.ttft_ms,
        "gap": 1000 * (tail_gap_s or 0) > slo.gap_ms,
        "failed": ending == "error" or (ending == "timed_out" and now < flight.deadline),
    }
    return RequestSummary(
        global_id=flight.key.global_id,
        until=now,
        ending=ending,
        workers=[worker.name for worker in dict.fromkeys(flight.workers)],
        prompt_tokens=len(flight.task.prompt),
        output_tokens=flight.answer.count_tokens(),
        failovers=len(timeline.failovers),
        spans=_spans(flight, now),
        first_token_s=None if timeline.first_token is None else waited_s,
        tail_gap_s=tail_gap_s,
        misses=[name for name, is_missed in misses.items() if is_missed],
    )


def tail_of(gaps: Sequence[float]) -> float:
    """The 95th percentile, interpolated as `baton bench` does."""
    ordered = sorted(gaps)
    below, fraction = divmod(_TAIL * (len(ordered) - 1), 1)
    neighbours = ordered[int(below) : int(below) + 2]
    return neighbours[0] + fraction * (neighbours[-1] - neighbours[0])


def _spans(flight: Flight, now: float) -> list[Span]:
    """Transfers are last, because they can overlap the prefill or, after a failover, the decode."""
    timeline, arrival = flight.timeline, flight.timeline.arrival.at
    first_token = _or(timeline.first_token, now)
    scheduled = _or(timeline.first_scheduled, first_token)
    decodes_from = first_token
    if flight.generation is not flight.context:
        second_token = first_token + timeline.gaps[0] if timeline.gaps else now
        decodes_from = max(first_token, min(_or(timeline.transfer_end, now), second_token))
    transfer_start, transfer_end = _or(timeline.transfer_start, now), _or(timeline.transfer_end, now)
    spans = [
        ("queue", arrival, scheduled),
        ("prefill", scheduled, first_token),
        ("queue", first_token, min(transfer_start, decodes_from)),  # for room at the generation worker
        ("decode", decodes_from, now),
        ("early transfer", transfer_start, min(first_token, transfer_end)),  # of a long prompt's finished chunks
        ("transfer", max(first_token, transfer_start), transfer_end),
    ]
    return [Span(phase, start - arrival, end - arrival) for phase, start, end in spans if start < end]


def _or(moment: float | None, otherwise: float) -> float:
    return otherwise if moment is None else moment
