"""When a request reached each point of its life, for its timings, the metrics and the dashboard.

The times are the orchestrator's, as each report came in. orchestrator.monitoring.recorder writes
them, and no routing or recovery depends on them.
"""

from array import array
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from baton.response import Timings


class Arrival(NamedTuple):
    """When a request reached the service, before its prompt was tokenised."""

    at: float  # by the dispatcher's clock
    unix_time: float
    trace_parent: str = ""  # the caller's W3C traceparent header


class TimelinePhase(StrEnum):
    """What a request is doing or waiting for, as the dashboard shows it."""

    QUEUE = "queue"  # it waits for KV blocks, at either worker
    PREFILL = "prefill"
    TRANSFER = "transfer"
    DECODE = "decode"
    # The next two last from the request's last progress until it continues.
    FAILOVER = "failover"  # it had to leave a worker
    PREEMPTED = "preempted"  # a worker's scheduler preempted it, or the CallPacer held it back
    STALLED = "stalled"  # it should be decoding, and gets no token


INTERRUPTIONS = frozenset({TimelinePhase.FAILOVER, TimelinePhase.PREEMPTED})


@dataclass(slots=True)
class RequestTimeline:
    """The times, phases and block counts of one request."""

    arrival: Arrival
    first_scheduled: float | None = None
    first_token: float | None = None
    transfer_start: float | None = None
    transfer_end: float | None = None
    last_token: float | None = None
    last_position: int = 0  # of the furthest token in the output
    gaps: "array[float]" = field(default_factory=lambda: array("d"))  # inter-token latencies
    failovers: list[tuple[float, str]] = field(default_factory=list)  # when, and why
    allocated_blocks: int = 0
    reused_blocks: int = 0
    missed_blocks: int = 0
    phase: TimelinePhase = TimelinePhase.QUEUE
    # Each phase after the first is listed here, with the time that it began.
    phase_changes: list[tuple[TimelinePhase, float]] = field(default_factory=list)
    last_progress: float = 0.0  # the time of its latest token, chunk of prefill or change of phase
    has_had_long_gap: bool = False  # one gap has been too long by itself, whatever the gaps' p95

    # These fields are of the current attempt.
    is_scheduled: bool = False
    is_preempted: bool = False  # by a worker's scheduler, which has not admitted it again yet
    prefill_position: int = 0
    # The generation worker has a phase of its own, because it can begin during the prefill.
    generation_phase: TimelinePhase = TimelinePhase.QUEUE

    def enter(self, phase: TimelinePhase, now: float) -> None:
        """Records a change of phase, unless the request is in that phase already."""
        if phase is not self.phase:
            self.phase = phase
            self.phase_changes.append((phase, now))
            self.last_progress = now

    def interrupt(self, phase: TimelinePhase, now: float) -> None:
        """Enters a phase in which nothing is done for the request.

        The phase counts from the last progress, because a frozen worker is noticed only seconds
        after it stopped.
        """
        was_waiting = self.phase is TimelinePhase.QUEUE or self.phase in INTERRUPTIONS
        self.enter(phase, now if was_waiting else self.last_progress)

    def end_attempt(self, phase: TimelinePhase, now: float) -> None:
        """Forgets the current attempt, and enters the phase of waiting for the next."""
        self.is_scheduled = False
        self.is_preempted = False
        self.prefill_position = 0
        self.generation_phase = TimelinePhase.QUEUE
        self.interrupt(phase, now)
        if self.transfer_end is None:
            self.transfer_start = None

    def ms_until(self, moment: float | None) -> float | None:
        """Returns the milliseconds from the request's arrival until `moment`."""
        return None if moment is None else 1000 * (moment - self.arrival.at)

    def timings(self) -> Timings:
        return Timings(
            arrival_time=self.arrival.unix_time,
            first_scheduled_ms=self.ms_until(self.first_scheduled),
            first_token_ms=self.ms_until(self.first_token),
            transfer_start_ms=self.ms_until(self.transfer_start),
            transfer_end_ms=self.ms_until(self.transfer_end),
            last_token_ms=self.ms_until(self.last_token),
            allocated_blocks=self.allocated_blocks,
            reused_blocks=self.reused_blocks,
            missed_blocks=self.missed_blocks,
        )
