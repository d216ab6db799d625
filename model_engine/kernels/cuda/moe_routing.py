"""Mixture-of-experts routing: top-k softmax, grouping by expert, and the final weighted sum.

A *pair* is a row and one of its top-k experts. Its number is `row * top_k + rank`. No tensor's size
depends on the routing, so a CUDA graph can capture all of this.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_engine.kernels.cuda.launch import await_inputs, launch_options
from model_engine.kernels.interface import MoeRouterConfig

_PAIRS_PER_PASS = tl.constexpr(1024)
_COLUMNS = tl.constexpr(1024)


class CudaMoeRouting(NamedTuple):
    """A step's routing: which pairs each expert computes, and each pair's weight."""

    topk_weights: Tensor  # float32 [rows, top_k]
    pairs: Tensor  # [experts, rows]: each expert's pairs in order, valid as far as its count
    counts: Tensor  # [experts]: how many pairs each has


def route(logits: Tensor, router_config: MoeRouterConfig) -> CudaMoeRouting:
    """Picks each row's top-k experts from the router's logits, and groups the pairs by expert."""
    num_rows, num_experts = logits.shape
    top_k = router_config.top_k
    topk_ids = logits.new_empty(num_rows, top_k, dtype=torch.int32)
    topk_weights = logits.new_empty(num_rows, top_k, dtype=torch.float32)
    _topk_softmax_kernel[(num_rows,)](
        logits,
        topk_ids,
        topk_weights,
        EXPERTS=num_experts,
        PADDED_EXPERTS=triton.next_power_of_2(num_experts),
        TOP_K=top_k,
        RENORMALIZE=router_config.renormalize,
        num_warps=1,
        **launch_options(),
    )
    pairs = topk_ids.new_empty(num_experts, num_rows)
    counts = topk_ids.new_empty(num_experts)
    _group_by_expert_kernel[(num_experts,)](
        topk_ids, pairs, counts, num_rows, TOP_K=top_k, **launch_options()
    )
    return CudaMoeRouting(topk_weights, pairs, counts)


def moe_sum(expert_outputs: Tensor, topk_weights: Tensor, residual: Tensor | None) -> Tensor:
    """Returns the weighted sum of each row's pairs' outputs, plus `residual`."""
    num_rows, top_k = topk_weights.shape
    width = expert_outputs.shape[1]
    result = expert_outputs.new_empty(num_rows, width)
    _moe_sum_kernel[num_rows, triton.cdiv(width, _COLUMNS.value)](
        expert_outputs, topk_weights, residual, result, width, top_k, **launch_options()
    )
    return result


@triton.jit
def _topk_softmax_kernel(
    logits: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Stores one row's top-k experts, best first, and their softmax weights."""
    await_inputs(USE_PDL)
    row = tl.program_id(0).to(tl.int64)
    ids = tl.arange(0, PADDED_EXPERTS)
    scores = tl.load(logits + row * EXPERTS + ids, mask=ids < EXPERTS, other=float("-inf")).to(
        tl.float32
    )
    # A row of padding may hold NaN, and must still choose experts that exist and differ.
    remaining = tl.where(ids < EXPERTS, tl.where(scores > -1e30, scores, -1e30), float("-inf"))
    exps = tl.exp(scores - tl.max(remaining))
    ranks = tl.full([PADDED_EXPERTS], -1, tl.int32)
    for rank in range(TOP_K):
        is_best = ids == tl.min(tl.where(remaining == tl.max(remaining), ids, PADDED_EXPERTS))
        remaining = tl.where(is_best, float("-inf"), remaining)
        ranks = tl.where(is_best, rank, ranks)
    total = tl.sum(tl.where(ranks >= 0, exps, 0.0) if RENORMALIZE else exps)
    tl.store(topk_ids + row * TOP_K + ranks, ids, mask=ranks >= 0)
    tl.store(topk_weights + row * TOP_K + ranks, exps / total, mask=ranks >= 0)


@triton.jit(do_not_specialize=["num_rows"])
def _group_by_expert_kernel(
    topk_ids: tl.tensor,
    pairs: tl.tensor,
    counts: tl.tensor,
    num_rows: tl.tensor,
    TOP_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Lists one expert's pairs in order, and counts them."""
    await_inputs(USE_PDL)
    expert = tl.program_id(0)
    count = 0
    for first in range(0, num_rows * TOP_K, _PAIRS_PER_PASS):
        pair_ids = first + tl.arange(0, _PAIRS_PER_PASS)
        matches = tl.load(topk_ids + pair_ids, mask=pair_ids < num_rows * TOP_K, other=-1) == expert
        tl.store(
            pairs + expert * num_rows + count + tl.cumsum(matches.to(tl.int32)) - 1,
            pair_ids,
            mask=matches,
        )
        count += tl.sum(matches.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit
def _moe_sum_kernel(
    expert_outputs: tl.tensor,
    topk_weights: tl.tensor,
    residual: tl.tensor,
    result: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    await_inputs(USE_PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    total = tl.zeros([_COLUMNS], tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = row * TOP_K + rank
        total += tl.load(topk_weights + pair) * tl.load(
            expert_outputs + pair * WIDTH + columns, mask=columns < WIDTH
        ).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + row * WIDTH + columns, mask=columns < WIDTH).to(tl.float32)
    tl.store(result + row * WIDTH + columns, total, mask=columns < WIDTH)
