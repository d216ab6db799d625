"""Applies repetition, presence and frequency penalties and token bans to logits, in place.

The kernel counts each row's tokens afresh at every step. That costs a few memory accesses for each
token, where attention reads its whole KV. In return, there are no counts to keep right through
forks, preemptions and rejected draft tokens.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = tl.constexpr(1024)  # tokens in each iteration
_PENALIZED = tl.constexpr(-1)  # replaces a count, once its token's logit has been changed

# The columns of `rows`. `CudaSampler._apply_penalties` writes them in this order.
_REPETITION_PENALTY = tl.constexpr(0)
_PRESENCE_PENALTY = tl.constexpr(1)
_FREQUENCY_PENALTY = tl.constexpr(2)
FINAL_START = tl.constexpr(3)  # where the row's tokens start in `final_ids`
NUM_FINAL = tl.constexpr(4)
_PROMPT_LENGTH = tl.constexpr(5)  # the final tokens that only the repetition penalty sees
_DRAFT_START = tl.constexpr(6)  # in `step_ids`, where the banned tokens follow the draft tokens
_NUM_DRAFT = tl.constexpr(7)
_NUM_BANNED = tl.constexpr(8)
_PREV_SAMPLE_INDEX = tl.constexpr(9)  # the carried token's index in `last_sampled`, or -1
_NUM_COLUMNS = tl.constexpr(10)


def apply_penalties(
    logits: Tensor, rows: Tensor, final_ids: Tensor, step_ids: Tensor, last_sampled: Tensor
) -> None:
    """Applies each row's penalties and bans to its logits, in place.

    `rows` has the columns above, all float64 so that they take one upload.

    A row's history is its final (committed) tokens, then its draft tokens, then any *carried*
    token: one that the previous step sampled and that, with overlap scheduling, the host has not
    seen. The kernel also stores a carried token after the row's final tokens, where the next step
    will look for it. A token that is not in the vocabulary, such as a virtual one, is ignored.
    """
    num_rows, vocab_size = logits.shape
    counts = torch.empty_like(logits, dtype=torch.int32)
    _penalty_kernel[(num_rows,)](
        logits, counts, rows, final_ids, step_ids, last_sampled, VOCAB_SIZE=vocab_size, num_warps=8
    )


@triton.jit
def _penalty_kernel(
    logits: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    final_ids: tl.tensor,
    step_ids: tl.tensor,
    last_sampled: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
) -> None:
    """Handles one row in four passes: it zeroes the counts, counts, penalises, and bans."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCAB_SIZE
    counts += row * VOCAB_SIZE
    settings = rows + row * _NUM_COLUMNS
    final_ids += tl.load(settings + FINAL_START).to(tl.int32)
    num_final = tl.load(settings + NUM_FINAL).to(tl.int32)
    prompt_length = tl.load(settings + _PROMPT_LENGTH).to(tl.int32)
    step_ids += tl.load(settings + _DRAFT_START).to(tl.int32)
    num_draft = tl.load(settings + _NUM_DRAFT).to(tl.int32)
    num_banned = tl.load(settings + _NUM_BANNED).to(tl.int32)
    prev_sample_index = tl.load(settings + _PREV_SAMPLE_INDEX).to(tl.int32)
    carried = tl.load(last_sampled + prev_sample_index, mask=prev_sample_index >= 0, other=-1).to(
        tl.int32
    )
    tl.store(final_ids + num_final, carried, mask=prev_sample_index >= 0)
    history = final_ids, num_final, step_ids, num_draft, carried
    length = num_final + num_draft + 1

    # `counts` is not initialised, and only the entries of this row's tokens are ever read.
    for first in range(0, length, _BLOCK):
        tokens, is_token = _load_tokens(history, first, VOCAB_SIZE)
        tl.store(counts + tokens, 0, mask=is_token)
    tl.debug_barrier()
    for first in range(prompt_length, length, _BLOCK):
        tokens, is_token = _load_tokens(history, first, VOCAB_SIZE)
        tl.atomic_add(counts + tokens, 1, mask=is_token, sem="relaxed")
    tl.debug_barrier()
    for first in range(0, length, _BLOCK):
        tokens, is_token = _load_tokens(history, first, VOCAB_SIZE)
        # Of a token's occurrences, exactly one gets its count and applies the penalties.
        count = tl.atomic_xchg(counts + tokens, _PENALIZED, mask=is_token, sem="relaxed")
        _apply_to_logits(logits + tokens, count, is_token & (count != _PENALIZED), settings)
    tl.debug_barrier()
    for first in range(0, num_banned, _BLOCK):
        indices = first + tl.arange(0, _BLOCK)
        banned = tl.load(step_ids + num_draft + indices, mask=indices < num_banned, other=0)
        tl.store(logits + banned, float("-inf"), mask=indices < num_banned)


@triton.jit
def _load_tokens(history: tl.tuple, first: tl.tensor, VOCAB_SIZE: tl.constexpr) -> tl.tuple:
    """Returns the history's tokens from index `first` on, and which are in the vocabulary."""
    final_ids, num_final, draft_ids, num_draft, carried = history
    indices = first + tl.arange(0, _BLOCK)
    in_draft = indices - num_final
    tokens = tl.where(in_draft == num_draft, carried, -1)
    tokens = tl.load(
        draft_ids + in_draft, mask=(in_draft >= 0) & (in_draft < num_draft), other=tokens
    )
    tokens = tl.load(final_ids + indices, mask=indices < num_final, other=tokens)
    return tokens, (tokens >= 0) & (tokens < VOCAB_SIZE)


@triton.jit
def _apply_to_logits(
    pointers: tl.tensor, counts: tl.tensor, mask: tl.tensor, settings: tl.tensor
) -> None:
    """Penalises the logits at `pointers`. `counts` is how often each token was generated."""
    repetition_penalty = tl.load(settings + _REPETITION_PENALTY)
    presence_penalty = tl.load(settings + _PRESENCE_PENALTY)
    frequency_penalty = tl.load(settings + _FREQUENCY_PENALTY)
    scores = tl.load(pointers, mask=mask, other=0.0).to(tl.float64)
    scores = tl.where(scores > 0, scores / repetition_penalty, scores * repetition_penalty)
    penalty = presence_penalty + frequency_penalty * counts.to(tl.float64)
    scores = tl.where(counts > 0, scores - penalty, scores)
    tl.store(pointers, scores.to(tl.float32), mask=mask)
