"""The paged attention kernel for bfloat16 dot-product instructions, which multiply pairs of values.

It rounds Q and P to bfloat16, as FlashAttention does. The cache has one layout on every CPU, so a
job copies its keys and values into words, a few at a time.

An instruction's rounding depends on which products it adds up together. So the depth of `P @ V` is
laid out by position, and not by KV slice: a position always has the same place in its segment,
whatever the block size, the chunk or the window. Such a place is called a *column* of P here.

`attention_job.py` says what a job computes, `operands.py` defines *panel*, *segment*, *band* and
*word*, and `kv_slices.py` *KV slice*.
"""

from typing import Any, NamedTuple

import torch
from numba import types

from model_engine.kernels.cpu.amx_tile import configure_tiles
from model_engine.kernels.cpu.attention_job import (
    SLICES_AHEAD,
    AttentionArgs,
    AttentionJob,
    apply_softmax,
    as_slices,
    count_list_floats,
    count_scratch_floats,
    has_work,
    prepare_job,
    write_outputs,
)
from model_engine.kernels.cpu.attention_metadata import slab_stride
from model_engine.kernels.cpu.dot_products import interleave, round_to_pairs
from model_engine.kernels.cpu.jit import (
    BFLOAT16,
    BFLOAT16_PAIR,
    FloatPtr,
    IntPtr,
    StoredPtr,
    jit_helper,
    jit_inlined,
    jit_or_python,
)
from model_engine.kernels.cpu.jobs import Job, KernelCall, claim
from model_engine.kernels.cpu.kv_slices import KvRange
from model_engine.kernels.cpu.left_operand import pack_pairs
from model_engine.kernels.cpu.machine import LANES
from model_engine.kernels.cpu.operands import (
    BAND_ROWS,
    PANEL_STRIDE,
    BandedMatrix,
    MatrixSlice,
    SlicePtr,
    StoredMatrix,
    banded_size,
    ceil_div,
    from_panel,
    row_pointer,
)
from model_engine.kernels.cpu.pointers import make_pointer_cast, prefetch
from model_engine.kernels.cpu.tile import make_band_matmul
from model_engine.kernels.cpu.vectors import load, splat, store

_SEGMENT_VALUES = 2 * LANES  # the depth of one segment
_SEGMENT_WORDS = LANES * LANES  # the size of one segment of one panel
# A pass copies 128 tokens' keys or values, which stay in the L1 cache while every row uses them.
_KEY_SLICES_PER_PASS = 8
_VALUE_SEGMENTS_PER_PASS = 4
_NO_TOKEN = -1

_multiply_band = make_band_matmul(may_read_before=False)
_as_words = make_pointer_cast(BFLOAT16_PAIR)
_as_bfloat16 = make_pointer_cast(BFLOAT16)
_as_integers = make_pointer_cast(types.int64)


class PairedScratch(NamedTuple):
    """The scratch memory that a job needs beyond that of `prepare_job`."""

    queries: BandedMatrix  # in words
    weights: BandedMatrix  # P, in words
    copy: FloatPtr  # one pass's keys or values, in words
    zeros: StoredPtr  # LANES of them, which stand in for a key's padding or a missing token
    lists: SlicePtr  # the panels and segments of `copy`
    weight_row: FloatPtr  # one row of P by column, in float32
    value_offsets: IntPtr  # for each column, where its token's values are in the cache
    slice_columns: IntPtr  # for each KV slice, the column of its first token


class ScratchSizes(NamedTuple):
    """How many floats each field of `PairedScratch` takes."""

    queries: int
    weights: int
    copy: int
    zeros: int
    lists: int
    weight_row: int
    value_offsets: int
    slice_columns: int


def make_call(args: AttentionArgs, max_context_len: int, kv_dtype: torch.dtype) -> KernelCall:
    """Returns a call with a job for each KV head and query tile."""
    num_rows = args.tokens_per_job * args.num_query_heads // args.num_kv_heads
    num_segments = ceil_div(max_context_len, _SEGMENT_VALUES)
    sizes = _size_scratch(num_rows, args.head_size, num_segments)
    scratch_floats = count_scratch_floats(args, max_context_len) + sum(sizes)
    num_jobs = args.num_kv_heads * args.num_tiles
    return KernelCall(_attend_in_pairs, args, num_jobs, scratch_floats, kv_dtype)


@jit_or_python
def _size_scratch(num_rows: int, head_size: int, num_segments: int) -> ScratchSizes:
    """`num_segments` is the depth of `P @ V`."""
    num_head_segments = ceil_div(head_size, _SEGMENT_VALUES)
    num_columns = num_segments * _SEGMENT_VALUES
    return ScratchSizes(
        queries=banded_size(num_rows, num_head_segments),
        weights=banded_size(num_rows, num_segments),
        copy=_KEY_SLICES_PER_PASS * num_head_segments * _SEGMENT_WORDS,  # values take no more
        zeros=LANES,
        lists=count_list_floats(_KEY_SLICES_PER_PASS + 2 * num_head_segments),
        weight_row=num_columns + LANES,
        value_offsets=2 * num_columns,
        slice_columns=2 * num_columns,  # every slice has a column of its own
    )


def _attend_in_pairs(args_ptr: Any, job: Job) -> None:
    """Computes one job: the attention of a few tokens, for the query heads of one KV head."""
    args = args_ptr[0]
    if not has_work(args, job.number):
        claim(job)
        return
    work = prepare_job(args, job)
    scratch = _lay_out_scratch(args, work)
    configure_tiles(_as_words(scratch.copy))
    _pack_queries(work, scratch)
    _multiply_by_keys(args, work, scratch)
    apply_softmax(args, work)
    _assign_columns(args, work, scratch)
    _pack_weights(work, scratch)
    _multiply_by_values(args, work, scratch)
    if claim(job):
        write_outputs(args, work)


@jit_inlined
def _lay_out_scratch(args: AttentionArgs, work: AttentionJob) -> PairedScratch:
    num_columns = work.kv_range.end - _count_skipped_positions(work.kv_range)
    num_segments = ceil_div(num_columns, _SEGMENT_VALUES)
    sizes = _size_scratch(work.num_rows, args.head_size, num_segments)
    weights = work.scratch_end + sizes.queries
    copy = weights + sizes.weights
    zeros = copy + sizes.copy
    lists = zeros + sizes.zeros
    weight_row = lists + sizes.lists
    value_offsets = weight_row + sizes.weight_row
    store(zeros, splat(0))
    return PairedScratch(
        queries=BandedMatrix(work.scratch_end, ceil_div(args.head_size, _SEGMENT_VALUES)),
        weights=BandedMatrix(weights, num_segments),
        copy=copy,
        zeros=_as_bfloat16(zeros),
        lists=as_slices(lists),
        weight_row=weight_row,
        value_offsets=_as_integers(value_offsets),
        slice_columns=_as_integers(value_offsets + sizes.value_offsets),
    )


@jit_helper
def _count_skipped_positions(kv_range: KvRange) -> int:
    """Returns how many positions have no column: the whole segments of the gap after the sinks."""
    num_segments = kv_range.start // _SEGMENT_VALUES - ceil_div(kv_range.num_sinks, _SEGMENT_VALUES)
    return max(num_segments, 0) * _SEGMENT_VALUES


@jit_inlined
def _pack_queries(work: AttentionJob, scratch: PairedScratch) -> None:
    """Rounds the job's queries to words, two panels at a time."""
    for row in range(work.num_rows):
        source = row_pointer(work.queries, row)
        target = row_pointer(scratch.queries, row)
        for panel in range(0, work.queries.num_panels, 2):
            low = load(source + panel * PANEL_STRIDE)
            has_next = panel + 1 < work.queries.num_panels
            high = load(source + (panel + 1) * PANEL_STRIDE) if has_next else splat(0)
            store(target + panel // 2 * PANEL_STRIDE, round_to_pairs(low, high))


@jit_inlined
def _multiply_by_keys(args: AttentionArgs, work: AttentionJob, scratch: PairedScratch) -> None:
    """Computes `scores = Q @ K.T`."""
    num_kv_slices = work.scores.num_panels
    num_segments = scratch.queries.num_panels
    stride = slab_stride(args.block_size)
    for first in range(0, num_kv_slices, _KEY_SLICES_PER_PASS):
        num_panels = min(_KEY_SLICES_PER_PASS, num_kv_slices - first)
        for panel in range(num_panels):
            source = args.cache + work.key_panels[first + panel].offset
            later = args.cache + work.key_panels[first + panel + SLICES_AHEAD].offset
            target = scratch.copy + panel * num_segments * _SEGMENT_WORDS
            for k in range(0, num_segments * _SEGMENT_VALUES, 2):
                prefetch(later + k * stride)
                even = source + k * stride if k < args.head_size else scratch.zeros
                odd = source + (k + 1) * stride if k + 1 < args.head_size else scratch.zeros
                store(target + k // 2 * LANES, interleave(even, odd))
        keys = _describe_copy(scratch, num_panels, num_segments)
        scores = from_panel(work.scores, first)
        for band in range(ceil_div(work.num_rows, BAND_ROWS)):
            _multiply_band(
                scratch.queries, keys, scores, band, work.num_rows, accumulate=False, scales=None
            )


@jit_inlined
def _assign_columns(args: AttentionArgs, work: AttentionJob, scratch: PairedScratch) -> None:
    """Fills `slice_columns` and `value_offsets`, and gives columns with no token no weight."""
    for column in range(scratch.weights.num_panels * _SEGMENT_VALUES):
        scratch.value_offsets[column] = _NO_TOKEN
        scratch.weight_row[column] = 0
    stride = slab_stride(args.head_size)
    after_gap = work.kv_range.start - _count_skipped_positions(work.kv_range)
    column = 0
    for index in range(work.scores.num_panels):
        column = after_gap if column == work.kv_range.num_sinks else column
        scratch.slice_columns[index] = column
        offset, length = work.value_segments[index]
        for token in range(length):
            scratch.value_offsets[column + token] = offset + token * stride
        column = column + length


@jit_inlined
def _pack_weights(work: AttentionJob, scratch: PairedScratch) -> None:
    """Moves each row of P from its panels to its columns, and rounds it to words."""
    num_columns = scratch.weights.num_panels * _SEGMENT_VALUES
    for row in range(work.num_rows):
        source = row_pointer(work.scores, row)
        # A short slice's other lanes are zeros, and the next slice overwrites them.
        for index in range(work.scores.num_panels):
            panel = load(source + index * PANEL_STRIDE)
            store(scratch.weight_row + scratch.slice_columns[index], panel)
        pack_pairs(scratch.weight_row, num_columns, row_pointer(scratch.weights, row))


@jit_inlined
def _multiply_by_values(args: AttentionArgs, work: AttentionJob, scratch: PairedScratch) -> None:
    """Computes `outputs = P @ V`."""
    all_segments = scratch.weights.num_panels
    last_column = all_segments * _SEGMENT_VALUES - 1
    num_panels = work.outputs.num_panels
    for first in range(0, all_segments, _VALUE_SEGMENTS_PER_PASS):
        num_segments = min(_VALUE_SEGMENTS_PER_PASS, all_segments - first)
        for pair in range(num_segments * LANES):
            column = first * _SEGMENT_VALUES + 2 * pair
            even_offset = scratch.value_offsets[column]
            odd_offset = scratch.value_offsets[column + 1]
            later_offset = scratch.value_offsets[min(column + SLICES_AHEAD * LANES, last_column)]
            for panel in range(num_panels):
                source = args.cache + work.value_panels[panel].offset
                prefetch(source + later_offset)
                even = scratch.zeros if even_offset == _NO_TOKEN else source + even_offset
                odd = scratch.zeros if odd_offset == _NO_TOKEN else source + odd_offset
                target = scratch.copy + (panel * num_segments * _SEGMENT_WORDS + pair * LANES)
                store(target, interleave(even, odd))
        values = _describe_copy(scratch, num_panels, num_segments)
        weights = from_panel(scratch.weights, first)
        for band in range(ceil_div(work.num_rows, BAND_ROWS)):
            _multiply_band(
                weights,
                values,
                work.outputs,
                band,
                work.num_rows,
                accumulate=first > 0,
                scales=None,
            )


@jit_helper
def _describe_copy(scratch: PairedScratch, num_panels: int, num_segments: int) -> StoredMatrix:
    """Returns `scratch.copy` as a right operand of [panels, segments, LANES words, LANES]."""
    panels = scratch.lists
    segments = panels + num_panels
    for panel in range(num_panels):
        panels[panel] = MatrixSlice(panel * num_segments * _SEGMENT_WORDS, LANES)
    for segment in range(num_segments):
        segments[segment] = MatrixSlice(segment * _SEGMENT_WORDS, LANES)
    return StoredMatrix(
        data=_as_words(scratch.copy),
        stride=LANES,
        panels=panels,
        num_panels=num_panels,
        segments=segments,
        num_segments=num_segments,
        panels_ahead=0,
        segments_ahead=0,
    )
