"""Says which side is the bottleneck, from the workers that each phase needs and those that it has."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple

from baton.config import Role
from orchestrator.monitoring.demand import Demand

_NEGLIGIBLE = 0.05  # of a worker
# an overloaded side stays so down to this, or a load near 1 would flip the verdict
_RELIEVED_LOAD = 0.8


class PhaseLoad(NamedTuple):
    role: Role
    needed: float
    ready: float  # with its share of the mixed workers
    was_overloaded: bool = False

    @property
    def load(self) -> float:
        return self.needed / self.ready if self.ready else 0.0

    @property
    def is_overloaded(self) -> bool:
        return self.load > (_RELIEVED_LOAD if self.was_overloaded else 1)


class Bottleneck(NamedTuple):
    level: Literal["quiet", "good", "warning", "bad"]
    headline: str
    detail: str
    sides: tuple[PhaseLoad, ...] = ()


def find_bottleneck(
    demand: Demand | None,
    ready_roles: Iterable[Role],
    is_idle: bool,
    overloaded_before: Collection[Role] = (),
    generates: bool = True,
) -> Bottleneck:
    """`demand` is None when steps are not timed. A model that `generates` nothing has no sides."""
    ready = Counter(role if generates else Role.MIXED for role in ready_roles)
    if not ready:
        return Bottleneck("bad", "No worker is ready", "New requests are refused until one is.")
    for role, other in ((Role.CONTEXT, Role.GENERATION), (Role.GENERATION, Role.CONTEXT)):
        if set(ready) == {other}:
            return Bottleneck(
                "bad", f"No {role} worker is ready", f"The {other} side does both phases."
            )
    if demand is None:
        return Bottleneck(
            "quiet",
            "Load is not measured",
            "enable_metrics is false, so workers do not time their steps.",
        )
    if is_idle:
        return Bottleneck("quiet", "Idle", "No request is in flight.", _sides(Demand(0, 0), ready))
    sides = tuple(
        side._replace(was_overloaded=side.role in overloaded_before)
        for side in _sides(demand, ready)
    )
    return _of_mixed(demand, sides[0], generates) if len(sides) == 1 else _of_two_sides(sides)


def is_negligible(demand: Demand) -> bool:
    return sum(demand) < _NEGLIGIBLE


def _sides(demand: Demand, ready: Counter[Role]) -> tuple[PhaseLoad, ...]:
    """Mixed workers beside others count where they are needed: they even out the two loads as far as they can."""
    total = sum(demand)
    mixed = ready[Role.MIXED]
    if set(ready) == {Role.MIXED}:
        return (PhaseLoad(Role.MIXED, total, mixed),)
    context_share = demand.context / total if total else 0.5
    reading = min(max(context_share * ready.total() - ready[Role.CONTEXT], 0), mixed)
    return (
        PhaseLoad(Role.CONTEXT, demand.context, ready[Role.CONTEXT] + reading),
        PhaseLoad(Role.GENERATION, demand.generation, ready[Role.GENERATION] + mixed - reading),
    )


def _of_mixed(demand: Demand, side: PhaseLoad, generates: bool) -> Bottleneck:
    detail = (
        f"Each does both phases, so there are no sides. Prefill needs {demand.context:.1f} workers, "
        f"and decode {demand.generation:.1f}."
    )
    if not generates:
        detail = "The model generates nothing, so every worker does the same work."
    if side.is_overloaded:
        return Bottleneck("bad", "The workers are overloaded", detail, (side,))
    return Bottleneck("good", "The workers have room", detail, (side,))


def _of_two_sides(sides: tuple[PhaseLoad, ...]) -> Bottleneck:
    lighter, heavier = sorted(sides, key=lambda side: (side.is_overloaded, side.load))
    is_even = heavier.load - lighter.load < _NEGLIGIBLE
    if lighter.is_overloaded:
        detail = "The cluster needs more workers" + (
            "." if is_even else f", {heavier.role} workers most."
        )
        return Bottleneck("bad", "Both sides are overloaded", detail, sides)
    if heavier.is_overloaded:
        detail = f"It needs more workers to keep the limits. The {lighter.role} side has room."
        return Bottleneck("bad", f"{heavier.role.capitalize()} is the bottleneck", detail, sides)
    detail = (
        "They are about equally loaded."
        if is_even
        else f"With more traffic, {heavier.role} would fill first."
    )
    return Bottleneck("good", "Both sides have room", detail, sides)
