"""The sampling kernel: temperature, top-k, top-p and min-p, with one program for each row.

A token's *weight* is its unnormalised probability as a whole number, 2^30 for the likeliest token,
so sums are exact in any order. A *mass* is a sum of weights. Top-k and top-p search for the weight
at which to cut off, which needs no sort.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TOP_WEIGHT = tl.constexpr(2**30)
_MAX_BLOCK = 8192  # tokens in each iteration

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
    num_rows, vocab_size = scores.shape
    tokens = scores.new_empty(num_rows, dtype=torch.int64)
    weights = torch.empty_like(scores, dtype=torch.int32)
    block = min(_MAX_BLOCK, triton.next_power_of_2(vocab_size))
    _sample_kernel[(num_rows,)](
        scores,
        settings,
        weights,
        tokens,
        VOCAB_SIZE=vocab_size,
        BLOCK=block,
        num_warps=max(1, block // 512),
    )
    return tokens


@triton.jit
def _sample_kernel(
    scores: tl.tensor,
    settings: tl.tensor,
    weights: tl.tensor,
    tokens: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Samples one row's token. At temperature 0 it takes the argmax."""
    row = tl.program_id(0).to(tl.int64)
    scores = scores + row * VOCAB_SIZE
    weights = weights + row * VOCAB_SIZE
    settings = settings + row * _NUM_COLUMNS
    temperature = tl.load(settings + _TEMPERATURE)
    top_k = tl.load(settings + _TOP_K)
    top_p = tl.load(settings + _TOP_P)
    best, token = _argmax(scores, VOCAB_SIZE, BLOCK)
    if tl.abs(best) == float("inf"):
        token = -1
    elif temperature > 0:
        _store_weights(scores, weights, best, temperature, VOCAB_SIZE, BLOCK)
        cutoff = 1
        if (top_k > 0) & (top_k < VOCAB_SIZE):
            cutoff = _search_cutoff(weights, cutoff, top_k.to(tl.int64), True, VOCAB_SIZE, BLOCK)
        if top_p < 1:
            mass = _share_of_mass(weights, cutoff, top_p, VOCAB_SIZE, BLOCK)
            cutoff = _search_cutoff(weights, cutoff, mass, False, VOCAB_SIZE, BLOCK)
        min_p = tl.load(settings + _MIN_P)
        cutoff = tl.maximum(cutoff, tl.ceil(min_p * _TOP_WEIGHT).to(tl.int32))
        uniform = tl.load(settings + _UNIFORM)
        mass = _share_of_mass(weights, cutoff, uniform, VOCAB_SIZE, BLOCK)
        token = _inverse_cdf(weights, cutoff, mass, VOCAB_SIZE, BLOCK)
    tl.store(tokens + row, token)


@triton.jit
def _argmax(scores: tl.tensor, VOCAB_SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """Returns the highest score, where NaN counts as infinite, and the first token that has it."""
    best = float("-inf")
    token = 0
    for first in range(0, VOCAB_SIZE, BLOCK):
        indices = first + tl.arange(0, BLOCK)
        values = tl.load(scores + indices, mask=indices < VOCAB_SIZE, other=float("-inf"))
        highest, index = tl.max(
            tl.where(values == values, values, float("inf")), axis=0, return_indices=True
        )
        token = tl.where(highest > best, first + index, token)
        best = tl.maximum(best, highest)
    return best, token


@triton.jit
def _store_weights(
    scores: tl.tensor,
    weights: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Stores each token's weight, which is `exp((score - best) / temperature)` in fixed point."""
    # The temperature is clamped, because 0 times infinity is NaN.
    inverse_temperature = 1 / tl.minimum(tl.maximum(temperature.to(tl.float32), 1e-30), 1e30)
    for first in range(0, VOCAB_SIZE, BLOCK):
        indices = first + tl.arange(0, BLOCK)
        values = tl.load(scores + indices, mask=indices < VOCAB_SIZE, other=float("-inf"))
        scaled = tl.exp((values - best) * inverse_temperature) * _TOP_WEIGHT + 0.5
        tl.store(weights + indices, scaled.to(tl.int32), mask=indices < VOCAB_SIZE)
    tl.debug_barrier()  # The program's other threads read the weights next.


@triton.jit
def _load_kept_weights(
    weights: tl.tensor,
    first: tl.tensor,
    cutoff: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Loads a block of weights from token `first` on. Those below `cutoff` read as 0."""
    indices = first + tl.arange(0, BLOCK)
    values = tl.load(weights + indices, mask=indices < VOCAB_SIZE, other=0)
    return tl.where(values >= cutoff, values, 0)


@triton.jit
def _share_of_mass(
    weights: tl.tensor,
    cutoff: tl.tensor,
    share: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns `share` of the mass that `cutoff` keeps, rounded up, and at least 1."""
    total = tl.zeros([], tl.int64)
    for first in range(0, VOCAB_SIZE, BLOCK):
        total += tl.sum(_load_kept_weights(weights, first, cutoff, VOCAB_SIZE, BLOCK).to(tl.int64))
    return tl.minimum(tl.maximum(tl.ceil(share * total.to(tl.float64)).to(tl.int64), 1), total)


@triton.jit
def _search_cutoff(
    weights: tl.tensor,
    lowest: tl.tensor,
    needed: tl.tensor,
    BY_COUNT: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns the highest cutoff, from `lowest` up, that keeps the `needed` mass.

    With `BY_COUNT`, `needed` is a number of tokens instead.
    """
    low = lowest + tl.zeros([], tl.int32)
    high = tl.full([], _TOP_WEIGHT, tl.int32)
    while low < high:
        # Weights span many orders of magnitude, so the range is cut at its geometric mean. Its
        # ends then move to weights that occur.
        middle = tl.sqrt(low.to(tl.float64) * high.to(tl.float64)).to(tl.int32) + 1
        kept = tl.zeros([], tl.int64)
        above = high
        below = low
        for first in range(0, VOCAB_SIZE, BLOCK):
            values = _load_kept_weights(weights, first, 0, VOCAB_SIZE, BLOCK)
            passes = values >= middle
            kept += tl.sum(
                passes.to(tl.int32) if BY_COUNT else tl.where(passes, values, 0).to(tl.int64)
            )
            above = tl.minimum(above, tl.min(tl.where(passes, values, high)))
            below = tl.maximum(below, tl.max(tl.where(passes, low, values)))
        low = tl.where(kept >= needed, above, low)
        high = tl.where(kept >= needed, high, below)
    return low


@triton.jit
def _inverse_cdf(
    weights: tl.tensor,
    cutoff: tl.tensor,
    mass: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns the first token at which the running sum of the kept weights reaches `mass`."""
    token = 0
    for first in range(0, VOCAB_SIZE, BLOCK):
        if mass > 0:
            values = _load_kept_weights(weights, first, cutoff, VOCAB_SIZE, BLOCK).to(tl.int64)
            total = tl.sum(values)
            if total >= mass:
                token = first + tl.sum((tl.cumsum(values, 0) < mass).to(tl.int32))
            mass -= total
    return token
