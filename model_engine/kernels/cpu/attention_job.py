"""What the two attention kernels share: a job's rows, keys and scratch memory, and its softmax.

A job takes one query tile and one KV head, and computes `Q @ K.T`, the softmax and `P @ V` in turn.
It keeps whole rows of scores, so there is no online softmax. A row of those matmuls is one token's
query for one of the query heads that share the KV head (its GQA group).

Where that gives a tile too few rows, a job also computes the next tiles of its span, and their own
jobs do nothing. `operands.py` defines *panel*, *segment* and *band*, and `kv_slices.py` *KV slice*.
"""

from typing import NamedTuple

from model_engine.kernels.cpu.attention_metadata import (
    TOKENS_PER_TILE,
    QueryTile,
    QueryTilePtr,
    slab_offset,
)
from model_engine.kernels.cpu.jit import FloatPtr, StoredPtr, jit_helper, jit_inlined, jit_or_python
from model_engine.kernels.cpu.jobs import Job
from model_engine.kernels.cpu.kv_slices import (
    KvHeadBlocks,
    KvRange,
    count_kv_slices,
    key_slab_offset,
    list_kv_slices,
    max_kv_slices,
)
from model_engine.kernels.cpu.machine import LANES
from model_engine.kernels.cpu.operands import (
    PANEL_STRIDE,
    BandedMatrix,
    MatrixSlice,
    SlicePtr,
    banded_size,
    ceil_div,
    row_pointer,
)
from model_engine.kernels.cpu.pointers import make_pointer_cast
from model_engine.kernels.cpu.softmax import (
    VisibleRange,
    add_learned_sink,
    add_position_bias,
    exponentiate,
    soft_cap,
)
from model_engine.kernels.cpu.vectors import (
    LOG2_E,
    lane_sum,
    load,
    load_up_to,
    splat,
    store,
    store_up_to,
)

SLICES_AHEAD = 4  # the prefetch distance
_FLOATS_PER_SLICE = 4  # the size of a MatrixSlice in scratch memory

as_slices = make_pointer_cast(MatrixSlice)


class AttentionArgs(NamedTuple):
    """The arguments of an attention kernel."""

    qkv: FloatPtr
    cache: StoredPtr
    out: FloatPtr
    tiles: QueryTilePtr
    num_tiles: int
    tokens_per_job: int  # a multiple of TOKENS_PER_TILE
    num_qkv_heads: int  # all the heads in a row of `qkv`
    num_query_heads: int
    num_kv_heads: int
    block_size: int
    head_size: int
    sees_encoded: int  # 1 for `attend_encoded`, 0 for causal attention
    window_size: int
    num_sinks: int  # the window's
    chunk_size: int
    scale: float
    softcap: float  # 0 for none
    bias: FloatPtr  # the relative position bias, [query heads, bias_width]
    bias_width: int  # 0 for no bias
    learned_sinks: FloatPtr  # [query heads]
    has_learned_sinks: int


class AttentionJob(NamedTuple):
    """One job's tokens and keys, and the matrices and lists in its scratch memory."""

    tile: QueryTile
    kv_head: int
    num_tokens: int
    num_rows: int
    kv_range: KvRange
    queries: BandedMatrix
    outputs: BandedMatrix
    scores: BandedMatrix  # has a panel for each KV slice
    exp_sums: FloatPtr  # for each row, LANES parts of the softmax's denominator
    key_segments: SlicePtr
    value_panels: SlicePtr
    key_panels: SlicePtr
    value_segments: SlicePtr
    scratch_end: FloatPtr


def choose_tokens_per_job(group_size: int, target_rows: int) -> int:
    """Returns how many tokens a job takes, if `group_size` query heads share each KV head."""
    return TOKENS_PER_TILE * max(target_rows // (TOKENS_PER_TILE * group_size), 1)


def count_scratch_floats(args: AttentionArgs, max_context_len: int) -> int:
    """Returns the most scratch memory that `prepare_job` takes."""
    num_rows = args.tokens_per_job * args.num_query_heads // args.num_kv_heads
    num_head_slices = ceil_div(args.head_size, LANES)
    num_kv_slices = max_kv_slices(max_context_len, args.block_size)
    matrix_floats = banded_size(num_rows, 2 * num_head_slices + num_kv_slices)
    num_listed = 2 * num_head_slices + 2 * num_kv_slices + SLICES_AHEAD
    return matrix_floats + num_rows * LANES + count_list_floats(num_listed)


@jit_or_python
def count_list_floats(num_slices: int) -> int:
    """Returns the size of a list of `MatrixSlice`, rounded up to whole cache lines."""
    return ceil_div(num_slices * _FLOATS_PER_SLICE, LANES) * LANES


@jit_helper
def has_work(args: AttentionArgs, job_number: int) -> bool:
    """Returns False if an earlier tile's job computes this job's tile."""
    tile = args.tiles[job_number % args.num_tiles]
    return (tile.first_position - tile.span_start) % args.tokens_per_job == 0


@jit_inlined
def prepare_job(args: AttentionArgs, job: Job) -> AttentionJob:
    """Lays out the job's scratch memory, lists its KV slices, and packs its queries."""
    head_blocks, tile = _locate_job(args, job.number)
    num_tokens = min(args.tokens_per_job, tile.span_end - tile.first_position)
    num_rows = num_tokens * (args.num_query_heads // args.num_kv_heads)
    num_head_slices = ceil_div(args.head_size, LANES)
    kv_range = _find_kv_range(args, tile, num_tokens)
    num_kv_slices = count_kv_slices(kv_range, args.block_size)

    queries = BandedMatrix(job.scratch, num_head_slices)
    outputs = BandedMatrix(queries.data + banded_size(num_rows, num_head_slices), num_head_slices)
    scores = BandedMatrix(outputs.data + banded_size(num_rows, num_head_slices), num_kv_slices)
    exp_sums = scores.data + banded_size(num_rows, num_kv_slices)
    lists = exp_sums + num_rows * LANES
    key_segments = as_slices(lists)
    value_panels = key_segments + num_head_slices
    # These lists adjoin, so that prefetching runs on from keys to values to the next job's keys.
    key_panels = value_panels + num_head_slices
    value_segments = key_panels + num_kv_slices
    num_listed = 2 * num_head_slices + 2 * num_kv_slices + SLICES_AHEAD

    _list_head_slices(args, key_segments, value_panels)
    list_kv_slices(kv_range, head_blocks, key_panels, value_segments)
    _list_next_keys(args, job.number, value_segments + num_kv_slices)
    _pack_queries(args, tile.first_row, num_tokens, head_blocks.kv_head, queries)
    return AttentionJob(
        tile=tile,
        kv_head=head_blocks.kv_head,
        num_tokens=num_tokens,
        num_rows=num_rows,
        kv_range=kv_range,
        queries=queries,
        outputs=outputs,
        scores=scores,
        exp_sums=exp_sums,
        key_segments=key_segments,
        value_panels=value_panels,
        key_panels=key_panels,
        value_segments=value_segments,
        scratch_end=lists + count_list_floats(num_listed),
    )


@jit_inlined
def apply_softmax(args: AttentionArgs, work: AttentionJob) -> None:
    """Turns the scores into P, the softmax's numerators. `write_outputs` divides by their sum."""
    group_size = args.num_query_heads // args.num_kv_heads
    num_panels = work.scores.num_panels
    for token in range(work.num_tokens):
        position = work.tile.first_position + token
        visible = _find_visible_range(args, work.kv_range, position)
        for head in range(group_size):
            row = token * group_size + head
            query_head = work.kv_head * group_size + head
            scores = row_pointer(work.scores, row)
            if args.softcap:
                soft_cap(scores, num_panels, args.softcap)
            if args.bias_width:
                add_position_bias(
                    scores=scores,
                    panels=work.key_panels,
                    num_panels=num_panels,
                    visible=visible,
                    bias=args.bias + query_head * args.bias_width,
                    width=args.bias_width,
                    query_position=position,
                )
            exp_sums = work.exp_sums + row * LANES
            max_score = exponentiate(scores, work.key_panels, num_panels, visible, exp_sums)
            if args.has_learned_sinks:
                add_learned_sink(exp_sums, args.learned_sinks[query_head], max_score)


@jit_helper
def _locate_job(args: AttentionArgs, job_number: int) -> tuple[KvHeadBlocks, QueryTile]:
    """Returns a job's KV head and query tile. The jobs of one KV head are consecutive."""
    tile = args.tiles[job_number % args.num_tiles]
    head_blocks = KvHeadBlocks(
        block_table=tile.block_table,
        kv_head=job_number // args.num_tiles,
        num_kv_heads=args.num_kv_heads,
        block_size=args.block_size,
        head_size=args.head_size,
    )
    return head_blocks, tile


@jit_helper
def _find_kv_range(args: AttentionArgs, tile: QueryTile, num_tokens: int) -> KvRange:
    """Returns the positions that any of the job's tokens attends to."""
    tree_slots = tile.block_table + -tile.span_end
    if args.sees_encoded:
        return KvRange(0, 0, tile.num_encoded, tile.num_encoded, tree_slots)
    start = _first_visible(args, tile)
    end = tile.first_position + num_tokens
    # If the window reaches the sinks, there is no gap, and the range starts at position 0.
    num_sinks, start = (args.num_sinks, start) if args.num_sinks < start else (0, 0)
    return KvRange(num_sinks, start, end, tile.tree_slots_start, tree_slots)


@jit_helper
def _first_visible(args: AttentionArgs, tile: QueryTile) -> int:
    """Returns the first position that the tile's first token attends to, apart from the sinks."""
    if args.sees_encoded:
        return 0
    return max(tile.num_encoded, _window_start(args, tile.first_position))


@jit_helper
def _window_start(args: AttentionArgs, position: int) -> int:
    """Returns the first position in both the window and the chunk of the query at `position`."""
    return max(position + 1 - args.window_size, position - position % args.chunk_size)


@jit_helper
def _find_visible_range(args: AttentionArgs, kv_range: KvRange, position: int) -> VisibleRange:
    """Returns the mask for the query at `position`."""
    first = max(kv_range.start, _window_start(args, position))
    end = kv_range.end if args.sees_encoded else position + 1
    has_full_panels = first <= args.num_sinks and args.block_size % LANES == 0
    num_unmasked_panels = min(end, kv_range.tree_slots_start) // LANES if has_full_panels else 0
    after_gap = max(args.num_sinks, kv_range.start)
    return VisibleRange(args.num_sinks, after_gap, first, end, num_unmasked_panels)


@jit_helper
def _list_head_slices(args: AttentionArgs, key_segments: SlicePtr, value_panels: SlicePtr) -> None:
    """Lists the slices of the head dimension: the keys' segments, and the values' panels."""
    for index, start in enumerate(range(0, args.head_size, LANES)):
        length = min(LANES, args.head_size - start)
        key_offset = slab_offset(start, 0, args.head_size, args.block_size)
        key_segments[index] = MatrixSlice(key_offset, length)
        value_offset = slab_offset(0, start, args.block_size, args.head_size)
        value_panels[index] = MatrixSlice(value_offset, length)


@jit_helper
def _list_next_keys(args: AttentionArgs, job_number: int, slices: SlicePtr) -> None:
    """Lists the keys of the next job's first blocks, for the end of this job to prefetch."""
    head_blocks, tile = _locate_job(args, (job_number + 1) % (args.num_kv_heads * args.num_tiles))
    first_block = _first_visible(args, tile) // args.block_size
    last_position = max(tile.num_encoded - 1, 0) if args.sees_encoded else tile.first_position
    last_block = last_position // args.block_size
    for ahead in range(SLICES_AHEAD):
        block = min(first_block + ahead, last_block)
        slices[ahead] = MatrixSlice(key_slab_offset(head_blocks, block), 0)


@jit_helper
def _pack_queries(
    args: AttentionArgs, first_row: int, num_tokens: int, kv_head: int, queries: BandedMatrix
) -> None:
    """Packs the job's queries, times the scale and log2(e), for a softmax in base 2."""
    group_size = args.num_query_heads // args.num_kv_heads
    head_size = args.head_size
    scale = LOG2_E * args.scale
    for token in range(num_tokens):
        first_head = (first_row + token) * args.num_qkv_heads + kv_head * group_size
        for head in range(group_size):
            source = args.qkv + (first_head + head) * head_size
            target = row_pointer(queries, token * group_size + head)
            for panel in range(queries.num_panels):
                column = panel * LANES
                query = load_up_to(source + column, head_size - column) * scale
                store(target + panel * PANEL_STRIDE, query)


@jit_helper
def write_outputs(args: AttentionArgs, work: AttentionJob) -> None:
    """Writes each row of the outputs, divided by its softmax denominator, or zeros if no keys."""
    group_size = args.num_query_heads // args.num_kv_heads
    head_size = args.head_size
    has_no_keys = work.scores.num_panels == 0
    for token in range(work.num_tokens):
        batch_row = work.tile.first_row + token
        first_head = batch_row * args.num_query_heads + work.kv_head * group_size
        for head in range(group_size):
            row = token * group_size + head
            source = row_pointer(work.outputs, row)
            target = args.out + (first_head + head) * head_size
            total = lane_sum(load(work.exp_sums + row * LANES))
            for panel in range(work.outputs.num_panels):
                result = splat(0) if has_no_keys else load(source + panel * PANEL_STRIDE) / total
                store_up_to(target + panel * LANES, head_size - panel * LANES, result)
