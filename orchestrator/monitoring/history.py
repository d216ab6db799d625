"""The latest requests that have ended, and the latest KV transfers, for the dashboard."""

from collections import deque
from typing import NamedTuple

from baton.config import SloConfig
from orchestrator.dispatch.request_state import RequestState
from orchestrator.monitoring.summary import RequestSummary, summarize_request

MAX_HISTORY = 1000  # requests, and as many transfers


class TransferRecord(NamedTuple):
    """One request's finished KV transfer."""

    received_at: float
    sender: str
    receiver: str
    num_bytes: int
    # This counts only time after the first token. Until then, the transfer of a long prompt is
    # waiting for its later chunks.
    delay_s: float


class History:
    """The last MAX_HISTORY request summaries and transfers, the oldest first."""

    def __init__(self, slo: SloConfig) -> None:
        self.slo = slo
        self.requests: deque[RequestSummary] = deque(maxlen=MAX_HISTORY)
        self.transfers: deque[TransferRecord] = deque(maxlen=MAX_HISTORY)

    def on_end(self, req_state: RequestState, ending: str, now: float) -> None:
        self.requests.append(summarize_request(req_state, ending, self.slo, now))

    def on_kv_received(self, req_state: RequestState, num_bytes: int, now: float) -> None:
        start = req_state.timeline.transfer_start
        first_token = req_state.timeline.first_token
        if req_state.context and req_state.generation and start is not None:
            delay_s = 0.0 if first_token is None else now - max(start, first_token)
            record = TransferRecord(
                received_at=now,
                sender=req_state.context.name,
                receiver=req_state.generation.name,
                num_bytes=num_bytes,
                delay_s=delay_s,
            )
            self.transfers.append(record)
