"""Chooses a rank's transport, and tells NCCL which network to use."""

import os
from pathlib import Path

import psutil
import torch

from baton.errors import ConfigError
from kv_transfer import nccl
from kv_transfer.gloo import GlooTransport
from kv_transfer.transport import Transport
from worker_process.settings import WorkerSettings

_RDMA_DEVICES = Path("/dev/infiniband")  # not /sys, where a container also sees those that it may not use


def transport_for(settings: WorkerSettings, rank: int, node: str) -> Transport:
    """Call it before any other use of CUDA."""
    if settings.engine.device == "cpu":
        return GlooTransport(node)
    set_nccl_environment(settings, rank, node)
    if reason := nccl.unavailable_reason():
        raise ConfigError(f"device cuda needs NCCL, but {reason}")
    return nccl.NcclTransport(torch.device(settings.engine.device))


def set_nccl_environment(settings: WorkerSettings, rank: int, node: str) -> None:
    # With the default of 8, streams share hardware queues, and a link's waiting kernel could hold up a step's.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == node for each in addresses):  # NCCL's own guess can be a bridge that leads nowhere
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    if settings.shares_gpu:
        nccl.share_gpu_with_peers(f"{settings.name}.{rank}")
    os.environ.update(settings.nccl_env)


def has_rdma(device: str) -> bool:
    is_turned_off = os.environ.get("NCCL_IB_DISABLE") == "1" or os.environ.get("NCCL_NET", "").lower() == "socket"
    return device != "cpu" and not is_turned_off and any(_RDMA_DEVICES.glob("uverbs*"))
