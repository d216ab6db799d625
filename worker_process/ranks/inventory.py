"""A rank's device, and the versions of what it runs."""

import hashlib
import platform
import re
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path

import torch

from baton.version import VERSION

Inventory = dict[str, str]  # "device", and then each version by the name of what has it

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
    """The version and a digest of the workers' source and tile tables, since checkouts of one version can differ."""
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

    driver = runtime.driverGetVersion()
    library = nccl.get_version()
    return {
        "CUDA": str(torch.version.cuda),
        "driver for CUDA": f"{driver // 1000}.{driver % 1000 // 10}",
        "cupy": cupy.__version__,
        "NCCL": f"{library // 10000}.{library // 100 % 100}.{library % 100}",
        "Triton": triton.__version__,
    }


def _processor_name() -> str:
    with suppress(OSError):
        if found := re.search(
            r"^model name\s*:\s*(.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE
        ):
            return " ".join(found[1].split())
    return f"{platform.machine()} CPU"
