"""Checks for leaks: once all requests have ended, no worker and no dispatcher keeps any of them."""

import gc
from enum import Enum
from types import BuiltinFunctionType, FunctionType, ModuleType

from baton.config import ClusterConfig
from baton.messages import RequestKey, TokenizedRequest
from benchmarks.simulation.checks.blocks import AuditedPool
from benchmarks.simulation.checks.violation import ViolationError, require
from orchestrator.monitoring.summary import RequestSummary
from orchestrator.simulator.clock import Clock
from orchestrator.simulator.cluster import FIRST_GLOBAL_ID, SimulatedCluster
from orchestrator.simulator.links import SimulatedLinkEnd

_NOT_STATE = (
    type,
    ModuleType,
    FunctionType,
    BuiltinFunctionType,
    Enum,
    ClusterConfig,
    AuditedPool,
    Clock,
    SimulatedLinkEnd,
)
# A RequestSummary may stay, because the dashboard shows the latest requests that have ended.
_NOT_FOLLOWED = (*_NOT_STATE, RequestSummary)


def require_no_leftovers(cluster: SimulatedCluster) -> None:
    for name, worker in cluster.workers.items():
        in_use = worker.core.stats().kv_blocks.in_use
        require(not in_use, "{} has leaked {} blocks", name, in_use)
        _require_no_request_in(worker.core, name)
    _require_no_request_in(cluster.dispatcher, "the dispatcher")


def _require_no_request_in(root: object, name: str) -> None:
    """Requires that no request, key or global ID can be reached from `root`.

    It follows every reference, so it needs to know of no field.
    """
    visited = {id(root)}
    pending = [(root, type(root))]
    while pending:
        holder, owner = pending.pop()
        if type(holder).__module__ not in ("builtins", "collections"):
            owner = type(holder)
        for referent in gc.get_referents(holder):
            is_global_id = type(referent) is int and 0 <= referent - FIRST_GLOBAL_ID < 10**6
            if is_global_id or isinstance(referent, RequestKey | TokenizedRequest):
                raise ViolationError(f"{name} still has {referent} in a {owner.__name__}")
            if not isinstance(referent, _NOT_FOLLOWED) and id(referent) not in visited:
                visited.add(id(referent))
                pending.append((referent, owner))
