"""The two rules by which a caller's draft token is taken although another was drawn. Both are keyed, as draws are."""

from dataclasses import replace

import numpy as np

from model_engine.sampling.sampler import index_by_weight, keyed_uniform, token_weights
from model_engine.step_plan import DraftAcceptance, SamplingMetadata


def lenient_token(
    scores: np.ndarray, draw: SamplingMetadata, leniency: DraftAcceptance, drawn: int
) -> int:
    """Without a threshold this is speculative sampling, which keeps the model's distribution."""
    token_id, threshold, draft_logits = leniency
    if not draw.sampling.temperature:
        if threshold is None:
            return drawn
        draw = replace(
            draw, sampling=replace(draw.sampling, temperature=1, top_k=0, top_p=1, min_p=0)
        )
    ours = _probabilities(scores, draw)
    theirs = np.ones_like(scores)
    if draft_logits:
        theirs = _probabilities(np.frombuffer(draft_logits, np.float32).astype(np.float64), draw)
    bar = threshold or keyed_uniform(draw.sampling.seed, ~draw.sequence_index, draw.position)
    if ours[token_id] and ours[token_id] >= bar * theirs[token_id]:
        return token_id
    rest = np.maximum(ours - theirs, 0)
    return index_by_weight(rest, draw) if threshold is None and rest.any() else drawn


def _probabilities(scores: np.ndarray, draw: SamplingMetadata) -> np.ndarray:
    weights = token_weights(scores, draw)
    return weights / weights.sum()
