"""Picks the back end for a device."""

import torch

from model_engine.kernels.interface import Kernels, as_kernels


def kernels_for(
    device: torch.device, dtype: torch.dtype, deterministic: bool, threads: int
) -> Kernels:
    # Imported here because each back end needs a compiler that the other machine may lack.
    if device.type == "cuda":
        from model_engine.kernels.cuda.backend import CudaKernels

        return as_kernels(CudaKernels(dtype, device, deterministic))
    from model_engine.kernels.cpu.backend import CpuKernels

    return as_kernels(CpuKernels(dtype, threads))
