"""Samples a token from each row of scores, with one program for each row.

Weights are whole numbers, 2^30 for the likeliest token, so their sums are exact in any order. Top-k and top-p search
for the weight at which to cut off, which needs no sort.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TOP_WEIGHT = tl.constexpr(2**30)
_MOST_AT_ONCE = 8192

# The columns of `settings`. `CudaSampler.sample` writes them in this order.
_TEMPERATURE = tl.constexpr(0)
_TOP_K = tl.constexpr(1)
_TOP_P = tl.constexpr(2)
_MIN_P = tl.constexpr(3)
_UNIFORM = tl.constexpr(4)  # the random number, in (0, 1], that picks the token
_NUM_COLUMNS = tl.constexpr(5)


def sample_tokens(scores: Tensor, settings: Tensor) -> Tensor:
    """Returns a token for each row, or -1 for a row whose best score is not finite.

    `settings` is float64, and has the columns above for each row.
    """
    rows, vocabulary = scores.shape
    tokens = scores.new_empty(rows, dtype=torch.int64)
    weights = torch.empty_like(scores, dtype=torch.int32)
    width = min(_MOST_AT_ONCE, triton.next_power_of_2(vocabulary))
    _sample_kernel[(rows,)](
        scores,
        settings,
        weights,
        tokens,
        VOCABULARY=vocabulary,
        WIDTH=width,
        num_warps=max(1, width // 512),
    )
    return tokens


@triton.jit
def _sample_kernel(
    scores: tl.tensor,
    settings: tl.tensor,
    weights: tl.tensor,
    tokens: tl.tensor,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    scores = scores + row * VOCABULARY
    weights = weights + row * VOCABULARY
    settings = settings + row * _NUM_COLUMNS
    temperature = tl.load(settings + _TEMPERATURE)
    top_k = tl.load(settings + _TOP_K)
    top_p = tl.load(settings + _TOP_P)
    best, token = _best(scores, VOCABULARY, WIDTH)
    if tl.abs(best) == float("inf"):
        token = -1
    elif temperature > 0:
        _weigh(scores, weights, best, temperature, VOCABULARY, WIDTH)
        cutoff = 1
        if (top_k > 0) & (top_k < VOCABULARY):
            cutoff = _highest_cutoff(weights, cutoff, top_k.to(tl.int64), True, VOCABULARY, WIDTH)
        if top_p < 1:
            mass = _share_of_mass(weights, cutoff, top_p, VOCABULARY, WIDTH)
            cutoff = _highest_cutoff(weights, cutoff, mass, False, VOCABULARY, WIDTH)
        min_p = tl.load(settings + _MIN_P)
        cutoff = tl.maximum(cutoff, tl.ceil(min_p * _TOP_WEIGHT).to(tl.int32))
        uniform = tl.load(settings + _UNIFORM)
        mass = _share_of_mass(weights, cutoff, uniform, VOCABULARY, WIDTH)
        token = _token_reaching(weights, cutoff, mass, VOCABULARY, WIDTH)
    tl.store(tokens + row, token)


@triton.jit
def _best(scores: tl.tensor, VOCABULARY: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """The highest score, where NaN counts as infinite, and the first token that has it."""
    best = float("-inf")
    token = 0
    for first in range(0, VOCABULARY, WIDTH):
        indices = first + tl.arange(0, WIDTH)
        values = tl.load(scores + indices, mask=indices < VOCABULARY, other=float("-inf"))
        highest, index = tl.max(
            tl.where(values == values, values, float("inf")), axis=0, return_indices=True
        )
        token = tl.where(highest > best, first + index, token)
        best = tl.maximum(best, highest)
    return best, token


@triton.jit
def _weigh(
    scores: tl.tensor,
    weights: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    # 0 times infinity is NaN
    sharpness = 1 / tl.minimum(tl.maximum(temperature.to(tl.float32), 1e-30), 1e30)
    for first in range(0, VOCABULARY, WIDTH):
        indices = first + tl.arange(0, WIDTH)
        values = tl.load(scores + indices, mask=indices < VOCABULARY, other=float("-inf"))
        scaled = tl.exp((values - best) * sharpness) * _TOP_WEIGHT + 0.5
        tl.store(weights + indices, scaled.to(tl.int32), mask=indices < VOCABULARY)
    tl.debug_barrier()  # other threads of the program read these next


@triton.jit
def _load_from(
    weights: tl.tensor,
    first: tl.tensor,
    cutoff: tl.tensor,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Weights below the cutoff read as 0."""
    indices = first + tl.arange(0, WIDTH)
    values = tl.load(weights + indices, mask=indices < VOCABULARY, other=0)
    return tl.where(values >= cutoff, values, 0)


@triton.jit
def _share_of_mass(
    weights: tl.tensor,
    cutoff: tl.tensor,
    share: tl.tensor,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros([], tl.int64)
    for first in range(0, VOCABULARY, WIDTH):
        total += tl.sum(_load_from(weights, first, cutoff, VOCABULARY, WIDTH).to(tl.int64))
    return tl.minimum(tl.maximum(tl.ceil(share * total.to(tl.float64)).to(tl.int64), 1), total)


@triton.jit
def _highest_cutoff(
    weights: tl.tensor,
    lowest: tl.tensor,
    needed: tl.tensor,
    COUNT: tl.constexpr,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """The highest cutoff, from `lowest` up, that keeps the `needed` mass or COUNT of tokens."""
    low = lowest + tl.zeros([], tl.int32)
    high = tl.full([], _TOP_WEIGHT, tl.int32)
    while low < high:
        # Weights span many orders of magnitude, so the range is halved in ratio. Its ends then move to real weights.
        middle = tl.sqrt(low.to(tl.float64) * high.to(tl.float64)).to(tl.int32) + 1
        kept = tl.zeros([], tl.int64)
        above = high
        below = low
        for first in range(0, VOCABULARY, WIDTH):
            values = _load_from(weights, first, 0, VOCABULARY, WIDTH)
            passes = values >= middle
            kept += tl.sum(
                passes.to(tl.int32) if COUNT else tl.where(passes, values, 0).to(tl.int64)
            )
            above = tl.minimum(above, tl.min(tl.where(passes, values, high)))
            below = tl.maximum(below, tl.max(tl.where(passes, low, values)))
        low = tl.where(kept >= needed, above, low)
        high = tl.where(kept >= needed, high, below)
    return low


@triton.jit
def _token_reaching(
    weights: tl.tensor,
    cutoff: tl.tensor,
    mass: tl.tensor,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """The first token at which the running sum of the kept weights reaches `mass`."""
    token = 0
    for first in range(0, VOCABULARY, WIDTH):
        if mass > 0:
            values = _load_from(weights, first, cutoff, VOCABULARY, WIDTH).to(tl.int64)
            total = tl.sum(values)
            if total >= mass:
                token = first + tl.sum((tl.cumsum(values, 0) < mass).to(tl.int32))
            mass -= total
    return token
