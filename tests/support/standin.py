"""Runs checks on the stand-in GPU, in a process of its own because it patches torch and Triton."""

import gc
import re
import shutil
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest
import torch

from benchmarks.standin_gpu.environment import standin_environment
from tests.support.interpreter import cache_type_checks
from tests.support.processes import python_process


@contextmanager
def standin_process(has_data):
    """Yields `run(function, *args)`, which calls a function in a process on the stand-in GPU."""
    # Older interpreters cannot loop to a run-time bound.
    pytest.importorskip("triton", minversion="3.7" if has_data else None)
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the stand-in GPU needs Linux and a C compiler")
    with python_process(standin_environment(has_data)) as process:
        process.submit(cache_type_checks if has_data else _skip_code_generation).result()

        def run(function, *args, **options):
            return process.submit(_call, function, args, options).result()

        yield run


def _call(function, args, options):
    _freeze_imported_objects()
    return function(*args, **options)


@cache
def _freeze_imported_objects():
    """Hides the imported modules from the garbage collector, which runs before every capture."""
    gc.collect()
    gc.freeze()


def _skip_code_generation():
    """Stops Triton once it has lowered a kernel to LLVM IR, because the stub driver runs no code.

    All that a launch is checked against, such as its shared memory and tensor maps, is known by
    then. test_cuda_compiled.py takes the kernels through the remaining stages.
    """
    import triton
    from triton.backends.nvidia import compiler

    def make_no_ptx(backend, llvm_ir, metadata, *_):
        [metadata["name"]] = re.findall(r"define .*ptx_kernel .*?@(\w+)", llvm_ir)
        return ""

    # A real GPU must never find these empty binaries.
    triton.knobs.cache.dir = str(Path(triton.knobs.cache.dir, "without-code"))
    triton.knobs.compilation.disable_line_info = True
    compiler.llvm.link_extern_libs = compiler.llvm.optimize_module = lambda *_: None
    compiler.CUDABackend.make_ptx = make_no_ptx
    compiler.CUDABackend.make_cubin = lambda *_: b"no code"


@contextmanager
def waits_forbidden():
    """Makes any wait for the device an error, on a GPU or the stand-in. It is also a decorator."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def without_waits(runner):
    """Forbids waits during the runner's `launch`."""
    runner.launch = waits_forbidden()(runner.launch)
    return runner
