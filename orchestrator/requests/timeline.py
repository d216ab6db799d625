"""When a request got how far, by the orchestrator's clock as each report came in."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from baton.response import Timings


class Arrival(NamedTuple):
    """Before the prompt is tokenised."""

    at: float
    unix_time: float
    trace_parent: str = ""  # the caller's W3C header


@dataclass(slots=True)
class Timeline:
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

    # Of the present try.
    is_scheduled: bool = False
    is_paused: bool = False
    prefill_position: int = 0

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
