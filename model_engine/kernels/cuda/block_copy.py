"""A kernel that gathers scattered KV blocks into a staging buffer, or scatters them back."""

from collections.abc import Sequence

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from model_engine.kernels.upload import upload

_WORDS_PER_PROGRAM = 1024


def copy_blocks(
    pool: Tensor, blocks: Sequence[int] | np.ndarray, staged: Tensor, gathers: bool
) -> None:
    """Copies `blocks` of `pool` to `staged` if `gathers`, and otherwise the other way.

    Both tensors are [layers, blocks, words].

    The binary that start-up loads also serves a resharded link's shorter rows, if they are a
    multiple of 16 words. Loading another while serving would wait behind any posted receive.
    """
    num_layers, num_pool_blocks, num_words = pool.shape
    indices = upload(np.array(blocks, np.int64), pool.device)
    grid = len(blocks), triton.cdiv(num_words, _WORDS_PER_PROGRAM), num_layers
    _copy_kernel[grid](
        pool, indices, staged, num_pool_blocks, num_words, WIDTH=_WORDS_PER_PROGRAM, GATHERS=gathers
    )


@triton.jit(do_not_specialize=["num_pool_blocks"])
def _copy_kernel(
    pool: tl.tensor,
    indices: tl.tensor,
    staged: tl.tensor,
    num_pool_blocks: tl.tensor,
    num_words: tl.tensor,
    WIDTH: tl.constexpr,
    GATHERS: tl.constexpr,
) -> None:
    """Copies `WIDTH` words of one block of one layer."""
    index = tl.program_id(0)
    layer = tl.program_id(2).to(tl.int64)
    words = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    in_pool = pool + (layer * num_pool_blocks + tl.load(indices + index)) * num_words + words
    in_staged = staged + (layer * tl.num_programs(0) + index) * num_words + words
    source, target = (in_pool, in_staged) if GATHERS else (in_staged, in_pool)
    tl.store(target, tl.load(source, mask=words < num_words), mask=words < num_words)
