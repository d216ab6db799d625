"""How the kernels are launched, and how host data reaches them without a wait."""

from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor


@cache
def capability() -> int:
    """Of the current device: 80 for Ampere, 90 for Hopper."""
    return 0 if triton.knobs.runtime.interpret else triton.runtime.driver.active.get_current_target().arch


def launch_options() -> dict[str, Any]:
    """From Hopper on, a kernel is launched while the one before it still runs, and must begin with `await_inputs`.

    The compiler may not fuse a multiply and an add by itself, since it could choose differently in two kernels.
    """
    early = capability() >= 90
    return {"EARLY": early, "launch_pdl": early, "enable_fp_fusion": False}


@triton.jit
def await_inputs(EARLY: tl.constexpr) -> None:
    if EARLY:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


def upload(array: np.ndarray, device: torch.device, into: Tensor | None = None) -> Tensor:
    """Through pinned memory, because a copy from any other may wait for the stream."""
    host = torch.from_numpy(array)
    target = torch.empty_like(host, device=device) if into is None else into[: len(host)]
    return target.copy_(host.pin_memory() if target.is_cuda else host, non_blocking=True)
