"""Finds which side is the bottleneck: the context (prefill) or generation (decode) workers.

It compares the workers that each side needs with those that it has. The fields of PhaseLoad and
Bottleneck are keys of the dashboard's JSON.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple

from baton.config import Role
from orchestrator.monitoring.demand import Demand

_NEGLIGIBLE = 0.05  # a share of one worker
# A side stays overloaded until its load falls to this, or a load near 1 would flip the verdict.
_RELIEVED_LOAD = 0.8


class PhaseLoad(NamedTuple):
    """The workers that one side needs, and those that it has."""

    role: Role
    needed: float  # in workers
    ready: float  # its ready workers, with its share of the mixed ones
    was_overloaded: bool = False

    @property
    def load(self) -> float:
        return self.needed / self.ready if self.ready else 0.0

    @property
    def is_overloaded(self) -> bool:
        return self.load > (_RELIEVED_LOAD if self.was_overloaded else 1)


class Bottleneck(NamedTuple):
    """The verdict at the top of the dashboard, with the loads that it rests on."""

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
    """Returns the verdict on the load. `demand` is None when steps are not timed.

    `generates` is false for a pooling model, whose workers all count as one side.
    """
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
        no_loads = _compute_loads(Demand(0, 0), ready)
        return Bottleneck("quiet", "Idle", "No request is in flight.", no_loads)
    sides = tuple(
        side._replace(was_overloaded=side.role in overloaded_before)
        for side in _compute_loads(demand, ready)
    )
    if len(sides) == 1:
        return _describe_one_side(demand, sides[0], generates)
    return _describe_two_sides(sides)


def is_negligible(demand: Demand) -> bool:
    return sum(demand) < _NEGLIGIBLE


def _compute_loads(demand: Demand, ready: Counter[Role]) -> tuple[PhaseLoad, ...]:
    """Returns each side's load, or a single load if all the workers are mixed.

    Otherwise mixed workers count where they are needed, evening out the two loads as far as they
    can.
    """
    total = sum(demand)
    num_mixed = ready[Role.MIXED]
    if set(ready) == {Role.MIXED}:
        return (PhaseLoad(Role.MIXED, total, num_mixed),)
    context_share = demand.context / total if total else 0.5
    mixed_for_context = min(max(context_share * ready.total() - ready[Role.CONTEXT], 0), num_mixed)
    context_workers = ready[Role.CONTEXT] + mixed_for_context
    generation_workers = ready[Role.GENERATION] + num_mixed - mixed_for_context
    return (
        PhaseLoad(Role.CONTEXT, demand.context, context_workers),
        PhaseLoad(Role.GENERATION, demand.generation, generation_workers),
    )


def _describe_one_side(demand: Demand, side: PhaseLoad, generates: bool) -> Bottleneck:
    detail = (
        "Each does both phases, so there are no sides. "
        f"Prefill needs {demand.context:.1f} workers, and decode {demand.generation:.1f}."
    )
    if not generates:
        detail = "The model generates nothing, so every worker does the same work."
    if side.is_overloaded:
        return Bottleneck("bad", "The workers are overloaded", detail, (side,))
    return Bottleneck("good", "The workers have room", detail, (side,))


def _describe_two_sides(sides: tuple[PhaseLoad, ...]) -> Bottleneck:
    lighter, heavier = sorted(sides, key=lambda side: (side.is_overloaded, side.load))
    is_even = heavier.load - lighter.load < _NEGLIGIBLE
    if lighter.is_overloaded:
        which = "" if is_even else f", {heavier.role} workers most"
        detail = f"The cluster needs more workers{which}."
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
