"""Each tile of rows times its own adapter: down to the adapter's rank, and up to the outputs."""

from typing import Any, NamedTuple

from model_engine.kernels.cpu.attention_metadata import (
    TOKENS_PER_TILE,
    CpuAttentionMetadata,
    QueryTile,
    QueryTiles,
)
from model_engine.kernels.cpu.jit import Floats, Integers, helper
from model_engine.kernels.cpu.jobs import Job, KernelCall, claim
from model_engine.kernels.cpu.lora_bank import Factors, PackedLoras
from model_engine.kernels.cpu.machine import LANES
from model_engine.kernels.cpu.operands import (
    BAND_ROWS,
    STRIP_STRIDE,
    Banded,
    banded_size,
    ceil_div,
    copy_to_bands,
    from_strip,
    row_of,
)
from model_engine.kernels.cpu.tile import multiplier
from model_engine.kernels.cpu.vectors import load, store_up_to

_multiply_band = multiplier(may_read_before=False)


class LoraArgs(NamedTuple):
    x: Floats
    deltas: Floats  # its rows that have no adapter are not written
    tiles: QueryTiles
    slots: Integers
    factors: Factors
    num_parts: int
    inputs: int
    outputs: int
    rank_strips: int
    output_strips: int


def lora_call(
    num_tiles: int, x: int, deltas: int, bank: PackedLoras, attn_metadata: CpuAttentionMetadata
) -> KernelCall:
    places = (
        x,
        deltas,
        attn_metadata.tiles.ctypes.data,
        attn_metadata.lora_slots.ctypes.data,
        bank.factors.ctypes.data,
    )
    strips = bank.most_rank_strips, sum(ceil_div(outputs, LANES) for outputs in bank.outputs)
    arguments = LoraArgs(*places, len(bank.outputs), bank.inputs, sum(bank.outputs), *strips)
    scratch_floats = banded_size(TOKENS_PER_TILE, ceil_div(bank.inputs, LANES) + sum(strips))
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
    x = Banded(job.scratch, ceil_div(call.inputs, LANES))
    lowered = Banded(x.data + banded_size(rows, x.num_strips), call.rank_strips)
    raised = Banded(lowered.data + banded_size(rows, call.rank_strips), call.output_strips)
    copy_to_bands(call.x + tile.first_row * call.inputs, rows, call.inputs, x)
    left = x
    out = lowered
    for index in range(1 + call.num_parts):  # one loop, so that the tiles are compiled once
        matrix = factors[index].matrix
        for band in range(ceil_div(rows, BAND_ROWS)):
            _multiply_band(left, matrix, out, band, rows, False, None)
        if index:
            left = from_strip(left, matrix.num_segments)
            out = from_strip(out, ceil_div(factors[index].outputs, LANES))
        else:
            left = lowered
            out = raised
    if claim(job):
        _write_deltas(call, tile, factors + 1, raised)


@helper
def _write_deltas(call: LoraArgs, tile: QueryTile, parts: Factors, raised: Banded) -> None:
    for row in range(tile.num_tokens):
        source = row_of(raised, row)
        target = call.deltas + (tile.first_row + row) * call.outputs
        for part in range(call.num_parts):
            outputs = parts[part].outputs
            if parts[part].matrix.num_strips:
                for column in range(0, outputs, LANES):
                    store_up_to(
                        target + column,
                        outputs - column,
                        load(source + column // LANES * STRIP_STRIDE),
                    )
            else:
                for column in range(outputs):
                    target[column] = 0
            source = source + ceil_div(outputs, LANES) * STRIP_STRIDE
            target = target + outputs
