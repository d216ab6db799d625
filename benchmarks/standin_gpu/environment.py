"""Builds the stand-in GPU's C libraries, and the environment that puts a new process on it."""

import hashlib
import json
import os
import subprocess
import tempfile
from importlib.metadata import distribution
from pathlib import Path

import torch

NUM_GPUS_VARIABLE = "STANDIN_GPUS"
NCCL_VIOLATIONS_VARIABLE = "NCCL_STANDIN_VIOLATIONS"
NCCL_VERSION = 29999  # No release has this number, so it tells the stand-in from the real library.
# A CUDA build of torch needs the real library, so there the stand-in is loaded beside it and
# overrides its functions.
NCCL_LIBRARY = "libnccl_standin.so" if torch.distributed.is_nccl_available() else "libnccl.so.2"

_FOLDER = Path(__file__).parent


def standin_environment(has_data: bool, num_gpus: int = 1) -> dict[str, str]:
    """Returns the variables that put a new process on the stand-in GPU.

    It needs Linux, Triton and a C compiler. `has_data=False` is the mode of `--no-data`.
    """
    cuda_headers = distribution("triton").locate_file("triton/backends/nvidia/include")
    driver = _build_library(_FOLDER / "libcuda.c", "libcuda.so.1", f"-I{cuda_headers}")
    python_path = [str(_FOLDER / "site"), str(_FOLDER.parents[1]), os.environ.get("PYTHONPATH")]
    return {
        **nccl_environment(violations=Path("/dev/stderr")),
        "PYTHONPATH": os.pathsep.join(filter(None, python_path)),
        "TRITON_LIBCUDA_PATH": str(driver.parent),
        "TRITON_INTERPRET": str(int(has_data)),
        "RAY_OVERRIDE_RESOURCES": json.dumps({"GPU": num_gpus}),
        NUM_GPUS_VARIABLE: str(num_gpus),
    }


def nccl_environment(violations: Path) -> dict[str, str]:
    """Returns the variables that load only the stand-in libnccl, with no stand-in for CUDA.

    The library appends each rule that is broken to the file `violations`.
    """
    library = _build_library(
        _FOLDER / "libnccl.c", NCCL_LIBRARY, "-pthread", f"-DSTANDIN_VERSION={NCCL_VERSION}"
    )
    # Preloading wins over any other libnccl that cupy would find.
    return {"LD_PRELOAD": str(library), NCCL_VIOLATIONS_VARIABLE: str(violations)}


def _build_library(source: Path, name: str, *flags: str) -> Path:
    """Compiles a shared library, once for each version of its source."""
    digest = hashlib.sha256(source.read_bytes()).hexdigest()[:16]
    library = Path.home() / ".cache/baton/standin" / digest / name
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        # Another process may be building it too, so it is moved into place only when complete.
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            output = Path(folder) / name
            subprocess.run(
                ["cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", *flags, "-o", output, source],
                check=True,
            )
            output.rename(library)
    return library
