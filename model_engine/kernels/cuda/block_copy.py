"""Copies scattered blocks of a pool to or from one staging buffer."""

from collections.abc import Sequence

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from model_engine.kernels.upload import upload

_WORDS_PER_PROGRAM = 2048


def copy_blocks(pool: Tensor, blocks: Sequence[int] | np.ndarray, staged: Tensor, gathers: bool) -> None:
    """Both are [layers, blocks, words]."""
    layers, pool_blocks, words = pool.shape
    indices = upload(np.array(blocks, np.int64), pool.device)
    width = min(_WORDS_PER_PROGRAM, triton.next_power_of_2(words))
    _copy_kernel[len(blocks), triton.cdiv(words, width), layers](
        pool, indices, staged, pool_blocks, WORDS=words, WIDTH=width, GATHERS=gathers, num_warps=max(1, width // 256)
    )


@triton.jit(do_not_specialize=["pool_blocks"])
def _copy_kernel(
    pool: tl.tensor,
    indices: tl.tensor,
    staged: tl.tensor,
    pool_blocks: tl.tensor,
    WORDS: tl.constexpr,
    WIDTH: tl.constexpr,
    GATHERS: tl.constexpr,
) -> None:
    index, layer = tl.program_id(0), tl.program_id(2).to(tl.int64)
    words = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    in_pool = pool + (layer * pool_blocks + tl.load(indices + index)) * WORDS + words
    in_staged = staged + (layer * tl.num_programs(0) + index) * WORDS + words
    source, target = (in_pool, in_staged) if GATHERS else (in_staged, in_pool)
    tl.store(target, tl.load(source, mask=words < WORDS), mask=words < WORDS)
