"""Asks Ray what it has, and for a worker's share of it."""

import importlib.util
import logging
import threading
import time

import ray
import torch
from ray._private.state import available_resources_per_node
from ray._private.utils import get_num_cpus
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.experimental.internal_kv import internal_kv_get_gcs_client
from ray.util.placement_group import PlacementGroup

from baton.config import ClusterConfig
from baton.errors import ConfigError
from orchestrator.model.worker_settings import DeviceInfo
from orchestrator.supervision import placement
from orchestrator.supervision.placement import AvailableResources, ResourceRequest

log = logging.getLogger("baton")

_GRACE_S = 2.0  # for Ray to hear that a worker which has just ended has left its resources
_NOTICE_INTERVAL_S = 30.0


def find_hardware(config: ClusterConfig, embedded: bool) -> DeviceInfo:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    supply = AvailableResources(nodes, ray.available_resources(), not embedded and _may_grow())
    if embedded:  # it was told of no cores
        only = nodes[0] | {"CPU": get_num_cpus()}
        supply = AvailableResources([only], only)
    why_no_nccl = None
    if importlib.util.find_spec("cupy") is None:
        why_no_nccl = "cupy is not installed (the cuda12 or cuda13 extra)"
    elif torch.version.cuda is None:
        why_no_nccl = "this build of torch has no CUDA"
    workers = [worker for _, _, worker in config.workers()]
    asked = (
        "cuda"
        if config.device == "auto" and any(each.accelerator_type for each in workers)
        else config.device
    )
    device = placement.choose_device(asked, supply, why_no_nccl)
    return placement.share_out(device, workers, supply)


def largest_node(config: ClusterConfig, embedded: bool) -> tuple[str, str, int]:
    """The kind of device that would be used, its name, and how many of them the node has."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if find_hardware(config, embedded).device == "cpu":
        return (
            "cpu",
            "CPU cores",
            int(get_num_cpus() if embedded else max(each.get("CPU", 1) for each in nodes)),
        )
    node = max(nodes, key=lambda each: each.get("GPU", 0))
    kinds = [name.partition(":")[2] for name in node if name.startswith("accelerator_type:")]
    return "cuda", " ".join([*kinds, "GPUs"]), int(node.get("GPU", 0))


def reserve(
    name: str, claim: ResourceRequest, timeout_s: float, is_called_off: threading.Event
) -> PlacementGroup:
    """Ray itself would let a group that does not fit wait for ever. It blocks, so call it on a thread."""
    group = ray.util.placement_group(claim.bundles, claim.strategy)
    try:
        if _is_placed(name, group, claim, timeout_s, is_called_off):
            return group
    except BaseException:
        ray.util.remove_placement_group(group)
        raise
    ray.util.remove_placement_group(group)
    return reserve(name, claim.without_cpus(), timeout_s, is_called_off)


def _is_placed(
    name: str,
    group: PlacementGroup,
    claim: ResourceRequest,
    timeout_s: float,
    is_called_off: threading.Event,
) -> bool:
    """False if it should try again with no cores of its own. Those can be shared."""
    began = time.monotonic()
    noticed_at = -_NOTICE_INTERVAL_S
    while not group.wait(timeout_seconds=1):
        waited_s = time.monotonic() - began
        if is_called_off.is_set():
            raise ConfigError(f"{name} was called off")
        state = ray.util.placement_group_table(group)["stats"]["scheduling_state"]
        if waited_s < timeout_s and (
            waited_s < _GRACE_S or state not in ("NO_RESOURCES", "INFEASIBLE")
        ):
            continue
        if "CPU" in claim.bundles[0]:
            return False
        missing = placement.what_is_missing(claim, list(available_resources_per_node().values()))
        if not _may_grow():
            raise ConfigError(f"the cluster does not fit: {name} needs {missing}")
        if waited_s >= timeout_s:
            raise ConfigError(
                f"no node came in {timeout_s:g} s (placement_timeout_seconds): {name} needs {missing}"
            )
        if waited_s - noticed_at >= _NOTICE_INTERVAL_S:
            noticed_at = waited_s
            log.warning(
                "%s is waiting for Ray's autoscaler (%.0f s): it needs %s", name, waited_s, missing
            )
    return True


def _may_grow() -> bool:
    """`ray up` and KubeRay give each node a type. `ray start` by hand does not."""
    state = get_cluster_resource_state(internal_kv_get_gcs_client())
    return any(node.ray_node_type_name for node in state.node_states)
