"""The dashboard's headline: a fault if there is one, or else which side is the bottleneck."""

from baton.config import Role
from orchestrator.dispatch.dispatcher import Dispatcher
from orchestrator.dispatch.routing.worker_record import WorkerState
from orchestrator.monitoring.dashboard.bottleneck import Bottleneck, find_bottleneck, is_negligible
from orchestrator.monitoring.recorder import Recorder

_MAX_VERDICT_AGE_S = 30.0  # a verdict older than this says nothing about the present load


def has_drained(dispatcher: Dispatcher[Recorder]) -> bool:
    """Returns whether the cluster is draining, and neither it nor any worker has a request left."""
    are_idle = all(worker.is_idle for worker in dispatcher.workers.values() if worker.is_alive)
    return dispatcher.is_draining and not dispatcher.num_running and are_idle


class HeadlineWriter:
    """Chooses the headline for each snapshot.

    It remembers which sides were overloaded, so that a load near 100% does not flip the verdict.
    """

    def __init__(self, dispatcher: Dispatcher[Recorder], generates: bool) -> None:
        self._dispatcher = dispatcher
        self._generates = generates
        self._overloaded: set[Role] = set()
        self._read_at = 0.0

    def read(self, num_stalled: int, recent_trouble: str, now: float) -> Bottleneck:
        """Returns the headline as of `now`.

        `recent_trouble` is a sentence that turns a good verdict into a warning, or is empty.
        """
        verdict = self._update_bottleneck(now)
        if self._dispatcher.is_draining:
            state = "has drained" if has_drained(self._dispatcher) else "is draining"
            detail = "It takes no new requests until the drain is undone."
            return Bottleneck("warning", f"The cluster {state}", detail)
        if verdict.level == "bad":
            return verdict
        workers = self._dispatcher.workers.values()
        down = [worker.name for worker in workers if worker.last_death and not worker.is_alive]
        if down:
            headline = f"{down[0]} is down" if len(down) == 1 else f"{len(down)} workers are down"
            detail = "The others serve until a replacement is ready."
            return Bottleneck("bad", headline, detail, verdict.sides)
        if num_stalled:
            subject = "1 stream is" if num_stalled == 1 else f"{num_stalled} streams are"
            detail = "No token has come for longer than a first one may take."
            return Bottleneck("bad", f"{subject} stalled", detail, verdict.sides)
        recorder = self._dispatcher.observer
        silent = [worker.name for worker in workers if recorder.is_silent(worker, now)]
        if silent:
            subject = f"{silent[0]} is" if len(silent) == 1 else f"{len(silent)} workers are"
            detail = "Requests wait, and move after worker_timeout_seconds."
            return Bottleneck("bad", f"{subject} silent", detail, verdict.sides)
        if recent_trouble:
            return verdict._replace(level="warning", detail=f"{verdict.detail} {recent_trouble}")
        return verdict

    def _update_bottleneck(self, now: float) -> Bottleneck:
        """Returns the verdict on the load alone, and remembers which sides it found overloaded."""
        recorder = self._dispatcher.observer
        workers = self._dispatcher.workers.values()
        demand = None
        if recorder.metrics:
            demand = recorder.steady_demand.read(workers, now, self._dispatcher.held_back())
        is_idle = False
        if not self._dispatcher.num_running:
            # This uses the short window, which sees sooner that the traffic has stopped.
            is_idle = is_negligible(recorder.demand.read(workers, now))
        ready_roles = [worker.role for worker in workers if worker.state is WorkerState.READY]
        overloaded_before = self._overloaded if now - self._read_at <= _MAX_VERDICT_AGE_S else set()
        verdict = find_bottleneck(demand, ready_roles, is_idle, overloaded_before, self._generates)
        self._overloaded = {side.role for side in verdict.sides if side.is_overloaded}
        self._read_at = now
        return verdict
