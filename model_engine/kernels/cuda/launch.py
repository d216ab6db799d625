"""How the kernels are launched."""

from functools import cache
from typing import Any

import triton
import triton.language as tl


@cache
def capability() -> int:
    """Of the current device: 80 for Ampere, 90 for Hopper."""
    return (
        0
        if triton.knobs.runtime.interpret
        else triton.runtime.driver.active.get_current_target().arch
    )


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
