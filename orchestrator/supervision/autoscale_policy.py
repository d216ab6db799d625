"""Compares what the traffic needs with the workers that there are, and says when to change them."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from baton.config import ClusterConfig, Role
from orchestrator.monitoring.demand import Demand
from orchestrator.supervision.resize import differences, first_members

INTERVAL_S = 0.25
# a role changes only if the busier side's load falls below this share of what it is
_CLEAR_GAIN = 0.9
_SPARE_LOAD = 0.7  # a worker leaves only if the others' load stays below it

Counts = Mapping[Role, int]


class ScalingDecision(NamedTuple):
    gainer: Role | None
    loser: Role | None
    number: int
    reason: str = ""

    def applied_to(self, counts: Counts) -> dict[Role, int]:
        changes = {self.gainer: self.number, self.loser: -self.number}
        return {role: count + changes.get(role, 0) for role, count in counts.items()}

    def __str__(self) -> str:
        workers = f"{self.number} {self.loser or self.gainer} worker{'s' * (self.number > 1)}"
        if self.gainer and self.loser:
            return f"changing {workers} to {self.gainer}, because {self.reason}"
        return f"{'adding' if self.gainer else 'removing'} {workers}, because {self.reason}"


def obstacles_to_role_changes(config: ClusterConfig) -> list[str]:
    """The keys in which the two sides differ."""
    other = {Role.CONTEXT: Role.GENERATION, Role.GENERATION: Role.CONTEXT}
    members = [each for each in first_members(config) if each.role in other]
    return sorted(
        {key for each in members for key in differences(each.settings, config, other[each.role])}
    )


class AutoscalePolicy:
    """Three things keep it from flapping: a need must last, a change must clearly help, and none is soon undone."""

    def __init__(self, config: ClusterConfig) -> None:
        assert config.autoscale
        self._settings = config.autoscale
        self._changes_roles = not obstacles_to_role_changes(config)
        roles = [role for _, role, _ in config.workers()]
        self._counts = {role: roles.count(role) for role in Role}
        self._fewest = self._settings.min_workers or len(roles)
        self._most = self._settings.max_workers or len(roles)
        self._wish: tuple[Role | None, Role | None] | None = None
        self._wished_since = 0.0
        self._gained_at = dict.fromkeys(Role, -math.inf)
        self._lost_at = dict.fromkeys(Role, -math.inf)
        # at once: an add is all or nothing, and perhaps only a few fit
        self._most_added = self._most
        self._held_at = -math.inf  # by a failure, or by someone else's change

    def decide(self, counts: Counts, demand: Demand, now: float) -> ScalingDecision | None:
        """Ask it regularly, while every worker is ready. `on_done` or `on_failed` must follow a decision."""
        if counts != self._counts:
            self._counts = dict(counts)
            self._held_at = now
        settings = self._settings
        wish = self._wish_for(counts, demand)
        if (kind := wish and wish[:2]) != self._wish:
            self._wish = kind
            self._wished_since = now
        must_last_s = settings.window_seconds if wish and wish.gainer else settings.cooldown_seconds
        if wish is None or now - self._wished_since < must_last_s:
            return None
        undone = [
            times[role]
            for times, role in ((self._lost_at, wish.gainer), (self._gained_at, wish.loser))
            if role
        ]
        return wish if now - max(self._held_at, *undone) >= settings.cooldown_seconds else None

    def rest(self) -> None:
        """While some worker is not ready, or someone else is changing the cluster."""
        self._wish = None

    def on_done(self, decision: ScalingDecision, now: float) -> None:
        self.rest()
        self._counts, self._most_added = (
            decision.applied_to(self._counts),
            min(2 * self._most_added, self._most),
        )
        for times, role in ((self._gained_at, decision.gainer), (self._lost_at, decision.loser)):
            if role:
                times[role] = now

    def on_failed(self, now: float) -> None:
        self.rest()
        self._held_at = now
        self._most_added = 1

    def _wish_for(self, counts: Counts, demand: Demand) -> ScalingDecision | None:
        needs = {Role.CONTEXT: demand.context, Role.GENERATION: demand.generation}
        needs = {Role.MIXED: sum(demand)} if counts[Role.MIXED] else needs
        if any(count for role, count in counts.items() if role not in needs):
            return None  # `baton scale` has made a layout with both kinds
        by_load = sorted(needs, key=lambda role: needs[role] / counts[role])
        wish = self._relief(counts, needs, by_load[-1], by_load[0]) or self._saving(
            counts, needs, by_load
        )
        reason = " and ".join(
            f"{role} needs {need:.1f} and has {counts[role]}" for role, need in needs.items()
        )
        return wish and wish._replace(reason=reason)

    def _relief(
        self, counts: Counts, needs: Mapping[Role, float], busy: Role, idle: Role
    ) -> ScalingDecision | None:
        def load_after(moved: int) -> float:
            return max(needs[busy] / (counts[busy] + moved), needs[idle] / (counts[idle] - moved))

        if (lacking := math.ceil(needs[busy]) - counts[busy]) <= 0:
            return None
        room = self._most - sum(counts.values())
        if self._changes_roles and busy is not idle:
            # a shortage is shared only if it must be
            kept = max(1, math.ceil(needs[idle])) if room > 0 else 1
            moved = min(range(min(lacking, counts[idle] - kept) + 1), key=load_after, default=0)
            if load_after(moved) < _CLEAR_GAIN * load_after(0):
                return ScalingDecision(busy, idle, moved)
        # the other side may need room too
        fair_share = round(self._most * needs[busy] / sum(needs.values()))
        added = min(lacking, room, self._most_added, max(fair_share - counts[busy], 1))
        return ScalingDecision(busy, None, added) if added > 0 else None

    def _saving(
        self, counts: Counts, needs: Mapping[Role, float], by_load: list[Role]
    ) -> ScalingDecision | None:
        if sum(counts.values()) <= self._fewest:
            return None
        spare = (role for role in by_load if needs[role] < _SPARE_LOAD * (counts[role] - 1))
        return next((ScalingDecision(None, role, 1) for role in spare), None)
