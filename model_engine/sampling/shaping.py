"""Applies biases, post-processors and grammars to logits, on their device. Penalties and bans follow in the sampler."""

import numpy as np
import torch
from torch import Tensor

from model_engine.kernels.upload import upload
from model_engine.sampling.post_processors import PostProcessors
from model_engine.step_plan import Draw


def shape_logits(logits: Tensor, draws: list[Draw], post_processors: PostProcessors) -> dict[int, str]:
    """In place, a row for each draw. Gives the reason for each row that cannot be drawn from."""
    extras = {row: draw.extras for row, draw in enumerate(draws) if draw.extras}
    for row, each in extras.items():
        if each.num_candidates:  # a beam's score is a sum of log-probs, and transformers' rules work on those
            logits[row] = logits[row].log_softmax(-1)
        if each.bias:
            token_ids, values = (
                _upload(each.bias.token_ids, np.int64, logits),
                _upload(each.bias.values, np.float32, logits),
            )
            logits[row].index_add_(0, token_ids, values)
    failures = post_processors.apply(logits, draws)
    for row, each in extras.items():
        if each.allowed:  # last, so that nothing can undo it
            _keep_allowed(logits[row], each.allowed)
    return failures | {row: each.refusal for row, each in extras.items() if each.refusal}


def _keep_allowed(row: Tensor, allowed: bytes) -> None:
    is_banned = np.unpackbits(~np.frombuffer(allowed, np.uint8), count=len(row), bitorder="little").view(bool)
    row.masked_fill_(upload(is_banned, row.device), -torch.inf)


def _upload(data: bytes, dtype: type[np.generic], beside: Tensor) -> Tensor:
    return upload(np.frombuffer(bytearray(data), dtype), beside.device)
