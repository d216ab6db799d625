"""The reduction of a deterministic all-reduce: adds the tensor ranks' parts in rank order."""

import triton
import triton.language as tl
from torch import Tensor

from model_engine.kernels.cuda.launch import await_inputs, launch_options

_ELEMENTS_PER_PROGRAM = 1024


def ordered_sum(parts: Tensor) -> Tensor:
    """Sums a contiguous tensor along its first axis in float32, first to last, and rounds once."""
    total = parts.new_empty(parts.shape[1:])
    _ordered_sum_kernel[(triton.cdiv(total.numel(), _ELEMENTS_PER_PROGRAM),)](
        parts,
        total,
        total.numel(),
        NUM_PARTS=len(parts),
        BLOCK=_ELEMENTS_PER_PROGRAM,
        **launch_options(),
    )
    return total


@triton.jit
def _ordered_sum_kernel(
    parts: tl.tensor,
    total: tl.tensor,
    part_size: tl.tensor,
    NUM_PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    await_inputs(USE_PDL)
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    in_range = offsets < part_size
    pointers = parts + offsets
    # The sum starts from the first part, because starting from zero would lose the sign of -0.
    sums = tl.load(pointers, mask=in_range).to(tl.float32)
    for _ in tl.static_range(1, NUM_PARTS):
        pointers += part_size
        sums += tl.load(pointers, mask=in_range).to(tl.float32)
    tl.store(total + offsets, sums, mask=in_range)
