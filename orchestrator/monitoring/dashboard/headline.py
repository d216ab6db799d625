"""The page's headline: a fault if there is one, and otherwise which side is the bottleneck."""

from baton.config import Role
from orchestrator.dispatch.dispatcher import Dispatcher
from orchestrator.dispatch.routing.worker_record import WorkerState
from orchestrator.monitoring.dashboard.bottleneck import Bottleneck, find_bottleneck, is_negligible
from orchestrator.monitoring.recorder import Recorder

_MEMORY_S = 30.0  # a verdict older than this says nothing about the present load


def has_drained(dispatcher: Dispatcher[Recorder]) -> bool:
    """Whether a draining cluster has no request left, on any worker's card either."""
    are_idle = all(each.is_idle for each in dispatcher.workers.values() if each.is_alive)
    return dispatcher.is_draining and not dispatcher.num_running and are_idle


class Headline:
    """Remembers which sides were overloaded, so that a load near 100% does not flip the verdict."""

    def __init__(self, dispatcher: Dispatcher[Recorder], generates: bool) -> None:
        self._dispatcher = dispatcher
        self._generates = generates
        self._overloaded: set[Role] = set()
        self._read_at = 0.0

    def read(self, num_stalled: int, recent_trouble: str, now: float) -> Bottleneck:
        """`recent_trouble` is a sentence that turns a good verdict into a warning, or empty."""
        verdict = self._bottleneck(now)
        if self._dispatcher.is_draining:
            state = "has drained" if has_drained(self._dispatcher) else "is draining"
            return Bottleneck(
                "warning",
                f"The cluster {state}",
                "It takes no new requests until the drain is undone.",
            )
        if verdict.level == "bad":
            return verdict
        workers = self._dispatcher.workers.values()
        down = [each.name for each in workers if each.last_death and not each.is_alive]
        if down:
            headline = f"{down[0]} is down" if len(down) == 1 else f"{len(down)} workers are down"
            return Bottleneck(
                "bad", headline, "The others serve until a replacement is ready.", verdict.sides
            )
        if num_stalled:
            headline = (
                "1 stream is stalled" if num_stalled == 1 else f"{num_stalled} streams are stalled"
            )
            return Bottleneck(
                "bad",
                headline,
                "No token has come for longer than a first one may take.",
                verdict.sides,
            )
        silent = [each.name for each in workers if self._dispatcher.observer.is_silent(each, now)]
        if silent:
            headline = (
                f"{silent[0]} is silent"
                if len(silent) == 1
                else f"{len(silent)} workers are silent"
            )
            return Bottleneck(
                "bad",
                headline,
                "Requests wait, and move after worker_timeout_seconds.",
                verdict.sides,
            )
        if recent_trouble:
            return verdict._replace(level="warning", detail=f"{verdict.detail} {recent_trouble}")
        return verdict

    def _bottleneck(self, now: float) -> Bottleneck:
        recorder = self._dispatcher.observer
        workers = self._dispatcher.workers.values()
        demand = (
            recorder.steady_demand.read(workers, now, self._dispatcher.held_back())
            if recorder.measures
            else None
        )
        # By the short window, which sees sooner that the traffic has stopped.
        is_idle = not self._dispatcher.num_running and is_negligible(
            recorder.demand.read(workers, now)
        )
        ready_roles = [each.role for each in workers if each.state is WorkerState.READY]
        overloaded_before = self._overloaded if now - self._read_at <= _MEMORY_S else set()
        verdict = find_bottleneck(demand, ready_roles, is_idle, overloaded_before, self._generates)
        self._overloaded = {side.role for side in verdict.sides if side.is_overloaded}
        self._read_at = now
        return verdict
