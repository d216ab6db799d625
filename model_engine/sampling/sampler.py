"""The host's sampler: turns one row of logits into a token, in NumPy.

A sampling parameter (a field of `SamplingParams`) is implemented in two places, which must agree:
here, and for the GPU in `cuda_sampler.py`. Penalties and bans are in `apply_penalties`, and
temperature, top_k, top_p and min_p in `compute_token_weights`.

The sampler keeps no state. Its random number is a hash of the seed, the sequence and the position,
so any worker can continue any sequence.
"""

import hashlib
import struct

import numpy as np

from model_engine.step_plan import SamplingMetadata


def sample(logits: np.ndarray, draw: SamplingMetadata) -> int | None:
    """None if the best score is not finite, whether the model or the penalties and bans made it so."""
    is_plain_greedy = draw.sampling.temperature == 0 and not (
        draw.banned_ids or draw.sampling.has_penalties
    )
    scores = logits if is_plain_greedy else adjusted_scores(logits, draw)
    best = int(scores.argmax())  # the first NaN, if there is one
    if not np.isfinite(scores[best]):
        return None
    if draw.sampling.temperature == 0:
        return best
    # a grammar often leaves few tokens, and exp is slow on the others
    if draw.extras and draw.extras.allowed:
        is_left = scores > -np.inf
        if np.count_nonzero(is_left) < len(scores) // 2:
            token_ids = np.flatnonzero(is_left)
            return int(token_ids[index_by_weight(token_weights(scores[token_ids], draw), draw)])
    return index_by_weight(token_weights(scores, draw), draw)


def index_by_weight(weights: np.ndarray, draw: SamplingMetadata) -> int:
    cumulative = np.cumsum(weights)
    threshold = (
        keyed_uniform(draw.sampling.seed, draw.sequence_index, draw.position) * cumulative[-1]
    )
    return int(np.searchsorted(cumulative, threshold))


def best_tokens(scores: np.ndarray, count: int) -> list[int]:
    """Best first, and of equals the lowest ID. Banned ones are left out."""
    cutoff = np.partition(scores, -count)[-count] if count < len(scores) else -np.inf
    kept = np.flatnonzero((scores >= cutoff) & (scores > -np.inf))
    return kept[np.argsort(-scores[kept], kind="stable")[:count]].tolist()


def keyed_uniform(seed: int, sequence_index: int, position: int) -> float:
    """A number in (0, 1] that depends on its arguments alone."""
    digest = hashlib.blake2b(
        struct.pack("<qqq", seed, sequence_index, position), digest_size=8
    ).digest()
    return ((int.from_bytes(digest, "little") >> 11) + 1) / 2**53


def adjusted_scores(logits: np.ndarray, draw: SamplingMetadata) -> np.ndarray:
    """The logits after penalties and bans."""
    sampling = draw.sampling
    scores = logits.astype(np.float64)
    output = draw.history.output() if sampling.has_penalties else []
    if sampling.repetition_penalty != 1:
        seen = np.unique(
            np.array([*draw.history.token_ids[: draw.history.prompt_length], *output], np.int64)
        )
        seen = seen[seen < len(scores)]  # a virtual token has no logit
        scores[seen] *= np.where(
            scores[seen] > 0, 1 / sampling.repetition_penalty, sampling.repetition_penalty
        )
    if output:
        emitted, counts = np.unique(output, return_counts=True)
        scores[emitted] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    scores[list(draw.banned_ids)] = -np.inf
    return scores


def token_weights(scores: np.ndarray, draw: SamplingMetadata) -> np.ndarray:
    """Each token's probability relative to the likeliest, after temperature, top-k, top-p and min-p. Ties stay."""
    sampling = draw.sampling
    # a tiny temperature sends all but the best to -inf, which is right
    with np.errstate(over="ignore"):
        weights = np.exp((scores - scores.max()) / sampling.temperature)
    cutoff = 0.0
    if 0 < sampling.top_k < len(weights):
        cutoff = np.partition(weights, -sampling.top_k)[-sampling.top_k]
    if sampling.top_p < 1:
        descending = np.sort(weights[weights >= cutoff])[::-1]
        cumulative = np.cumsum(descending)
        cutoff = descending[np.searchsorted(cumulative, sampling.top_p * cumulative[-1])]
    weights[weights < max(cutoff, sampling.min_p)] = 0
    return weights
