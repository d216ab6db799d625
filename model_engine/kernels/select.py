"""Selects the kernel back end for a device."""

import torch

from model_engine.kernels.interface import Kernels, as_kernels


def select_kernels(
    device: torch.device, dtype: torch.dtype, deterministic: bool, threads: int
) -> Kernels:
    # The imports are here because each back end needs a compiler that the other's machine may lack.
    if device.type == "cuda":
        from model_engine.kernels.cuda.backend import CudaKernels

        return as_kernels(CudaKernels(dtype, device, deterministic))
    from model_engine.kernels.cpu.backend import CpuKernels

    return as_kernels(CpuKernels(dtype, threads))
