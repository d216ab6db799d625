"""Divides a Ray cluster's resources among the workers, or says what is missing."""

import logging
import math
from collections.abc import Mapping, Sequence

from baton.errors import ConfigError
from orchestrator.supervision.settings import Hardware

log = logging.getLogger("baton")

Resources = Mapping[str, float]  # as Ray names them: CPU, GPU, memory

PROCESS_BYTES = 400 << 20  # a worker's libraries and kernels
_GIB = 1 << 30


def choose_device(asked: str, nodes: Sequence[Resources], why_no_nccl: str | None) -> str:
    has_gpu = any(node.get("GPU") for node in nodes)
    if asked == "cuda" and not has_gpu:
        raise ConfigError("device is cuda, but Ray finds no GPU")
    if asked == "auto" and has_gpu and why_no_nccl:
        log.warning("There is a GPU, but %s, so Baton runs on the CPU", why_no_nccl)
    if asked == "auto":
        return "cuda" if has_gpu and not why_no_nccl else "cpu"
    return asked


def share_out(
    device: str, num_workers: int, weight_bytes: int, nodes: Sequence[Resources], free: Resources
) -> Hardware:
    if device == "cuda":
        return Hardware(device, cpus=0, gpus=_largest_share("GPU", num_workers, nodes, free, most=1))
    needed = weight_bytes + PROCESS_BYTES
    fitting = sum(int(node.get("memory", 0) // needed) for node in nodes)
    if fitting < num_workers:
        memory = sum(node.get("memory", 0) for node in nodes)
        raise ConfigError(
            f"the cluster does not fit: each of its {num_workers} workers needs {needed / _GIB:.1f} GiB of memory "
            f"before its KV pool, and the {memory / _GIB:.1f} GiB here hold {fitting}"
        )
    most = max(int(node.get("CPU", 0)) for node in nodes)
    return Hardware(device, cpus=_largest_share("CPU", num_workers, nodes, free, most))


def _largest_share(resource: str, num_workers: int, nodes: Sequence[Resources], free: Resources, most: int) -> float:
    """Whole units if every worker can have some, else an equal fraction of one."""
    fractions = (math.floor(1000 / sharers) / 1000 for sharers in range(2, 1001))
    for share in (*range(most, 0, -1), *fractions):
        places = sum(int(node.get(resource, 0) / share + 1e-9) for node in nodes)
        if places >= num_workers and share * num_workers <= free.get(resource, 0) + 1e-9:
            return share
    raise ConfigError(f"the cluster does not fit: Ray has no free {resource} for its {num_workers} workers")
