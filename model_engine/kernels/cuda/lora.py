"""Each row times its own adapter, in two kernels: down to the adapter's rank, and up to the outputs.

A decode is a tile with one row, and the inputs are split at fixed places, so no sum depends on the batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_engine.kernels.cuda.attention_metadata import ROWS_PER_TILE, CudaAttentionMetadata
from model_engine.kernels.cuda.launch import await_inputs, launch_options
from model_engine.kernels.cuda.tiles import LORA_TILE
from model_engine.kernels.dense_loras import RANK_STEP, DenseLoraBank

_ROWS = tl.constexpr(ROWS_PER_TILE)
_RANKS = tl.constexpr(RANK_STEP)
_SPLIT_INPUTS = tl.constexpr(1024)  # a few decodes would otherwise leave most multiprocessors idle
_INPUTS = tl.constexpr(LORA_TILE.inputs)
_OUTPUTS = tl.constexpr(LORA_TILE.outputs)


def apply_loras(
    x: Tensor,
    bank: DenseLoraBank,
    attn_metadata: CudaAttentionMetadata,
    result: Tensor,
    paired: bool,
    adds: bool,
) -> None:
    """Writes or adds to the rows of `result` that have an adapter. `paired` interleaves the two projections."""
    _, num_parts, max_rank, inputs = bank.down.shape
    splits = triton.cdiv(inputs, _SPLIT_INPUTS.value)
    groups = attn_metadata.shape.decodes + attn_metadata.shape.tiles
    lowered = x.new_empty(len(x), num_parts, splits, max_rank, dtype=torch.float32)
    shared = (
        attn_metadata.decodes,
        attn_metadata.tiles,
        attn_metadata.lora_slots,
        bank.ranks,
        lowered,
        attn_metadata.shape.decodes,
    )
    sizes = {"PARTS": num_parts, "MAX_RANK": max_rank, "SPLITS": splits, **launch_options()}
    sizes |= {"num_warps": LORA_TILE.warps, "num_stages": LORA_TILE.stages}
    _down_kernel[groups, splits, num_parts * max_rank // RANK_STEP](
        *shared, x, bank.down, INPUTS=inputs, **sizes
    )
    _up_kernel[groups, triton.cdiv(max(bank.outputs), _OUTPUTS.value), num_parts](
        *shared,
        bank.up,
        bank.bounds,
        result,
        WIDTH=result.shape[1],
        PAIRED=paired,
        ADDS=adds,
        **sizes,
    )


@triton.jit
def _own_rows(
    decodes: tl.tensor, tiles: tl.tensor, slots: tl.tensor, num_decodes: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A column of rows, which of them exist, and their slot or -1."""
    group = tl.program_id(0)
    is_decode = group < num_decodes
    tile = tiles + 4 * (group - num_decodes)
    first = tl.maximum(
        tl.load(decodes + 4 * group, mask=is_decode, other=-1),
        tl.load(tile, mask=~is_decode, other=-1),
    )
    count = tl.load(tile + 3, mask=~is_decode, other=1)
    offsets = tl.arange(0, _ROWS)[:, None]
    return (
        first.to(tl.int64) + offsets,
        offsets < count,
        tl.load(slots + first, mask=first >= 0, other=-1).to(tl.int64),
    )


@triton.jit(do_not_specialize=["num_decodes"])
def _down_kernel(
    decodes: tl.tensor,
    tiles: tl.tensor,
    slots: tl.tensor,
    ranks: tl.tensor,
    lowered: tl.tensor,
    num_decodes: tl.tensor,
    x: tl.tensor,
    down: tl.tensor,
    INPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    rows, exists, slot = _own_rows(decodes, tiles, slots, num_decodes)
    split = tl.program_id(1)
    part = tl.program_id(2) * _RANKS // MAX_RANK
    first_rank = tl.program_id(2) * _RANKS % MAX_RANK
    if first_rank < tl.load(ranks + slot * PARTS + part, mask=slot >= 0, other=0):
        own_ranks = first_rank + tl.arange(0, _RANKS)
        sums = tl.zeros([_ROWS, _RANKS], tl.float32)
        weights = down + ((slot * PARTS + part) * MAX_RANK + own_ranks[:, None]) * INPUTS
        for first in range(
            split * _SPLIT_INPUTS, tl.minimum((split + 1) * _SPLIT_INPUTS, INPUTS), _INPUTS
        ):
            inputs = first + tl.arange(0, _INPUTS)[None, :]
            left = tl.load(x + rows * INPUTS + inputs, mask=exists & (inputs < INPUTS), other=0.0)
            right = tl.load(weights + inputs, mask=inputs < INPUTS, other=0.0)
            sums = tl.dot(left, right.T, sums, input_precision="ieee")
        tl.store(
            lowered + ((rows * PARTS + part) * SPLITS + split) * MAX_RANK + own_ranks[None, :],
            sums,
            mask=exists,
        )


@triton.jit(do_not_specialize=["num_decodes"])
def _up_kernel(
    decodes: tl.tensor,
    tiles: tl.tensor,
    slots: tl.tensor,
    ranks: tl.tensor,
    lowered: tl.tensor,
    num_decodes: tl.tensor,
    up: tl.tensor,
    bounds: tl.tensor,
    result: tl.tensor,
    WIDTH: tl.constexpr,
    PAIRED: tl.constexpr,
    ADDS: tl.constexpr,
    PARTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    rows, exists, slot = _own_rows(decodes, tiles, slots, num_decodes)
    part = tl.program_id(2)
    first_output = tl.program_id(1) * _OUTPUTS
    start = tl.load(bounds + part)
    end = tl.load(bounds + part + 1)
    if (slot >= 0) & (start + first_output < end):
        outputs = first_output + tl.arange(0, _OUTPUTS)[None, :]
        sums = tl.zeros([_ROWS, _OUTPUTS], tl.float32)
        for first_rank in range(0, tl.load(ranks + slot * PARTS + part), _RANKS):
            own_ranks = first_rank + tl.arange(0, _RANKS)
            left = tl.zeros([_ROWS, _RANKS], tl.float32)
            for split in range(SPLITS):
                offsets = ((rows * PARTS + part) * SPLITS + split) * MAX_RANK + own_ranks[None, :]
                left += tl.load(lowered + offsets, mask=exists, other=0.0)
            weights = up + (slot * MAX_RANK + own_ranks[:, None]) * WIDTH + start + outputs
            right = tl.load(weights, mask=start + outputs < end, other=0.0)
            sums = tl.dot(left.to(right.dtype), right, sums, input_precision="ieee")
        targets = result + rows * WIDTH + (2 * outputs + part if PAIRED else start + outputs)
        inside = exists & (start + outputs < end)
        if ADDS:
            sums += tl.load(targets, mask=inside, other=0.0).to(tl.float32)
        tl.store(targets, sums, mask=inside)
