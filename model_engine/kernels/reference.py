"""The kernels in plain PyTorch: what the tuned back ends are tested against."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from baton.messages import SlidingWindow
from model_engine.kernels.activation import Activation, Gate
from model_engine.kernels.dense_loras import DenseLoras
from model_engine.kernels.interface import (
    GIVEN,
    AttentionMetadata,
    ExpertChoice,
    HeadNorms,
    LoraRoom,
    Span,
)
from model_engine.quantization.scaled_weight import ScaledWeight, Weight, narrowed

_GATES: dict[Gate, Callable[[Tensor], Tensor]] = {
    Gate.SILU: functional.silu,
    Gate.GELU: partial(functional.gelu, approximate="tanh"),
}
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.RELU: functional.relu,
    Activation.GELU: functional.gelu,
}


class DenseMatrix(NamedTuple):
    weight: Tensor  # of experts, one for each
    bias: Tensor | None
    gate: Gate
    activation: Activation
    scales: Tensor | None = None  # [groups, outputs], if the back end keeps 8 bits
    group: int = 0

    def activate(self, product: Tensor) -> Tensor:
        return _ACTIVATIONS[self.activation](product) if self.activation else product


class DenseKernels:
    batch_invariant = False

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.activation_dtype = dtype
        self.device = device

    def pack(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        gate: Gate = Gate.NONE,
        activation: Activation = Activation.NONE,
    ) -> DenseMatrix:
        def place(tensor: Tensor) -> Tensor:
            return tensor.to(self.device, self.activation_dtype)

        floats = weight.to_floats() if isinstance(weight, ScaledWeight) else weight
        return DenseMatrix(place(floats), None if bias is None else place(bias), gate, activation)

    def pack_experts(self, weights: Iterable[Weight], gate: Gate = Gate.NONE) -> DenseMatrix:
        matrices = [self.pack(weight, gate=gate) for weight in weights]
        scales = [each.scales for each in matrices if each.scales is not None]
        stacked = torch.stack([each.weight for each in matrices])
        return matrices[0]._replace(weight=stacked, scales=torch.stack(scales) if scales else None)

    def embed(self, token_ids: Tensor, table: DenseMatrix) -> Tensor:
        return table.weight[token_ids]

    def overlay(self, x: Tensor, scale: float, token_ids: Tensor, given: Tensor) -> Tensor:
        return torch.where((token_ids == GIVEN)[:, None], given, x if scale == 1 else x * scale)

    def new_lora_bank(self, room: LoraRoom, inputs: int, outputs: Sequence[int]) -> DenseLoras:
        return DenseLoras(room, inputs, outputs, self.activation_dtype, self.device)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def between(self, function: Callable[[Tensor], Tensor], x: Tensor, width: int) -> Tensor:
        return function(x)

    def slab_order(self, tokens_per_block: int, head_size: int) -> np.ndarray:
        return np.tile(
            np.arange(tokens_per_block * head_size).reshape(tokens_per_block, head_size), (2, 1, 1)
        )


@dataclass
class ReferenceAttentionMetadata(AttentionMetadata):
    spans: Sequence[Span]


class ReferenceKernels(DenseKernels):
    def build_attn_metadata(
        self, spans: Sequence[Span], tokens_per_block: int
    ) -> ReferenceAttentionMetadata:
        return ReferenceAttentionMetadata(spans)

    def linear(
        self,
        x: Tensor,
        matrix: DenseMatrix,
        residual: Tensor | None = None,
        loras: tuple[DenseLoras, ReferenceAttentionMetadata] | None = None,
    ) -> Tensor:
        product = matrix.activate(functional.linear(x, matrix.weight, matrix.bias))
        if loras:
            product += loras[0].deltas(x, loras[1].spans)
        if matrix.gate:
            gate, up = product.chunk(2, dim=-1)
            product = _GATES[matrix.gate](gate) * up
        return product if residual is None else product + residual

    def mix_experts(
        self,
        x: Tensor,
        logits: Tensor,
        choice: ExpertChoice,
        inner: DenseMatrix,
        outer: DenseMatrix,
        residual: Tensor | None,
    ) -> Tensor:
        chosen = logits.argsort(dim=1, descending=True, stable=True)[:, : choice.per_row]
        shares = logits.float().softmax(1).gather(1, chosen)
        if choice.normalizes:
            shares /= shares.sum(1, keepdim=True)
        total = (
            torch.zeros_like(x, dtype=torch.float32)
            if residual is None
            else residual.to(torch.float32, copy=True)
        )
        for expert in chosen.unique().tolist():
            rows, ranks = (chosen == expert).nonzero(as_tuple=True)
            hidden = self.linear(x[rows], inner._replace(weight=inner.weight[expert]))
            total[rows] += shares[rows, ranks, None] * self.linear(
                hidden, outer._replace(weight=outer.weight[expert])
            )
        return total.to(x.dtype)

    def rms_norm(
        self, x: Tensor, weight: Tensor, epsilon: float, residual: Tensor | None = None
    ) -> Tensor:
        normed = functional.rms_norm(x.float(), weight.shape, weight, epsilon)
        return (normed if residual is None else normed + residual).to(x.dtype)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        return functional.layer_norm(x.float(), weight.shape, weight, bias, epsilon).to(x.dtype)

    def rotate_and_store(
        self,
        qkv: Tensor,
        cos_sin: Tensor | None,
        cache: Tensor,
        attn_metadata: ReferenceAttentionMetadata,
        norms: HeadNorms | None = None,
    ) -> None:
        kv_heads, tokens_per_block = cache.shape[2:4]
        if norms:
            queries = qkv[:, : -2 * kv_heads]
            keys = qkv[:, -2 * kv_heads : -kv_heads]
            queries.copy_(self.rms_norm(queries, norms.query_weight, norms.epsilon))
            keys.copy_(self.rms_norm(keys, norms.key_weight, norms.epsilon))
        if cos_sin is not None:
            cos = cos_sin[:, :1]
            sin = cos_sin[:, 1:]
            low, high = qkv[:, :-kv_heads].float().chunk(2, dim=-1)
            qkv[:, :-kv_heads] = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
        found = [
            _slots(span, np.array(span.row_places()), tokens_per_block)
            for span in attn_metadata.spans
        ]
        blocks, slots = torch.cat(found, dim=1).to(self.device)
        cache[blocks, :, :, slots] = narrowed(
            qkv[:, -2 * kv_heads :].unflatten(1, (2, kv_heads)), cache.dtype
        )

    def attend(
        self,
        qkv: Tensor,
        cache: Tensor,
        attn_metadata: ReferenceAttentionMetadata,
        window: SlidingWindow | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        queries = qkv[:, : -2 * cache.shape[2]].split([span.length for span in attn_metadata.spans])
        outputs = []
        for span, query in zip(attn_metadata.spans, queries, strict=True):
            visible = torch.ones(span.length, span.start + span.length, dtype=torch.bool).tril(
                span.start
            )
            visible[:, : span.num_encoded] = False
            if window:
                visible[:, window.sinks :] &= visible.triu(span.start + 1 - window.size)[
                    :, window.sinks :
                ]
            outputs.append(_mix(query, cache, span, visible, bias))
        return torch.cat(outputs)

    def attend_encoded(
        self,
        qkv: Tensor,
        query_heads: int,
        cache: Tensor,
        attn_metadata: ReferenceAttentionMetadata,
        bias: Tensor | None = None,
    ) -> Tensor:
        queries = qkv[:, :query_heads].split([span.length for span in attn_metadata.spans])
        outputs = [
            _mix(
                query,
                cache,
                span,
                torch.ones(span.length, span.num_encoded, dtype=torch.bool),
                bias,
            )
            for span, query in zip(attn_metadata.spans, queries, strict=True)
        ]
        return torch.cat(outputs)


def _slots(span: Span, places: np.ndarray, tokens_per_block: int) -> Tensor:
    """[2, places]: the block of each, and its slot in that block."""
    return torch.from_numpy(
        np.stack([np.array(span.blocks)[places // tokens_per_block], places % tokens_per_block])
    )


def _mix(
    queries: Tensor, cache: Tensor, span: Span, visible: Tensor, bias: Tensor | None
) -> Tensor:
    """`visible` is [rows, positions]. A position that no row sees is not read."""
    (seen,) = visible.any(0).nonzero(as_tuple=True)
    if not len(seen):
        return torch.zeros_like(queries).flatten(1)
    places = np.arange(visible.shape[1])
    if span.tree_slots and seen[-1] >= span.num_encoded:
        places[-len(span.tree_slots) :] = span.tree_slots
    blocks, slots = _slots(span, places[seen.numpy()], cache.shape[3]).to(cache.device)
    keys, values = cache[blocks, :, :, slots].permute(1, 2, 0, 3).float()
    mask = visible[:, seen].to(cache.device)
    if bias is not None:
        window_policy = bias.shape[1] // 2
        distances = seen - torch.arange(span.start, span.start + span.length)[:, None]
        mask = bias[
            :, (window_policy + distances.clamp(-window_policy, window_policy)).to(cache.device)
        ].masked_fill(~mask, -torch.inf)
    mixed = functional.scaled_dot_product_attention(
        queries.float().transpose(0, 1), keys, values, attn_mask=mask, enable_gqa=True
    )
    return mixed.transpose(0, 1).flatten(1).to(queries.dtype)
