"""What the dispatcher tells monitoring, which it does not import."""

from typing import Protocol

from baton.errors import BatonError
from baton.messages import ProgressEvent, WorkerReport
from orchestrator.dispatch.request_state import RequestState
from orchestrator.dispatch.routing.worker_record import WorkerRecord


class DispatchObserver(Protocol):
    """Is told what happens to requests and workers. No decision depends on it.

    orchestrator.monitoring.recorder.Recorder implements it, and writes each request's timeline,
    the metrics and the request log. `now` is by the dispatcher's clock.
    """

    def on_worker_added(self, name: str) -> None:
        """A worker joins after the cluster has started."""

    def on_refusal(self, error: BatonError, num_requests: int) -> None:
        """Admission control has refused a call."""

    def on_report(self, worker: WorkerRecord, report: WorkerReport, now: float) -> None:
        """A report has arrived. `worker.stats` are still those of the report before."""

    def on_progress(
        self, req_state: RequestState, worker: WorkerRecord, event: ProgressEvent, now: float
    ) -> None:
        """A worker's scheduler has admitted, advanced or preempted the request."""

    def on_token(self, req_state: RequestState, position: int, now: float) -> None:
        """A new token or beam step has been added to the request's history."""

    def on_transfer_granted(self, req_state: RequestState, now: float) -> None:
        """The generation worker has accepted the offer of a KV chunk."""

    def on_kv_received(self, req_state: RequestState, num_bytes: int, now: float) -> None:
        """The generation worker has all the KV that it asked for."""

    def on_failover(self, req_state: RequestState, cause: str, details: str, now: float) -> None:
        """The request is about to restart. `cause` is a metric's label, and `details` is prose."""

    def on_held_back(self, req_state: RequestState, now: float) -> None:
        """The CallPacer is about to take the request off its workers, for other callers' sake."""

    def on_end(self, req_state: RequestState, ending: str, now: float) -> None:
        """The request has ended. `ending` is a finish reason, or "error"."""
