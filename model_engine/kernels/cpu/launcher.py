"""How the CPU's back ends launch kernels: at once, or into the forward pass that is being recorded.

A back end allocates its output, and submits an *operation*: a function from a step's size to a
kernel call. An operation captures the addresses of activations, and never their tensors, so that a
recording can reuse their memory.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from model_engine.kernels.cpu.attention_metadata import StepSize
from model_engine.kernels.cpu.jobs import KernelCall, Program
from model_engine.kernels.cpu.recording import ACTIVE_RECORDING
from model_engine.kernels.cpu.rowwise import make_rowwise_operation
from model_engine.kernels.cpu.thread_pool import ThreadPool


class Launcher:
    """Runs operations on a thread pool, unless a recording is active."""

    def __init__(self, thread_pool: ThreadPool) -> None:
        self._thread_pool = thread_pool

    def submit(
        self, operation: Callable[[StepSize], KernelCall | None], full_size: StepSize
    ) -> None:
        """Adds the operation to the active recording, or else runs it now.

        `full_size` is the size to run it at, which covers all rows of its tensors.
        """
        if recording := ACTIVE_RECORDING.get():
            recording.operations.append(operation)
        elif call := operation(full_size):
            self._thread_pool.run(Program([call]))

    def submit_rowwise(
        self, kernel: Any, args: Any, stored_dtype: torch.dtype | None = None
    ) -> None:
        self.submit(make_rowwise_operation(kernel, args, stored_dtype), StepSize(args.num_rows))


def new_activation(*shape: int) -> Tensor:
    """Allocates a float32 activation, from the active recording's pool if there is one."""
    if recording := ACTIVE_RECORDING.get():
        return recording.activations.empty(*shape)
    return torch.empty(shape, dtype=torch.float32)


def address_of(tensor: Tensor, dtype: torch.dtype = torch.float32) -> int:
    """Returns a tensor's address, and refuses a tensor that a kernel would misread."""
    if tensor.dtype != dtype or not tensor.is_contiguous():
        raise ValueError(f"a CPU kernel needs a contiguous tensor of {dtype}")
    return tensor.data_ptr()


def address_or_null(tensor: Tensor | None) -> int:
    return 0 if tensor is None else address_of(tensor)
