"""The paged attention kernel in float32, for prefill and decode alike.

It reads keys and values straight from the cache. `attention_job.py` says what a job computes,
`operands.py` defines *panel*, *segment* and *band*, and `kv_slices.py` *KV slice*.
"""

from typing import Any

import torch

from model_engine.kernels.cpu.attention_job import (
    SLICES_AHEAD,
    AttentionArgs,
    AttentionJob,
    apply_softmax,
    count_scratch_floats,
    has_work,
    prepare_job,
    write_outputs,
)
from model_engine.kernels.cpu.attention_metadata import slab_stride
from model_engine.kernels.cpu.jit import jit_inlined
from model_engine.kernels.cpu.jobs import Job, KernelCall, claim
from model_engine.kernels.cpu.operands import BAND_ROWS, StoredMatrix, ceil_div, from_panel
from model_engine.kernels.cpu.tile import make_band_matmul

_SLICES_PER_PASS = 4  # this many KV slices stay in the L1 cache while every row uses them

_multiply_band = make_band_matmul(may_read_before=False)


def make_call(args: AttentionArgs, max_context_len: int, kv_dtype: torch.dtype) -> KernelCall:
    """Returns a call with a job for each KV head and query tile."""
    scratch_floats = count_scratch_floats(args, max_context_len)
    return KernelCall(_attend, args, args.num_kv_heads * args.num_tiles, scratch_floats, kv_dtype)


def _attend(args_ptr: Any, job: Job) -> None:
    """Computes one job: the attention of a few tokens, for the query heads of one KV head."""
    args = args_ptr[0]
    if not has_work(args, job.number):
        claim(job)
        return
    work = prepare_job(args, job)
    _multiply_by_keys(args, work)
    apply_softmax(args, work)
    _multiply_by_values(args, work)
    if claim(job):
        write_outputs(args, work)


@jit_inlined
def _multiply_by_keys(args: AttentionArgs, work: AttentionJob) -> None:
    """Computes `scores = Q @ K.T`."""
    num_kv_slices = work.scores.num_panels
    for first in range(0, num_kv_slices, _SLICES_PER_PASS):
        keys = StoredMatrix(
            data=args.cache,
            stride=slab_stride(args.block_size),
            panels=work.key_panels + first,
            num_panels=min(_SLICES_PER_PASS, num_kv_slices - first),
            segments=work.key_segments,
            num_segments=work.queries.num_panels,
            panels_ahead=SLICES_AHEAD,
            segments_ahead=0,
        )
        scores = from_panel(work.scores, first)
        for band in range(ceil_div(work.num_rows, BAND_ROWS)):
            _multiply_band(
                work.queries, keys, scores, band, work.num_rows, accumulate=False, scales=None
            )


@jit_inlined
def _multiply_by_values(args: AttentionArgs, work: AttentionJob) -> None:
    """Computes `outputs = P @ V`."""
    num_kv_slices = work.scores.num_panels
    for first in range(0, num_kv_slices, _SLICES_PER_PASS):
        values = StoredMatrix(
            data=args.cache,
            stride=slab_stride(args.head_size),
            panels=work.value_panels,
            num_panels=work.outputs.num_panels,
            segments=work.value_segments + first,
            num_segments=min(_SLICES_PER_PASS, num_kv_slices - first),
            panels_ahead=0,
            segments_ahead=SLICES_AHEAD,
        )
        weights = from_panel(work.scores, first)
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
