"""Lists a rank's device and the versions of its software, for `baton verify` to compare."""

import hashlib
import platform
import re
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path

import torch

from baton.version import VERSION

# The first key is "device". The others name software, such as "torch", and map to its version.
Inventory = dict[str, str]

_WORKER_PACKAGES = (
    "baton",
    "context_worker",
    "generation_worker",
    "kv_transfer",
    "model_engine",
    "worker_process",
)


def take_inventory(device: torch.device) -> Inventory:
    versions = {
        "Baton": baton_build(),
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    if device.type == "cpu":
        return {
            "device": _processor_name(),
            **versions,
            "Numba": import_module("numba").__version__,
        }
    return {"device": torch.cuda.get_device_name(device), **versions, **cuda_versions()}


@cache
def baton_build() -> str:
    """Returns Baton's version with a digest of the workers' source and tile tables.

    The digest is there because two checkouts of one version can differ.
    """
    digest = hashlib.sha256()
    for package in _WORKER_PACKAGES:
        folder = Path(import_module(package).__path__[0])
        for path in sorted([*folder.rglob("*.py"), *folder.rglob("*.json")]):
            digest.update(path.read_bytes())
    return f"{VERSION}+{digest.hexdigest()[:7]}"


def cuda_versions() -> dict[str, str]:
    import cupy
    import triton
    from cupy.cuda import nccl, runtime

    driver_version = runtime.driverGetVersion()
    nccl_version = nccl.get_version()
    return {
        "CUDA": str(torch.version.cuda),
        "driver for CUDA": f"{driver_version // 1000}.{driver_version % 1000 // 10}",
        "cupy": cupy.__version__,
        "NCCL": f"{nccl_version // 10000}.{nccl_version // 100 % 100}.{nccl_version % 100}",
        "Triton": triton.__version__,
    }


def _processor_name() -> str:
    with suppress(OSError):
        cpu_info = Path("/proc/cpuinfo").read_text()
        if match := re.search(r"^model name\s*:\s*(.+)$", cpu_info, re.MULTILINE):
            return " ".join(match[1].split())
    return f"{platform.machine()} CPU"
