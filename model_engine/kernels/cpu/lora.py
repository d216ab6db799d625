"""The multi-LoRA kernel, which computes each row's delta, `x @ A.T @ B.T`, with its own adapter.

A job takes one query tile, whose rows share an adapter. It does both of Punica's steps: *shrink* to
the adapter's rank, and *expand* to the outputs. The linear kernel then adds the deltas.
`operands.py` defines *panel*, *segment* and *band*.
"""

from typing import Any, NamedTuple

from model_engine.kernels.cpu.attention_metadata import (
    TOKENS_PER_TILE,
    CpuAttentionMetadata,
    QueryTile,
    QueryTilePtr,
)
from model_engine.kernels.cpu.jit import FloatPtr, IntPtr, jit_helper
from model_engine.kernels.cpu.jobs import Job, KernelCall, claim
from model_engine.kernels.cpu.left_operand import pack_floats
from model_engine.kernels.cpu.lora_bank import LoraMatrixPtr, PackedLoras
from model_engine.kernels.cpu.machine import LANES
from model_engine.kernels.cpu.operands import (
    BAND_ROWS,
    PANEL_STRIDE,
    BandedMatrix,
    banded_size,
    ceil_div,
    from_panel,
    row_pointer,
)
from model_engine.kernels.cpu.tile import make_band_matmul
from model_engine.kernels.cpu.vectors import load, store_up_to

_multiply_band = make_band_matmul(may_read_before=False)


class LoraArgs(NamedTuple):
    """The arguments of the LoRA kernel."""

    x: FloatPtr
    deltas: FloatPtr  # the output, in which a row that has no adapter is not written
    tiles: QueryTilePtr
    lora_slots: IntPtr  # for each row
    matrices: LoraMatrixPtr  # [slots, 1 + num_projections]
    num_projections: int
    inputs: int
    outputs: int  # of all projections together
    num_rank_panels: int
    num_output_panels: int


def make_lora_call(
    num_tiles: int, x: int, deltas: int, bank: PackedLoras, attn_metadata: CpuAttentionMetadata
) -> KernelCall:
    """Returns a call with a job for each query tile. `x` and `deltas` are addresses."""
    args = LoraArgs(
        x=x,
        deltas=deltas,
        tiles=attn_metadata.tiles.ctypes.data,
        lora_slots=attn_metadata.lora_slots.ctypes.data,
        matrices=bank.matrices.ctypes.data,
        num_projections=len(bank.outputs),
        inputs=bank.inputs,
        outputs=sum(bank.outputs),
        num_rank_panels=bank.max_rank_panels,
        num_output_panels=sum(ceil_div(outputs, LANES) for outputs in bank.outputs),
    )
    num_panels = ceil_div(bank.inputs, LANES) + args.num_rank_panels + args.num_output_panels
    scratch_floats = banded_size(TOKENS_PER_TILE, num_panels)
    return KernelCall(_lora, args, num_tiles, scratch_floats, bank.dtype)


def _lora(args_ptr: Any, job: Job) -> None:
    """Computes one job: the deltas of one query tile, if it has an adapter."""
    args = args_ptr[0]
    tile = args.tiles[job.number]
    num_rows = tile.num_tokens
    slot = args.lora_slots[tile.first_row]
    if slot < 0:
        claim(job)
        return
    matrices = args.matrices + slot * (1 + args.num_projections)
    x = BandedMatrix(job.scratch, ceil_div(args.inputs, LANES))
    shrunk = BandedMatrix(x.data + banded_size(num_rows, x.num_panels), args.num_rank_panels)
    shrunk_end = shrunk.data + banded_size(num_rows, args.num_rank_panels)
    expanded = BandedMatrix(shrunk_end, args.num_output_panels)
    for row in range(num_rows):
        source = args.x + (tile.first_row + row) * args.inputs
        pack_floats(source, args.inputs, row_pointer(x, row))
    # The first pass multiplies by A, and each later one by a projection's B. They share one loop so
    # that the micro-kernel is compiled only once.
    left = x
    out = shrunk
    for index in range(1 + args.num_projections):
        matrix = matrices[index].matrix
        for band in range(ceil_div(num_rows, BAND_ROWS)):
            _multiply_band(left, matrix, out, band, num_rows, accumulate=False, scales=None)
        if index:
            left = from_panel(left, matrix.num_segments)
            out = from_panel(out, ceil_div(matrices[index].outputs, LANES))
        else:
            left = shrunk
            out = expanded
    if claim(job):
        _write_deltas(args, tile, matrices + 1, expanded)


@jit_helper
def _write_deltas(
    args: LoraArgs, tile: QueryTile, lora_b: LoraMatrixPtr, expanded: BandedMatrix
) -> None:
    """Unpacks `expanded` into the tile's rows of `deltas`. A projection with no B gets zeros."""
    for row in range(tile.num_tokens):
        source = row_pointer(expanded, row)
        target = args.deltas + (tile.first_row + row) * args.outputs
        for projection in range(args.num_projections):
            outputs = lora_b[projection].outputs
            if lora_b[projection].matrix.num_panels:
                for column in range(0, outputs, LANES):
                    deltas = load(source + column // LANES * PANEL_STRIDE)
                    store_up_to(target + column, outputs - column, deltas)
            else:
                for column in range(outputs):
                    target[column] = 0
            source = source + ceil_div(outputs, LANES) * PANEL_STRIDE
            target = target + outputs
