"""Hyper-connections in plain PyTorch, which the CPU's and the GPU's are tested against.

`hyper_connection_backend.py` specifies them.
"""

import torch
from torch import Tensor
from torch.nn import functional

from model_engine.kernels.hyper_connection_backend import StreamWeights


class ReferenceHyperConnections:
    """The reference back end. Its coefficients are [rows, 1 + S, S]: post, and then comb."""

    def collapse(self, streams: Tensor, weights: StreamWeights) -> tuple[Tensor, Tensor]:
        weights.check_shapes(streams)
        normed = functional.rms_norm(streams.float(), streams.shape[1:], eps=weights.norm_epsilon)
        logits = functional.linear(normed, weights.projection) * weights.scales + weights.bias
        logits = logits.unflatten(1, (-1, weights.num_streams))
        pre = logits[:, :1].sigmoid() + weights.epsilon
        collapsed = pre @ streams.float().unflatten(1, (weights.num_streams, -1))
        post = 2 * logits[:, 1:2].sigmoid()
        comb = logits[:, 2:].softmax(2) + weights.epsilon
        for axis in [1] + [2, 1] * (weights.sinkhorn_iterations - 1):
            comb = comb / (comb.sum(axis, keepdim=True) + weights.epsilon)
        return collapsed[:, 0].to(streams.dtype), torch.cat([post, comb], dim=1)

    def expand(self, output: Tensor, streams: Tensor, coefficients: Tensor) -> Tensor:
        sources = torch.cat([output, streams], dim=1).unflatten(1, (-1, output.shape[1]))
        return (coefficients.mT @ sources.float()).flatten(1).to(streams.dtype)
