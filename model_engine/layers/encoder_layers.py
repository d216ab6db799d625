"""The pieces that models with an encoder are made of. They have neither adapters nor other ranks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from model_engine.kernels.activation import Activation, Gate
from model_engine.kernels.interface import LayerCache
from model_engine.loader.weight_loader import WeightLoader

Norm = Callable[[Tensor], Tensor]


class Linear:
    def __init__(
        self,
        loader: WeightLoader,
        weight: Tensor,
        bias: Tensor | None,
        gate: Gate = Gate.NONE,
        activation: Activation = Activation.NONE,
    ) -> None:
        self._kernels = loader.kernels
        self._matrix = loader.kernels.pack(weight, bias, gate, activation)

    @classmethod
    def named(
        cls,
        loader: WeightLoader,
        names: Sequence[str],
        outputs: int,
        inputs: int,
        has_bias: bool = True,
        **after: Any,
    ) -> "Linear":
        """Projections of one input become one matrix."""
        weight = torch.cat([loader.whole(f"{name}.weight", outputs, inputs) for name in names])
        bias = (
            torch.cat([loader.whole(f"{name}.bias", outputs) for name in names])
            if has_bias
            else None
        )
        return cls(loader, weight, bias, **after)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._kernels.linear(x, self._matrix, residual)


class LayerNorm:
    def __init__(self, loader: WeightLoader, name: str) -> None:
        self._kernels = loader.kernels
        self._epsilon = loader.spec.norm_epsilon
        names = (
            loader.first_of(f"{name}.{old}", f"{name}.{new}")
            for old, new in (("gamma", "weight"), ("beta", "bias"))
        )
        self._weight, self._bias = (
            loader.whole(each, loader.spec.hidden_size).to(
                loader.kernels.device, torch.float32, copy=True
            )
            for each in names
        )

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.layer_norm(x, self._weight, self._bias, self._epsilon)


class SelfAttention:
    def __init__(
        self,
        loader: WeightLoader,
        qkv: Linear,
        output: Linear,
        is_causal: bool,
        bias: Tensor | None = None,
    ) -> None:
        self._kernels = loader.kernels
        self._spec = loader.spec
        self._is_causal = is_causal
        self._qkv = qkv
        self._output = output
        self._bias = bias

    def __call__(self, x: Tensor, residual: Tensor, cache: LayerCache) -> Tensor:
        kernels = self._kernels
        qkv = self._qkv(x).view(len(x), -1, self._spec.head_size)
        kernels.rotate_and_store(qkv, None, *cache)
        if self._is_causal:
            return self._output(kernels.attend(qkv, *cache, bias=self._bias), residual)
        return self._output(
            kernels.attend_encoded(qkv, self._spec.num_heads, *cache, self._bias), residual
        )
