"""Rotary position embedding (RoPE) in place: of one head, and as a kernel of its own."""

from typing import Any, NamedTuple

import numpy as np

from model_engine.kernels.cpu.jit import FloatPtr, jit_helper
from model_engine.kernels.cpu.jobs import Job
from model_engine.kernels.cpu.rowwise import claim_rows


class RotateArgs(NamedTuple):
    """The arguments of the `rotate` kernel."""

    num_rows: int
    x: FloatPtr  # points to the first element that is rotated
    cos_sin: FloatPtr
    rotary_half: int  # how many pairs of a head's elements are rotated
    num_heads: int
    head_size: int
    interleaved: int
    inverse: int


def rotate(args_ptr: Any, job: Job) -> None:
    num_rows, x, cos_sin, half, num_heads, head_size, interleaved, inverse = args_ptr[0]
    for row in claim_rows(job, num_rows):
        for head in range(row * num_heads, (row + 1) * num_heads):
            rotate_head(x + head * head_size, cos_sin + row * 2 * half, half, interleaved, inverse)


@jit_helper
def rotate_head(
    head: FloatPtr, cos_sin: FloatPtr, half: int, interleaved: int, inverse: int
) -> None:
    """Rotates `half` pairs: element i with `half + i`, or if `interleaved`, 2i with 2i + 1."""
    sign = np.float32(-1 if inverse else 1)
    # Each loop has constant strides, so that LLVM vectorises it.
    if interleaved:
        for index in range(half):
            _rotate_pair(head + 2 * index, 1, cos_sin[index], sign * cos_sin[half + index])
    else:
        for index in range(half):
            _rotate_pair(head + index, half, cos_sin[index], sign * cos_sin[half + index])


@jit_helper
def _rotate_pair(pair: FloatPtr, distance: int, cos: np.float32, sin: np.float32) -> None:
    low = pair[0]
    high = pair[distance]
    pair[0] = low * cos - high * sin
    pair[distance] = high * cos + low * sin
