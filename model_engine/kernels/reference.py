"""The kernels in plain PyTorch: what the tuned back ends are tested against."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from baton.messages import Window
from model_engine.kernels.activation import Gate
from model_engine.kernels.dense_loras import DenseLoras
from model_engine.kernels.interface import GIVEN, LoraRoom, Span

_GATES: dict[Gate, Callable[[Tensor], Tensor]] = {
    Gate.SILU: functional.silu,
    Gate.GELU: partial(functional.gelu, approximate="tanh"),
}


class DenseMatrix(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    gate: Gate


class ReferenceKernels:
    batch_invariant = False

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.activation_dtype = dtype
        self.device = device

    def pack(self, weight: Tensor, bias: Tensor | None = None, gate: Gate = Gate.NONE) -> DenseMatrix:
        def place(tensor: Tensor) -> Tensor:
            return tensor.to(self.device, self.activation_dtype)

        return DenseMatrix(place(weight), None if bias is None else place(bias), gate)

    def plan_paging(self, spans: Sequence[Span], tokens_per_block: int) -> Any:
        return spans

    def embed(self, token_ids: Tensor, table: DenseMatrix) -> Tensor:
        return table.weight[token_ids]

    def overlay(self, x: Tensor, scale: float, token_ids: Tensor, given: Tensor) -> Tensor:
        return torch.where((token_ids == GIVEN)[:, None], given, x if scale == 1 else x * scale)

    def new_lora_bank(self, room: LoraRoom, inputs: int, outputs: Sequence[int]) -> DenseLoras:
        return DenseLoras(room, inputs, outputs, self.activation_dtype, self.device)

    def linear(
        self,
        x: Tensor,
        matrix: DenseMatrix,
        residual: Tensor | None = None,
        loras: tuple[DenseLoras, Any] | None = None,
    ) -> Tensor:
        product = functional.linear(x, matrix.weight, matrix.bias)
        if loras:
            product += loras[0].deltas(x, loras[1])
        if matrix.gate:
            gate, up = product.chunk(2, dim=-1)
            product = _GATES[matrix.gate](gate) * up
        return product if residual is None else product + residual

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, residual: Tensor | None = None) -> Tensor:
        normed = functional.rms_norm(x.float(), weight.shape, weight, epsilon)
        return (normed if residual is None else normed + residual).to(x.dtype)

    def rotate_and_store(self, qkv: Tensor, cos_sin: Tensor, cache: Tensor, paging: Any) -> None:
        kv_heads, tokens_per_block = cache.shape[2:4]
        cos, sin = cos_sin[:, :1], cos_sin[:, 1:]
        low, high = qkv[:, :-kv_heads].float().chunk(2, dim=-1)
        qkv[:, :-kv_heads] = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
        places = [
            (span.blocks[position // tokens_per_block], position % tokens_per_block)
            for span in paging
            for position in range(span.start, span.start + span.length)
        ]
        blocks, slots = torch.tensor(places, device=self.device).T
        cache[blocks, :, :, slots] = qkv[:, -2 * kv_heads :].unflatten(1, (2, kv_heads)).to(cache.dtype)

    def attend(self, qkv: Tensor, cache: Tensor, paging: Any, window: Window | None = None) -> Tensor:
        queries = qkv[:, : -2 * cache.shape[2]].float().split([span.length for span in paging])
        outputs = []
        for span, query in zip(paging, queries, strict=True):
            end = span.start + span.length
            keys, values = cache[list(span.blocks)].permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, :end].float()
            visible = torch.ones(span.length, end, dtype=torch.bool, device=self.device).tril(span.start)
            if window:
                visible[:, window.sinks :] &= visible.triu(span.start + 1 - window.size)[:, window.sinks :]
                seen = visible.any(0)
                keys, values, visible = keys[:, seen], values[:, seen], visible[:, seen]
            mixed = functional.scaled_dot_product_attention(
                query.transpose(0, 1), keys, values, attn_mask=visible, enable_gqa=True
            )
            outputs.append(mixed.transpose(0, 1).flatten(1))
        return torch.cat(outputs).to(qkv.dtype)

    def between(self, function: Callable[[Tensor], Tensor], x: Tensor, width: int) -> Tensor:
        return function(x)

    def slab_order(self, tokens_per_block: int, head_size: int) -> np.ndarray:
        return np.tile(np.arange(tokens_per_block * head_size).reshape(tokens_per_block, head_size), (2, 1, 1))
