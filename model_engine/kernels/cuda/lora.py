"""Batched multi-LoRA: each row times its own adapter, as in Punica's shrink and expand kernels.

The shrink kernel multiplies by A, down to the adapter's rank. The expand kernel multiplies by B, up
to the outputs. Both reuse attention's list of decodes and prefill tiles, since all the rows of one
have the same adapter. A *part* is one of the projections that a matrix fuses, such as Q, K or V.

A decode is a tile with one row, and split-K cuts the inputs at fixed positions, so no sum depends
on the batch.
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
# Without split-K, a few decodes would leave most multiprocessors idle.
_SPLIT_INPUTS = tl.constexpr(1024)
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
    """Computes `x @ A.T @ B.T` for the rows that have an adapter, and leaves the others alone.

    The delta is added to `result` if `adds`, and otherwise overwrites it. With `paired`, the two
    parts' outputs are interleaved, as in a gate-up matrix.
    """
    _, num_parts, max_rank, num_inputs = bank.down.shape
    num_splits = triton.cdiv(num_inputs, _SPLIT_INPUTS.value)
    num_row_groups = attn_metadata.shape.decodes + attn_metadata.shape.tiles
    shrunk = x.new_empty(len(x), num_parts, num_splits, max_rank, dtype=torch.float32)
    shared_args = (
        attn_metadata.decodes,
        attn_metadata.tiles,
        attn_metadata.lora_slots,
        bank.ranks,
        shrunk,
        attn_metadata.shape.decodes,
    )
    options = {
        "PARTS": num_parts,
        "MAX_RANK": max_rank,
        "SPLITS": num_splits,
        "num_warps": LORA_TILE.warps,
        "num_stages": LORA_TILE.stages,
        **launch_options(),
    }
    _shrink_kernel[num_row_groups, num_splits, num_parts * max_rank // RANK_STEP](
        *shared_args, x, bank.down, INPUTS=num_inputs, **options
    )
    _expand_kernel[num_row_groups, triton.cdiv(max(bank.outputs), _OUTPUTS.value), num_parts](
        *shared_args,
        bank.up,
        bank.bounds,
        result,
        WIDTH=result.shape[1],
        PAIRED=paired,
        ADDS=adds,
        **options,
    )


@triton.jit
def _load_program_rows(
    decodes: tl.tensor, tiles: tl.tensor, lora_slots: tl.tensor, num_decodes: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns this program's rows as a column vector, their mask, and their LoRA slot or -1.

    The grid's first axis counts the decodes, and then the prefill tiles.
    """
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
        tl.load(lora_slots + first, mask=first >= 0, other=-1).to(tl.int64),
    )


@triton.jit(do_not_specialize=["num_decodes"])
def _shrink_kernel(
    decodes: tl.tensor,
    tiles: tl.tensor,
    lora_slots: tl.tensor,
    ranks: tl.tensor,
    shrunk: tl.tensor,
    num_decodes: tl.tensor,
    x: tl.tensor,
    down: tl.tensor,
    INPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Stores `x @ A.T` over one split of the inputs, for `_RANKS` ranks of one part."""
    await_inputs(USE_PDL)
    rows, row_mask, slot = _load_program_rows(decodes, tiles, lora_slots, num_decodes)
    split = tl.program_id(1)
    part = tl.program_id(2) * _RANKS // MAX_RANK
    first_rank = tl.program_id(2) * _RANKS % MAX_RANK
    if first_rank < tl.load(ranks + slot * PARTS + part, mask=slot >= 0, other=0):
        rank_indices = first_rank + tl.arange(0, _RANKS)
        acc = tl.zeros([_ROWS, _RANKS], tl.float32)
        weights = down + ((slot * PARTS + part) * MAX_RANK + rank_indices[:, None]) * INPUTS
        for first in range(
            split * _SPLIT_INPUTS, tl.minimum((split + 1) * _SPLIT_INPUTS, INPUTS), _INPUTS
        ):
            inputs = first + tl.arange(0, _INPUTS)[None, :]
            left = tl.load(x + rows * INPUTS + inputs, mask=row_mask & (inputs < INPUTS), other=0.0)
            right = tl.load(weights + inputs, mask=inputs < INPUTS, other=0.0)
            acc = tl.dot(left, right.T, acc, input_precision="ieee")
        tl.store(
            shrunk + ((rows * PARTS + part) * SPLITS + split) * MAX_RANK + rank_indices[None, :],
            acc,
            mask=row_mask,
        )


@triton.jit(do_not_specialize=["num_decodes"])
def _expand_kernel(
    decodes: tl.tensor,
    tiles: tl.tensor,
    lora_slots: tl.tensor,
    ranks: tl.tensor,
    shrunk: tl.tensor,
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
    USE_PDL: tl.constexpr,
) -> None:
    """Sums the splits of `shrunk`, and multiplies by B for one tile of one part's outputs."""
    await_inputs(USE_PDL)
    rows, row_mask, slot = _load_program_rows(decodes, tiles, lora_slots, num_decodes)
    part = tl.program_id(2)
    first_output = tl.program_id(1) * _OUTPUTS
    start = tl.load(bounds + part)
    end = tl.load(bounds + part + 1)
    if (slot >= 0) & (start + first_output < end):
        outputs = first_output + tl.arange(0, _OUTPUTS)[None, :]
        acc = tl.zeros([_ROWS, _OUTPUTS], tl.float32)
        for first_rank in range(0, tl.load(ranks + slot * PARTS + part), _RANKS):
            rank_indices = first_rank + tl.arange(0, _RANKS)
            left = tl.zeros([_ROWS, _RANKS], tl.float32)
            for split in range(SPLITS):
                offsets = ((rows * PARTS + part) * SPLITS + split) * MAX_RANK + rank_indices[
                    None, :
                ]
                left += tl.load(shrunk + offsets, mask=row_mask, other=0.0)
            weights = up + (slot * MAX_RANK + rank_indices[:, None]) * WIDTH + start + outputs
            right = tl.load(weights, mask=start + outputs < end, other=0.0)
            acc = tl.dot(left.to(right.dtype), right, acc, input_precision="ieee")
        targets = result + rows * WIDTH + (2 * outputs + part if PAIRED else start + outputs)
        mask = row_mask & (start + outputs < end)
        if ADDS:
            acc += tl.load(targets, mask=mask, other=0.0).to(tl.float32)
        tl.store(targets, acc, mask=mask)
