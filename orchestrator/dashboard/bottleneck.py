"""Says which side is the bottleneck, from the workers that each phase needs and those that it has."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, NamedTuple

from baton.config import Role
from orchestrator.monitoring.demand import Demand

_NEGLIGIBLE = 0.05  # of a worker


class Side(NamedTuple):
    role: Role
    needed: float
    ready: float  # with its share of the mixed workers

    @property
    def load(self) -> float:
        return self.needed / self.ready if self.ready else 0.0


class Verdict(NamedTuple):
    level: Literal["quiet", "good", "bad"]
    headline: str
    detail: str
    sides: tuple[Side, ...] = ()


def find_bottleneck(demand: Demand | None, ready_roles: Iterable[Role], num_requests: int) -> Verdict:
    """`demand` is None when steps are not timed."""
    ready = Counter(ready_roles)
    if not ready:
        return Verdict("bad", "No worker is ready", "New requests are refused until one is.")
    for role, other in ((Role.CONTEXT, Role.GENERATION), (Role.GENERATION, Role.CONTEXT)):
        if set(ready) == {other}:
            return Verdict("bad", f"No {role} worker is ready", f"The {other} side does both phases.")
    if demand is None:
        return Verdict("quiet", "Load is not measured", "enable_metrics is false, so workers do not time their steps.")
    sides = _sides(demand, ready)
    if not num_requests and sum(demand) < _NEGLIGIBLE:
        return Verdict("quiet", "Idle", "No request is in flight.", sides)
    return _of_mixed(demand, *sides) if len(sides) == 1 else _of_two_sides(sides)


def _sides(demand: Demand, ready: Counter[Role]) -> tuple[Side, ...]:
    """Mixed workers beside others count where they are needed: they even out the two loads as far as they can."""
    total, mixed = sum(demand), ready[Role.MIXED]
    if set(ready) == {Role.MIXED}:
        return (Side(Role.MIXED, total, mixed),)
    context_share = demand.context / total if total else 0.5
    reading = min(max(context_share * ready.total() - ready[Role.CONTEXT], 0), mixed)
    return (
        Side(Role.CONTEXT, demand.context, ready[Role.CONTEXT] + reading),
        Side(Role.GENERATION, demand.generation, ready[Role.GENERATION] + mixed - reading),
    )


def _of_mixed(demand: Demand, side: Side) -> Verdict:
    detail = (
        f"Each does both phases, so there are no sides. Prefill needs {demand.context:.1f} workers, "
        f"and decode {demand.generation:.1f}."
    )
    if side.load > 1:
        return Verdict("bad", "The workers are overloaded", detail, (side,))
    return Verdict("good", "The workers have room", detail, (side,))


def _of_two_sides(sides: tuple[Side, ...]) -> Verdict:
    lighter, heavier = sorted(sides, key=lambda side: side.load)
    is_even = heavier.load - lighter.load < _NEGLIGIBLE
    if lighter.load > 1:
        detail = "The cluster needs more workers" + ("." if is_even else f", {heavier.role} workers most.")
        return Verdict("bad", "Both sides are overloaded", detail, sides)
    if heavier.load > 1:
        detail = f"It needs more workers to keep the limits. The {lighter.role} side has room."
        return Verdict("bad", f"{heavier.role.capitalize()} is the bottleneck", detail, sides)
    detail = "They are about equally loaded." if is_even else f"With more traffic, {heavier.role} would fill first."
    return Verdict("good", "Both sides have room", detail, sides)
