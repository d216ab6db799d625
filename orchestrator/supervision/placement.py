"""Divides a Ray cluster's resources among the workers' ranks, or says what is missing."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from baton.config import WorkerConfig
from baton.errors import ConfigError
from orchestrator.model.worker_settings import DeviceInfo

log = logging.getLogger("baton")

Resources = Mapping[str, float]  # as Ray names them: CPU, GPU, memory

PROCESS_BYTES = 400 << 20  # a rank's libraries and kernels
_GIB = 1 << 30
_ACCELERATOR = "accelerator_type:"
_TOKEN_AMOUNT = 0.001  # of a resource that only marks a node


class AvailableResources(NamedTuple):
    """What a Ray cluster has."""

    nodes: Sequence[Resources]
    free: Resources
    may_grow: bool = False  # an autoscaler or an operator starts its nodes


class ResourceRequest(NamedTuple):
    """A worker's placement group."""

    bundles: list[dict[str, float]]
    ranks_per_bundle: int
    strategy: str
    gpus: float  # of each rank

    def without_cpus(self) -> "ResourceRequest":
        return self._replace(
            bundles=[
                {name: n for name, n in each.items() if name != "CPU"} for each in self.bundles
            ]
        )


def choose_device(asked: str, supply: AvailableResources, why_no_nccl: str | None) -> str:
    has_gpu = any(node.get("GPU") for node in supply.nodes)
    if asked == "cuda" and not (has_gpu or supply.may_grow):
        raise ConfigError("device is cuda, but Ray finds no GPU")
    if asked == "auto" and has_gpu and why_no_nccl:
        log.warning("There is a GPU, but %s, so Baton runs on the CPU", why_no_nccl)
    if asked == "auto":
        return "cuda" if has_gpu and not why_no_nccl else "cpu"
    return asked


def share_out(
    device: str, workers: Sequence[WorkerConfig], supply: AvailableResources
) -> DeviceInfo:
    num_ranks = sum(worker.num_ranks for worker in workers)
    if device == "cpu":
        most = max(int(node.get("CPU", 0)) for node in supply.nodes)
        return DeviceInfo(device, cpus=_largest_share("CPU", num_ranks, supply, most))
    is_particular = any(each.accelerator_type or each.resources for each in workers)
    # Sharing is for trying Baton on one machine. Elsewhere, too few GPUs is a mistake, or more are on their way.
    if is_particular or supply.may_grow or sum(bool(node.get("GPU")) for node in supply.nodes) != 1:
        return DeviceInfo(device, cpus=0, gpus=1)
    if 0 < (share := _largest_share("GPU", num_ranks, supply, most=1)) < 1:
        log.warning(_describe_sharing(num_ranks, supply.free["GPU"]))
    return DeviceInfo(device, cpus=0, gpus=share or 1)


def require_memory(rank_bytes: Sequence[int], free_bytes: int) -> None:
    """For CPU ranks on one machine."""
    if (needed := sum(rank_bytes) + len(rank_bytes) * PROCESS_BYTES) > free_bytes:
        raise ConfigError(
            f"the cluster does not fit: {len(rank_bytes)} worker processes need {needed / _GIB:.1f} GiB of memory "
            f"before their KV pools, and {free_bytes / _GIB:.1f} GiB are free"
        )


def claim_of(
    worker: WorkerConfig, hardware: DeviceInfo, weight_bytes: int, embedded: bool = False
) -> ResourceRequest:
    """From what each rank gets and loads. A stage is one bundle, so its ranks share a node."""
    if gpus := hardware.gpus:
        # an autoscaler that was not told its nodes' memory would add none for a claim to some
        each = {"GPU": gpus}
    # a private Ray has no cores and a stale figure for memory, but a bundle cannot be empty
    elif embedded:
        each = {"memory": 1}
    else:
        each = {"CPU": hardware.cpus, "memory": weight_bytes + PROCESS_BYTES}
    each |= worker.resources
    if worker.accelerator_type:
        each[_ACCELERATOR + worker.accelerator_type] = _TOKEN_AMOUNT
    shares_gpu = 0 < gpus < 1  # Ray cannot put parts of several GPUs in one bundle
    size = 1 if shares_gpu else worker.tensor_parallel_size
    bundle = {name: amount * size for name, amount in each.items() if amount}
    if bundle.get("CPU", 0) > 1:
        bundle["CPU"] = math.floor(bundle["CPU"])
    return ResourceRequest(
        [bundle] * (worker.num_ranks // size), size, "STRICT_PACK" if shares_gpu else "PACK", gpus
    )


def what_is_missing(claim: ResourceRequest, free_by_node: Sequence[Resources]) -> str:
    [bundle, *others] = claim.bundles
    wanted = {
        name: amount
        for name, amount in bundle.items()
        if name != "memory" or amount >= PROCESS_BYTES
    } or bundle

    def count_places(node: Resources) -> int:
        return min(
            (int(node.get(name, 0) / amount + 1e-9) for name, amount in wanted.items()), default=0
        )

    def shortfall(node: Resources) -> dict[str, float]:
        left = {
            name: node.get(name, 0) - count_places(node) * amount for name, amount in wanted.items()
        }
        return {name: amount for name, amount in left.items() if amount < wanted[name] - 1e-9}

    needs = (f"{len(claim.bundles)} times " if others else "") + ", ".join(
        _described(*each) for each in wanted.items()
    )
    nearest = min(
        map(shortfall, free_by_node),
        key=lambda short: (len(short), -sum(short.values())),
        default={},
    )
    room = f"there is room for {sum(map(count_places, free_by_node))}, and then " if others else ""
    has = [
        f"only {_described(name, n)} free" if n > 1e-9 else f"no {_noun(name)}"
        for name, n in nearest.items()
    ]
    return f"{needs} on one node" + (
        f"; {room}the nearest node has {' and '.join(has)}" if has else ""
    )


def _describe_sharing(num_ranks: int, free_gpus: float) -> str:
    num_gpus = math.ceil(free_gpus)
    gpus = "one GPU" if num_gpus == 1 else f"{num_gpus} GPUs"
    return (
        f"{num_ranks} ranks share {gpus}: they take turns to compute, each worker holds its own copy of the "
        f"weights, and NCCL moves KV through sockets. That is for trying a layout out. "
        f"One rank for each GPU, as with `--mixed {num_gpus}`, is faster here."
    )


def _described(resource: str, amount: float) -> str:
    if resource.startswith(_ACCELERATOR):
        return _noun(resource)
    return (
        f"{amount / _GIB:.1f} GiB of memory" if resource == "memory" else f"{amount:g} {resource}"
    )


def _noun(resource: str) -> str:
    return resource.replace(_ACCELERATOR, "accelerator type ")


def _largest_share(resource: str, num_ranks: int, supply: AvailableResources, most: int) -> float:
    """Whole units if every rank can have some, else an equal fraction of one, or none."""
    fractions = (math.floor(1000 / sharers) / 1000 for sharers in range(2, 1001))
    for share in (*range(most, 0, -1), *fractions):
        places = sum(int(node.get(resource, 0) / share + 1e-9) for node in supply.nodes)
        if places >= num_ranks and share * num_ranks <= supply.free.get(resource, 0) + 1e-9:
            return share
    return 0
