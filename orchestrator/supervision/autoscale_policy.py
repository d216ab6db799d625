"""Decides when to add or remove a worker, or move one between prefill and decode.

It compares the workers that the traffic needs (monitoring/demand.py) with those that there are. It
reads no clock, so the simulator runs it too. autoscaler.py carries out its decisions.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from baton.config import ClusterConfig, Role
from orchestrator.monitoring.demand import Demand
from orchestrator.supervision.resize import find_differing_keys, initial_members

INTERVAL_S = 0.25  # how often the policy is asked

# A role's *load* is the workers that it needs, divided by the workers that it has. Roles change
# only if the higher of the two loads falls below this share of what it is now.
_CLEAR_GAIN = 0.9
_SPARE_LOAD = 0.7  # a worker is removed only if its role's load stays below this

Counts = Mapping[Role, int]


class ScalingDecision(NamedTuple):
    """A change of `num_workers` workers. With both roles they change role, else they come or go."""

    to_role: Role | None
    from_role: Role | None
    num_workers: int
    reason: str = ""

    def applied_to(self, counts: Counts) -> dict[Role, int]:
        """Returns each role's number of workers after the change."""
        changes = {self.to_role: self.num_workers, self.from_role: -self.num_workers}
        return {role: count + changes.get(role, 0) for role, count in counts.items()}

    def __str__(self) -> str:
        noun = "workers" if self.num_workers > 1 else "worker"
        workers = f"{self.num_workers} {self.from_role or self.to_role} {noun}"
        if self.to_role and self.from_role:
            return f"changing {workers} to {self.to_role}, because {self.reason}"
        return f"{'adding' if self.to_role else 'removing'} {workers}, because {self.reason}"


def obstacles_to_role_changes(config: ClusterConfig) -> list[str]:
    """Returns the YAML keys in which the context and the generation workers differ."""
    other_role = {Role.CONTEXT: Role.GENERATION, Role.GENERATION: Role.CONTEXT}
    keys: set[str] = set()
    for member in initial_members(config):
        if member.role in other_role:
            keys.update(find_differing_keys(member.settings, config, other_role[member.role]))
    return sorted(keys)


class AutoscalePolicy:
    """The rules of autoscaling, with the history that they need.

    Three things keep it from flapping: a need must last, a change must clearly help, and no change
    is undone within `cooldown_seconds`.
    """

    def __init__(self, config: ClusterConfig) -> None:
        assert config.autoscale
        self._settings = config.autoscale
        self._can_change_roles = not obstacles_to_role_changes(config)
        roles = [role for _, role, _ in config.workers()]
        self._counts = {role: roles.count(role) for role in Role}
        self._min_workers = self._settings.min_workers or len(roles)
        self._max_workers = self._settings.max_workers or len(roles)
        # These are the two roles of the change that is proposed, and since when.
        self._proposed_roles: tuple[Role | None, Role | None] | None = None
        self._proposed_since = 0.0
        self._gained_at = dict.fromkeys(Role, -math.inf)
        self._lost_at = dict.fromkeys(Role, -math.inf)
        # An add is all or nothing, and perhaps only a few workers fit. So this limit falls to one
        # after a failure, and doubles after each success.
        self._max_added_at_once = self._max_workers
        self._cooldown_since = -math.inf  # the time of a failure, or of someone else's change

    def decide(self, counts: Counts, demand: Demand, now: float) -> ScalingDecision | None:
        """Returns the change to make now, if any. `on_done` or `on_failed` must follow one.

        Call it regularly, while every worker is ready.
        """
        if counts != self._counts:
            self._counts = dict(counts)
            self._cooldown_since = now
        proposal = self._propose(counts, demand)
        roles = (proposal.to_role, proposal.from_role) if proposal else None
        if roles != self._proposed_roles:
            self._proposed_roles = roles
            self._proposed_since = now
        if proposal is None:
            return None

        settings = self._settings
        must_last_s = settings.window_seconds if proposal.to_role else settings.cooldown_seconds
        if now - self._proposed_since < must_last_s:
            return None
        # The cooldown also runs from any change that this one would undo.
        cooldown_since = self._cooldown_since
        if proposal.to_role:
            cooldown_since = max(cooldown_since, self._lost_at[proposal.to_role])
        if proposal.from_role:
            cooldown_since = max(cooldown_since, self._gained_at[proposal.from_role])
        return proposal if now - cooldown_since >= settings.cooldown_seconds else None

    def reset_proposal(self) -> None:
        """Forgets the proposed change, so that a need must last afresh.

        Call it in place of `decide` while a worker is not ready, or the cluster is being changed.
        """
        self._proposed_roles = None

    def on_done(self, decision: ScalingDecision, now: float) -> None:
        self.reset_proposal()
        self._counts = decision.applied_to(self._counts)
        self._max_added_at_once = min(2 * self._max_added_at_once, self._max_workers)
        if decision.to_role:
            self._gained_at[decision.to_role] = now
        if decision.from_role:
            self._lost_at[decision.from_role] = now

    def on_failed(self, now: float) -> None:
        self.reset_proposal()
        self._cooldown_since = now
        self._max_added_at_once = 1

    def _propose(self, counts: Counts, demand: Demand) -> ScalingDecision | None:
        """Returns the change that the present demand calls for, whatever came before."""
        if counts[Role.MIXED]:
            needs = {Role.MIXED: sum(demand)}
        else:
            needs = {Role.CONTEXT: demand.context, Role.GENERATION: demand.generation}
        if any(count for role, count in counts.items() if role not in needs):
            return None  # `baton scale` has made a layout with both mixed and split workers
        by_load = sorted(needs, key=lambda role: needs[role] / counts[role])
        proposal = self._propose_more(counts, needs, busy=by_load[-1], idle=by_load[0])
        proposal = proposal or self._propose_fewer(counts, needs, by_load)
        if proposal is None:
            return None
        reason = " and ".join(
            f"{role} needs {need:.1f} and has {counts[role]}" for role, need in needs.items()
        )
        return proposal._replace(reason=reason)

    def _propose_more(
        self, counts: Counts, needs: Mapping[Role, float], busy: Role, idle: Role
    ) -> ScalingDecision | None:
        """Gives an overloaded role more workers: the other role's if that helps, else new ones."""

        def load_after(num_moved: int) -> float:
            busy_load = needs[busy] / (counts[busy] + num_moved)
            idle_load = needs[idle] / (counts[idle] - num_moved)
            return max(busy_load, idle_load)

        num_lacking = math.ceil(needs[busy]) - counts[busy]
        if num_lacking <= 0:
            return None
        num_addable = self._max_workers - sum(counts.values())
        if self._can_change_roles and busy is not idle:
            # The idle role gives up workers that it needs only if none can be added.
            num_kept = max(1, math.ceil(needs[idle])) if num_addable > 0 else 1
            max_moved = min(num_lacking, counts[idle] - num_kept)
            num_moved = min(range(max_moved + 1), key=load_after, default=0)
            if load_after(num_moved) < _CLEAR_GAIN * load_after(0):
                return ScalingDecision(to_role=busy, from_role=idle, num_workers=num_moved)
        # The other role may need new workers too, so this one gets only its share of the limit.
        fair_share = round(self._max_workers * needs[busy] / sum(needs.values()))
        max_fair = max(fair_share - counts[busy], 1)
        num_added = min(num_lacking, num_addable, self._max_added_at_once, max_fair)
        if num_added <= 0:
            return None
        return ScalingDecision(to_role=busy, from_role=None, num_workers=num_added)

    def _propose_fewer(
        self, counts: Counts, needs: Mapping[Role, float], by_load: list[Role]
    ) -> ScalingDecision | None:
        """Removes one worker from the least loaded role that can spare one."""
        if sum(counts.values()) <= self._min_workers:
            return None
        for role in by_load:
            if needs[role] < _SPARE_LOAD * (counts[role] - 1):
                return ScalingDecision(to_role=None, from_role=role, num_workers=1)
        return None
