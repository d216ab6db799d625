"""Layers with neither LoRA nor tensor parallelism, for models with an encoder and draft heads."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from model_engine.kernels.activation import Activation, Gate
from model_engine.kernels.interface import LayerCache
from model_engine.loader.weight_loader import WeightLoader

Norm = Callable[[Tensor], Tensor]


class Linear:
    """An unsharded linear layer, which can fuse a gate or an activation, and a residual."""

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
    def load(
        cls,
        loader: WeightLoader,
        names: Sequence[str],
        outputs: int,
        inputs: int,
        has_bias: bool = True,
        **gate_or_activation: Any,
    ) -> "Linear":
        """Loads the named modules, which share an input, as one matrix. Each has `outputs` rows."""
        weight = torch.cat([loader.read_full(f"{name}.weight", outputs, inputs) for name in names])
        bias = None
        if has_bias:
            bias = torch.cat([loader.read_full(f"{name}.bias", outputs) for name in names])
        return cls(loader, weight, bias, **gate_or_activation)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._kernels.linear(x, self._matrix, residual)


class LayerNorm:
    """Layer normalisation. Older checkpoints call its weight and bias `gamma` and `beta`."""

    def __init__(self, loader: WeightLoader, name: str) -> None:
        self._kernels = loader.kernels
        self._epsilon = loader.spec.norm_epsilon

        def load(*names: str) -> Tensor:
            vector = loader.read_full(loader.find_name(*names), loader.spec.hidden_size)
            return vector.to(loader.kernels.device, torch.float32, copy=True)

        self._weight = load(f"{name}.gamma", f"{name}.weight")
        self._bias = load(f"{name}.beta", f"{name}.bias")

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.layer_norm(x, self._weight, self._bias, self._epsilon)


class SelfAttention:
    """Self-attention without RoPE: bidirectional in an encoder, and causal in a decoder."""

    def __init__(
        self,
        loader: WeightLoader,
        qkv_proj: Linear,
        o_proj: Linear,
        is_causal: bool,
        position_bias: Tensor | None = None,
    ) -> None:
        self._kernels = loader.kernels
        self._spec = loader.spec
        self._is_causal = is_causal
        self.qkv_proj = qkv_proj
        self.o_proj = o_proj
        self._position_bias = position_bias

    def __call__(self, hidden_states: Tensor, residual: Tensor, cache: LayerCache) -> Tensor:
        kernels = self._kernels
        qkv = self.qkv_proj(hidden_states).view(len(hidden_states), -1, self._spec.head_dim)
        kernels.rotate_and_store(qkv, None, *cache)
        if self._is_causal:
            attn_output = kernels.attend(qkv, *cache, bias=self._position_bias)
        else:
            num_heads = self._spec.num_heads
            attn_output = kernels.attend_encoded(qkv, num_heads, *cache, self._position_bias)
        return self.o_proj(attn_output, residual)
