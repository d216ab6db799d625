"""The launch options that the kernels share, and programmatic dependent launch (PDL)."""

from functools import cache
from typing import Any

import triton
import triton.language as tl


@cache
def capability() -> int:
    """Returns the current device's compute capability, such as 80 for Ampere or 90 for Hopper.

    It is 0 in Triton's interpreter.
    """
    if triton.knobs.runtime.interpret:
        return 0
    return triton.runtime.driver.active.get_current_target().arch


def launch_options() -> dict[str, Any]:
    """Returns the launch keywords for a kernel that has a `USE_PDL` parameter.

    From Hopper on, PDL starts a kernel while the one before it still runs, so the kernel must begin
    with `await_inputs`.

    The compiler may not fuse a multiply and an add by itself, since it could choose differently in
    two kernels that must give the same bits.
    """
    use_pdl = capability() >= 90
    return {"USE_PDL": use_pdl, "launch_pdl": use_pdl, "enable_fp_fusion": False}


@triton.jit
def await_inputs(USE_PDL: tl.constexpr) -> None:
    """With PDL, waits for the previous kernel to finish, and then lets the next one launch."""
    if USE_PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
