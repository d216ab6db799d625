"""Each tile of rows times its own adapter: down to the adapter's rank, and up to the outputs."""

from typing import Any, NamedTuple

from model_engine.kernels.cpu.attention_metadata import (
    TOKENS_PER_TILE,
    CpuAttentionMetadata,
    QueryTile,
    QueryTilePtr,
)
from model_engine.kernels.cpu.jit import FloatPtr, IntPtr, jit_helper
from model_engine.kernels.cpu.jobs import Job, KernelCall, claim
from model_engine.kernels.cpu.lora_bank import LoraMatrixPtr, PackedLoras
from model_engine.kernels.cpu.machine import LANES
from model_engine.kernels.cpu.operands import (
    BAND_ROWS,
    PANEL_STRIDE,
    BandedMatrix,
    banded_size,
    ceil_div,
    from_panel,
    pack_bands,
    row_pointer,
)
from model_engine.kernels.cpu.tile import make_band_matmul
from model_engine.kernels.cpu.vectors import load, store_up_to

_multiply_band = make_band_matmul(may_read_before=False)


class LoraArgs(NamedTuple):
    x: FloatPtr
    deltas: FloatPtr  # its rows that have no adapter are not written
    tiles: QueryTilePtr
    slots: IntPtr
    factors: LoraMatrixPtr
    num_parts: int
    inputs: int
    outputs: int
    rank_panels: int
    output_panels: int


def make_lora_call(
    num_tiles: int, x: int, deltas: int, bank: PackedLoras, attn_metadata: CpuAttentionMetadata
) -> KernelCall:
    places = (
        x,
        deltas,
        attn_metadata.tiles.ctypes.data,
        attn_metadata.lora_slots.ctypes.data,
        bank.factors.ctypes.data,
    )
    panels = bank.max_rank_panels, sum(ceil_div(outputs, LANES) for outputs in bank.outputs)
    arguments = LoraArgs(*places, len(bank.outputs), bank.inputs, sum(bank.outputs), *panels)
    scratch_floats = banded_size(TOKENS_PER_TILE, ceil_div(bank.inputs, LANES) + sum(panels))
    return KernelCall(_adapt, arguments, num_tiles, scratch_floats, bank.dtype)


def _adapt(arguments: Any, job: Job) -> None:
    call = arguments[0]
    tile = call.tiles[job.number]
    rows = tile.num_tokens
    slot = call.slots[tile.first_row]
    if slot < 0:
        claim(job)
        return
    factors = call.factors + slot * (1 + call.num_parts)
    x = BandedMatrix(job.scratch, ceil_div(call.inputs, LANES))
    lowered = BandedMatrix(x.data + banded_size(rows, x.num_panels), call.rank_panels)
    raised = BandedMatrix(lowered.data + banded_size(rows, call.rank_panels), call.output_panels)
    pack_bands(call.x + tile.first_row * call.inputs, rows, call.inputs, x)
    left = x
    out = lowered
    for index in range(1 + call.num_parts):  # one loop, so that the tiles are compiled once
        matrix = factors[index].matrix
        for band in range(ceil_div(rows, BAND_ROWS)):
            _multiply_band(left, matrix, out, band, rows, False, None)
        if index:
            left = from_panel(left, matrix.num_segments)
            out = from_panel(out, ceil_div(factors[index].outputs, LANES))
        else:
            left = lowered
            out = raised
    if claim(job):
        _write_deltas(call, tile, factors + 1, raised)


@jit_helper
def _write_deltas(
    call: LoraArgs, tile: QueryTile, parts: LoraMatrixPtr, raised: BandedMatrix
) -> None:
    for row in range(tile.num_tokens):
        source = row_pointer(raised, row)
        target = call.deltas + (tile.first_row + row) * call.outputs
        for part in range(call.num_parts):
            outputs = parts[part].outputs
            if parts[part].matrix.num_panels:
                for column in range(0, outputs, LANES):
                    store_up_to(
                        target + column,
                        outputs - column,
                        load(source + column // LANES * PANEL_STRIDE),
                    )
            else:
                for column in range(outputs):
                    target[column] = 0
            source = source + ceil_div(outputs, LANES) * PANEL_STRIDE
            target = target + outputs
