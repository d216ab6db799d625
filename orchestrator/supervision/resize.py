"""The fewest changes that take a cluster's workers to a number for each role."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from itertools import count
from typing import Any, NamedTuple

from baton.config import MAX_INSTANCES, ClusterConfig, Role, WorkerConfig
from baton.errors import ConfigError


class Member(NamedTuple):
    """A worker keeps its name and its settings through any change of role."""

    name: str
    role: Role
    settings: WorkerConfig


class Resize(NamedTuple):
    members: list[Member]  # afterwards
    added: list[str]
    new_roles: dict[str, Role]
    removed: list[str]


def first_members(config: ClusterConfig) -> list[Member]:
    return [
        Member(name, role, _as_run(settings, role)) for name, role, settings in config.workers()
    ]


def differences(settings: WorkerConfig, config: ClusterConfig, role: Role) -> list[str]:
    """The keys that keep a worker with those settings from taking the role."""
    own = _as_run(settings, role)
    section = config.section(role)
    wanted = [_as_run(each, role) for each in (_plain(config, role), *section.instances)]
    keys = [each.name for each in fields(WorkerConfig)]
    return min(
        ([key for key in keys if getattr(own, key) != getattr(each, key)] for each in wanted),
        key=len,
    )


def needs_drain(old: Role, new: Role) -> bool:
    """Answers would stall behind a context worker's prompts. Prompts end soon, and so can finish where they are."""
    return old.runs_decode and not new.runs_decode


def plan_resize(
    config: ClusterConfig,
    members: Sequence[Member],
    counts: Mapping[Role, int],
    may_take: Callable[[str, Role], bool],
) -> Resize:
    """`counts` has every role. `may_take` is asked only about workers whose settings suit the role."""
    _require_valid(config, counts)
    surplus = Counter(each.role for each in members)
    surplus.subtract(counts)
    leaving_first = sorted(
        members, key=lambda each: (_first_role(each.name) is each.role, -_number(each.name))
    )
    new_roles: dict[str, Role] = {}
    for role in Role:
        for name, old, settings in sorted(
            leaving_first, key=lambda each: _first_role(each.name) is not role
        ):
            is_spare = surplus[old] > 0 > surplus[role] and name not in new_roles
            if is_spare and not differences(settings, config, role) and may_take(name, role):
                new_roles[name] = role
                surplus.update({old: -1, role: 1})
    staying = {
        role: [
            each.name for each in leaving_first if each.role is role and each.name not in new_roles
        ]
        for role in Role
    }
    removed = [name for role in Role for name in staying[role][: max(surplus[role], 0)]][::-1]
    added = [each for role in Role for each in _new_members(config, role, -surplus[role], members)]
    kept = [
        each._replace(role=new_roles.get(each.name, each.role))
        for each in members
        if each.name not in removed
    ]
    return Resize([*kept, *added], [each.name for each in added], new_roles, removed)


def _new_members(
    config: ClusterConfig, role: Role, wanted: int, members: Sequence[Member]
) -> list[Member]:
    taken = {each.name for each in members}
    instances = config.section(role).instances
    free = (number for number in count() if f"{role}-{number}" not in taken)
    return [
        Member(
            f"{role}-{at}",
            role,
            _as_run(instances[at] if at < len(instances) else _plain(config, role), role),
        )
        for _, at in zip(range(wanted), free, strict=False)
    ]


def _require_valid(config: ClusterConfig, counts: Mapping[Role, int]) -> None:
    """As a YAML with those counts would have to be."""
    sections: dict[str, Any] = {}
    for role, number in counts.items():
        if not 0 <= number <= MAX_INSTANCES:
            raise ConfigError(
                f"the number of {role} workers must be from 0 to {MAX_INSTANCES}, not {number}"
            )
        instances = [*config.section(role).instances, *[_plain(config, role)] * number][:number]
        sections[role.section_key] = replace(
            config.section(role), num_instances=number, instances=instances
        )
    replace(config, autoscale=None, **sections)


def _plain(config: ClusterConfig, role: Role) -> WorkerConfig:
    return WorkerConfig(
        **{each.name: getattr(config.section(role), each.name) for each in fields(WorkerConfig)}
    )


def _as_run(settings: WorkerConfig, role: Role) -> WorkerConfig:
    return settings if role.runs_decode else replace(settings, speculative_config=None)


def _first_role(name: str) -> Role:
    return Role(name.rpartition("-")[0])


def _number(name: str) -> int:
    return int(name.rpartition("-")[2])
