"""When a request got how far, by the orchestrator's clock as each report came in."""

from array import array
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from baton.response import Timings


class Arrival(NamedTuple):
    """Before the prompt is tokenised."""

    at: float
    unix_time: float
    trace_parent: str = ""  # the caller's W3C header


class Phase(StrEnum):
    """What a request is doing, or waiting for."""

    QUEUE = "queue"  # for KV blocks, at either worker
    PREFILL = "prefill"
    TRANSFER = "transfer"
    DECODE = "decode"
    # from its last progress on a worker that it had to leave, until it goes on
    FAILOVER = "failover"
    PREEMPTED = "preempted"  # likewise, after it lost its blocks to other requests
    STALLED = "stalled"  # it should be decoding, and gets no token


INTERRUPTIONS = frozenset({Phase.FAILOVER, Phase.PREEMPTED})


@dataclass(slots=True)
class RequestTimeline:
    arrival: Arrival
    first_scheduled: float | None = None
    first_token: float | None = None
    transfer_start: float | None = None
    transfer_end: float | None = None
    last_token: float | None = None
    last_position: int = 0  # in the output
    gaps: "array[float]" = field(default_factory=lambda: array("d"))  # between its tokens
    failovers: list[tuple[float, str]] = field(default_factory=list)  # when, and why
    allocated_blocks: int = 0
    reused_blocks: int = 0
    missed_blocks: int = 0
    phase: Phase = Phase.QUEUE
    # each later phase, and when it began
    phase_changes: list[tuple[Phase, float]] = field(default_factory=list)
    last_progress: float = 0.0  # its latest token, chunk of prefill or change of phase
    has_paused: bool = False  # one of its gaps has been too long by itself, whatever their p95

    # Of the present try.
    is_scheduled: bool = False
    is_paused: bool = False
    prefill_position: int = 0
    # how far its generation worker is, which can begin during the prefill
    generation_phase: Phase = Phase.QUEUE

    def enter(self, phase: Phase, now: float) -> None:
        if phase is not self.phase:
            self.phase = phase
            self.phase_changes.append((phase, now))
            self.last_progress = now

    def interrupt(self, phase: Phase, now: float) -> None:
        """Enters a phase in which nothing is done for the request.

        It counts from the last progress, because a frozen worker is noticed only seconds after it stopped.
        """
        was_waiting = self.phase is Phase.QUEUE or self.phase in INTERRUPTIONS
        self.enter(phase, now if was_waiting else self.last_progress)

    def start_again(self, phase: Phase, now: float) -> None:
        """Forgets the present try, and enters the phase in which the request waits for the next."""
        self.is_scheduled = False
        self.is_paused = False
        self.prefill_position = 0
        self.generation_phase = Phase.QUEUE
        self.interrupt(phase, now)
        if self.transfer_end is None:
            self.transfer_start = None

    def ms_until(self, moment: float | None) -> float | None:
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
