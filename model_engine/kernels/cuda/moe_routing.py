"""Which experts each row takes, and the sum of what they give. No size depends on the choices, so a graph can hold it.

A *pair* is a row and one of its experts, numbered row by row.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_engine.kernels.cuda.launch import await_inputs, launch_options
from model_engine.kernels.interface import RouterConfig

_PAIRS_PER_PASS = tl.constexpr(1024)
_COLUMNS = tl.constexpr(1024)


class CudaMoeRouting(NamedTuple):
    shares: Tensor  # [rows, experts of a row]
    pairs: Tensor  # [experts, rows]: each one's, in order, as far as its count
    counts: Tensor  # [experts]


def route(logits: Tensor, router_config: RouterConfig) -> CudaMoeRouting:
    rows, num_experts = logits.shape
    experts, shares = (
        logits.new_empty(rows, router_config.top_k, dtype=dtype)
        for dtype in (torch.int32, torch.float32)
    )
    padded = triton.next_power_of_2(num_experts)
    _choose_kernel[(rows,)](
        logits,
        experts,
        shares,
        num_experts,
        padded,
        *router_config,
        num_warps=1,
        **launch_options(),
    )
    routing = CudaMoeRouting(
        shares, experts.new_empty(num_experts, rows), experts.new_empty(num_experts)
    )
    _sort_kernel[(num_experts,)](
        experts, routing.pairs, routing.counts, rows, router_config.top_k, **launch_options()
    )
    return routing


def sum_pairs(products: Tensor, shares: Tensor, residual: Tensor | None) -> Tensor:
    rows, per_row = shares.shape
    width = products.shape[1]
    result = products.new_empty(rows, width)
    _sum_kernel[rows, triton.cdiv(width, _COLUMNS.value)](
        products, shares, residual, result, width, per_row, **launch_options()
    )
    return result


@triton.jit
def _choose_kernel(
    logits: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    PER_ROW: tl.constexpr,
    NORMALIZES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    row = tl.program_id(0).to(tl.int64)
    each = tl.arange(0, PADDED)
    own = tl.load(logits + row * EXPERTS + each, mask=each < EXPERTS, other=float("-inf")).to(
        tl.float32
    )
    # A row of padding may hold NaN, and must still choose experts that exist and differ.
    left = tl.where(each < EXPERTS, tl.where(own > -1e30, own, -1e30), float("-inf"))
    powers = tl.exp(own - tl.max(left))
    ranks = tl.full([PADDED], -1, tl.int32)
    for rank in range(PER_ROW):
        is_best = each == tl.min(tl.where(left == tl.max(left), each, PADDED))
        left = tl.where(is_best, float("-inf"), left)
        ranks = tl.where(is_best, rank, ranks)
    total = tl.sum(tl.where(ranks >= 0, powers, 0.0) if NORMALIZES else powers)
    tl.store(experts + row * PER_ROW + ranks, each, mask=ranks >= 0)
    tl.store(shares + row * PER_ROW + ranks, powers / total, mask=ranks >= 0)


@triton.jit(do_not_specialize=["num_rows"])
def _sort_kernel(
    experts: tl.tensor,
    pairs: tl.tensor,
    counts: tl.tensor,
    num_rows: tl.tensor,
    PER_ROW: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    expert = tl.program_id(0)
    count = 0
    for first in range(0, num_rows * PER_ROW, _PAIRS_PER_PASS):
        each = first + tl.arange(0, _PAIRS_PER_PASS)
        is_own = tl.load(experts + each, mask=each < num_rows * PER_ROW, other=-1) == expert
        tl.store(
            pairs + expert * num_rows + count + tl.cumsum(is_own.to(tl.int32)) - 1,
            each,
            mask=is_own,
        )
        count += tl.sum(is_own.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit
def _sum_kernel(
    products: tl.tensor,
    shares: tl.tensor,
    residual: tl.tensor,
    result: tl.tensor,
    WIDTH: tl.constexpr,
    PER_ROW: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    total = tl.zeros([_COLUMNS], tl.float32)
    for rank in tl.static_range(PER_ROW):
        pair = row * PER_ROW + rank
        total += tl.load(shares + pair) * tl.load(
            products + pair * WIDTH + columns, mask=columns < WIDTH
        ).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + row * WIDTH + columns, mask=columns < WIDTH).to(tl.float32)
    tl.store(result + row * WIDTH + columns, total, mask=columns < WIDTH)
