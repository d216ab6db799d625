"""The latest requests that have ended, and the latest transfers."""

from collections import deque
from typing import NamedTuple

from baton.config import SloConfig
from orchestrator.dispatch.request_state import RequestState
from orchestrator.monitoring.summary import RequestSummary, summarise

MAX_KEPT = 1000  # of each


class TransferRecord(NamedTuple):
    landed_at: float
    sender: str
    receiver: str
    num_bytes: int
    # after the first token: until then, a long prompt's transfer waits for its later chunks
    delay_s: float


class History:
    def __init__(self, slo: SloConfig) -> None:
        self.slo = slo
        self.requests: deque[RequestSummary] = deque(maxlen=MAX_KEPT)
        self.transfers: deque[TransferRecord] = deque(maxlen=MAX_KEPT)

    def on_end(self, req_state: RequestState, ending: str, now: float) -> None:
        self.requests.append(summarise(req_state, ending, self.slo, now))

    def on_landed(self, req_state: RequestState, num_bytes: int, now: float) -> None:
        start = req_state.timeline.transfer_start
        first_token = req_state.timeline.first_token
        if req_state.context and req_state.generation and start is not None:
            delay_s = 0.0 if first_token is None else now - max(start, first_token)
            self.transfers.append(
                TransferRecord(
                    now, req_state.context.name, req_state.generation.name, num_bytes, delay_s
                )
            )
