"""Finds a model's hand-written RMS norms, and makes each one call that the kernels can take.

Such a norm is six torch calls, which take longer than a small model's matmuls, and on a GPU their
sums depend on the batch.
"""

import inspect
from itertools import product

import torch
from torch import Tensor, nn
from torch.nn import functional

_EPSILON_NAMES = ("variance_epsilon", "eps")


def fuse_rms_norms(model: nn.Module) -> None:
    """Replaces the `forward` of each module that is called an RMS norm, and acts as a plain one.

    Call it while the weights are on the host.
    """
    for module in model.modules():
        weight = getattr(module, "weight", None)
        if "RMSNorm" not in type(module).__name__ or weight is None or weight.ndim != 1:
            continue
        epsilons = [getattr(module, name) for name in _EPSILON_NAMES if hasattr(module, name)]
        # Some families store the weight less one.
        for epsilon, offset in product(epsilons, (0, 1)):
            fused = _FusedRmsNorm(weight.float() + offset, epsilon)
            if _acts_alike(module, fused, len(weight)):
                module.fused = fused
                module.forward = fused.forward
                break


class _FusedRmsNorm(nn.Module):
    """An RMS norm over the last axis. It is a module, so that its weight moves with the others."""

    def __init__(self, weight: Tensor, epsilon: float) -> None:
        super().__init__()
        self.scale = nn.Buffer(weight, persistent=False)
        self._epsilon = epsilon

    def forward(self, hidden_states: Tensor) -> Tensor:
        scale = self.scale
        return functional.rms_norm(hidden_states, scale.shape, scale, self._epsilon)


def _acts_alike(module: nn.Module, fused: nn.Module, size: int) -> bool:
    """Compares the two on rows of many magnitudes, so that a wrong epsilon shows too."""
    if list(inspect.signature(module.forward).parameters)[1:]:  # such as a gate
        return False
    generator = torch.Generator().manual_seed(0)
    magnitudes = torch.logspace(-4, 3, 8, dtype=torch.float32)[:, None]
    rows = torch.randn(8, size, generator=generator, dtype=torch.float32) * magnitudes
    return torch.allclose(module(rows).float(), fused(rows), rtol=1e-4, atol=1e-6)
