"""Compiles the Triton kernels for a GPU that need not be there."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from model_engine.kernels.cuda import launch

# This is the most shared memory that one program may use, by compute capability.
SHARED_MEMORY_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}


@contextmanager
def compile_only(capability: int) -> Iterator[list[CompiledKernel]]:
    """Makes each Triton launch compile instead of run, and yields the list of the binaries.

    CPU tensors will do. A binary is specialised as on that GPU, so a real launch then finds it in
    Triton's cache on disk.
    """
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    compiled: list[CompiledKernel] = []

    def launcher(kernel: triton.JITFunction, grid: Any) -> Callable[..., None]:
        return lambda *args, **options: compiled.append(
            kernel.run(*args, grid=grid, warmup=True, **options)
        )

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "__getitem__", launcher),
    ):
        launch.capability.cache_clear()
        try:
            yield compiled
        finally:
            launch.capability.cache_clear()
