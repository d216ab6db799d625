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


def sample(logits: np.ndarray, metadata: SamplingMetadata) -> int | None:
    """Returns the next token, or None if the best score is not finite.

    The cause may be the model, or the penalties and bans.
    """
    is_greedy = metadata.sampling.temperature == 0
    if is_greedy and not (metadata.banned_ids or metadata.sampling.has_penalties):
        scores = logits
    else:
        scores = apply_penalties(logits, metadata)
    best_id = int(scores.argmax())  # the first NaN, if there is one
    if not np.isfinite(scores[best_id]):
        return None
    if is_greedy:
        return best_id
    # A grammar often allows few tokens, and exp is slow on the others.
    if metadata.extras and metadata.extras.allowed:
        is_allowed = scores > -np.inf
        if np.count_nonzero(is_allowed) < len(scores) // 2:
            token_ids = np.flatnonzero(is_allowed)
            weights = compute_token_weights(scores[token_ids], metadata)
            return int(token_ids[sample_from_weights(weights, metadata)])
    return sample_from_weights(compute_token_weights(scores, metadata), metadata)


def apply_penalties(logits: np.ndarray, metadata: SamplingMetadata) -> np.ndarray:
    """Returns the *scores*: a float64 copy of the logits, after the penalties and the bans.

    The repetition penalty sees the prompt and the output. The other two see only the output.
    """
    sampling = metadata.sampling
    history = metadata.history
    scores = logits.astype(np.float64)
    output = history.output() if sampling.has_penalties else []
    if sampling.repetition_penalty != 1:
        prompt = history.token_ids[: history.prompt_length]
        seen_ids = np.unique(np.array([*prompt, *output], np.int64))
        seen_ids = seen_ids[seen_ids < len(scores)]  # a virtual token has no logit
        penalty = sampling.repetition_penalty
        scores[seen_ids] *= np.where(scores[seen_ids] > 0, 1 / penalty, penalty)
    if output:
        output_ids, counts = np.unique(output, return_counts=True)
        scores[output_ids] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    scores[list(metadata.banned_ids)] = -np.inf
    return scores


def compute_token_weights(scores: np.ndarray, metadata: SamplingMetadata) -> np.ndarray:
    """Returns each token's probability relative to the likeliest token's.

    It applies temperature, top_k, top_p and min_p, in that order. Tokens that tie at a cutoff are
    all kept.
    """
    sampling = metadata.sampling
    # A tiny temperature overflows all but the best score to -inf, which is right.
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


def sample_from_weights(weights: np.ndarray, metadata: SamplingMetadata) -> int:
    """Returns a random index into `weights`, with a probability in proportion to its weight."""
    cumulative = np.cumsum(weights)
    uniform = keyed_uniform(metadata.sampling.seed, metadata.sequence_index, metadata.position)
    return int(np.searchsorted(cumulative, uniform * cumulative[-1]))


def keyed_uniform(seed: int, sequence_index: int, position: int) -> float:
    """Returns a uniformly random number in (0, 1] that depends on its arguments alone."""
    key = struct.pack("<qqq", seed, sequence_index, position)
    digest = hashlib.blake2b(key, digest_size=8).digest()
    return ((int.from_bytes(digest, "little") >> 11) + 1) / 2**53


def find_top_tokens(scores: np.ndarray, count: int) -> list[int]:
    """Returns up to `count` tokens, the best first and of equals the lowest ID. None is banned."""
    cutoff = np.partition(scores, -count)[-count] if count < len(scores) else -np.inf
    token_ids = np.flatnonzero((scores >= cutoff) & (scores > -np.inf))
    return token_ids[np.argsort(-scores[token_ids], kind="stable")[:count]].tolist()
