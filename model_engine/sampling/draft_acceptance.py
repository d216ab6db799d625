"""Relaxed acceptance of a draft token that a request supplied, though another token was sampled.

This applies only to a draft with logits or an acceptance threshold. Any other draft token is
accepted only if it equals the sampled one. The random numbers here are keyed, as the sampler's are.
"""

from dataclasses import replace

import numpy as np

from model_engine.sampling.sampler import compute_token_weights, keyed_uniform, sample_from_weights
from model_engine.step_plan import DraftAcceptance, SamplingMetadata


def accept_or_reject_draft(
    scores: np.ndarray, metadata: SamplingMetadata, acceptance: DraftAcceptance, sampled_id: int
) -> int:
    """Returns the draft token if it is accepted, and otherwise the token to emit in its place.

    With a threshold, the draft token is accepted if the target model's probability for it, divided
    by the draft's, reaches the threshold. Without one this is speculative sampling (rejection
    sampling), which keeps the target model's distribution.
    """
    draft_id, threshold, draft_logits = acceptance
    if not metadata.sampling.temperature:
        if threshold is None:
            return sampled_id
        # A greedy request has no distribution, so the threshold applies to the plain softmax.
        plain = replace(metadata.sampling, temperature=1, top_k=0, top_p=1, min_p=0)
        metadata = replace(metadata, sampling=plain)
    target_probs = _compute_probs(scores, metadata)
    draft_probs = np.ones_like(scores)
    if draft_logits:
        draft_scores = np.frombuffer(draft_logits, np.float32).astype(np.float64)
        draft_probs = _compute_probs(draft_scores, metadata)
    # The inverted index gives a number that is independent of the one that samples the token.
    seed = metadata.sampling.seed
    min_ratio = threshold or keyed_uniform(seed, ~metadata.sequence_index, metadata.position)
    if target_probs[draft_id] and target_probs[draft_id] >= min_ratio * draft_probs[draft_id]:
        return draft_id
    residual_probs = np.maximum(target_probs - draft_probs, 0)
    if threshold is None and residual_probs.any():
        return sample_from_weights(residual_probs, metadata)
    return sampled_id


def _compute_probs(scores: np.ndarray, metadata: SamplingMetadata) -> np.ndarray:
    weights = compute_token_weights(scores, metadata)
    return weights / weights.sum()
