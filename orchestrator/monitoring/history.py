"""The latest requests that have ended, and the latest transfers."""

from collections import deque
from typing import NamedTuple

from baton.config import SloConfig
from orchestrator.monitoring.summary import RequestSummary, summarise
from orchestrator.requests.flight import Flight

MAX_KEPT = 1000  # of each


class Transfer(NamedTuple):
    landed_at: float
    sender: str
    receiver: str
    num_bytes: int
    seconds: float


class History:
    def __init__(self, slo: SloConfig) -> None:
        self.slo = slo
        self.requests: deque[RequestSummary] = deque(maxlen=MAX_KEPT)
        self.transfers: deque[Transfer] = deque(maxlen=MAX_KEPT)

    def on_end(self, flight: Flight, ending: str, now: float) -> None:
        self.requests.append(summarise(flight, ending, self.slo, now))

    def on_landed(self, flight: Flight, num_bytes: int, now: float) -> None:
        if flight.context and flight.generation and (start := flight.timeline.transfer_start) is not None:
            self.transfers.append(Transfer(now, flight.context.name, flight.generation.name, num_bytes, now - start))
