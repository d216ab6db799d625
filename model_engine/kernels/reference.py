"""The kernels in plain PyTorch, which the CPU and CUDA back ends are tested against.

`interface.py` specifies each method. The CUDA back end shares `DenseKernels` and `DenseMatrix`.
"""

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
from model_engine.kernels.dense_loras import DenseLoraBank
from model_engine.kernels.interface import (
    INPUTS_EMBEDS_ID,
    AttentionMetadata,
    HeadNorms,
    LoraCapacity,
    MoeRouterConfig,
    Span,
)
from model_engine.quantization.scaled_weight import ScaledWeight, Weight, saturating_cast

_GATES: dict[Gate, Callable[[Tensor], Tensor]] = {
    Gate.SILU: functional.silu,
    Gate.GELU: partial(functional.gelu, approximate="tanh"),
}
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.RELU: functional.relu,
    Activation.GELU: functional.gelu,
}


class DenseMatrix(NamedTuple):
    """A packed weight that is a plain tensor, with what `linear` applies after the matmul."""

    weight: Tensor  # [outputs, inputs], or [experts, outputs, inputs]
    bias: Tensor | None
    gate: Gate
    activation: Activation
    scales: Tensor | None = None  # [groups, outputs], if the back end keeps 8 bits
    group: int = 0  # how many inputs share a scale

    def activate(self, x: Tensor) -> Tensor:
        return _ACTIVATIONS[self.activation](x) if self.activation else x


class DenseKernels:
    """The operations that the reference and CUDA back ends share, in plain PyTorch."""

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
        floats = weight.dequantize() if isinstance(weight, ScaledWeight) else weight
        floats = floats.to(self.device, self.activation_dtype)
        if bias is not None:
            bias = bias.to(self.device, self.activation_dtype)
        return DenseMatrix(floats, bias, gate, activation)

    def pack_experts(self, weights: Iterable[Weight], gate: Gate = Gate.NONE) -> DenseMatrix:
        matrices = [self.pack(weight, gate=gate) for weight in weights]
        scales = [matrix.scales for matrix in matrices if matrix.scales is not None]
        stacked = torch.stack([matrix.weight for matrix in matrices])
        return matrices[0]._replace(weight=stacked, scales=torch.stack(scales) if scales else None)

    def embed(self, token_ids: Tensor, table: DenseMatrix) -> Tensor:
        return table.weight[token_ids]

    def merge_inputs_embeds(
        self, x: Tensor, scale: float, token_ids: Tensor, inputs_embeds: Tensor
    ) -> Tensor:
        has_embeds = (token_ids == INPUTS_EMBEDS_ID)[:, None]
        return torch.where(has_embeds, inputs_embeds, x if scale == 1 else x * scale)

    def new_lora_bank(
        self, capacity: LoraCapacity, inputs: int, outputs: Sequence[int]
    ) -> DenseLoraBank:
        return DenseLoraBank(capacity, inputs, outputs, self.activation_dtype, self.device)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def run_eager(self, function: Callable[[Tensor], Tensor], x: Tensor, width: int) -> Tensor:
        return function(x)

    def slab_order(self, tokens_per_block: int, head_size: int) -> np.ndarray:
        offsets = np.arange(tokens_per_block * head_size).reshape(tokens_per_block, head_size)
        return np.tile(offsets, (2, 1, 1))


@dataclass
class ReferenceAttentionMetadata(AttentionMetadata):
    """The reference back end's attention metadata: the spans themselves."""

    spans: Sequence[Span]


class ReferenceKernels(DenseKernels):
    """The reference back end. It runs on any device, and is written for clarity, not speed."""

    def build_attn_metadata(
        self, spans: Sequence[Span], tokens_per_block: int
    ) -> ReferenceAttentionMetadata:
        return ReferenceAttentionMetadata(spans)

    def linear(
        self,
        x: Tensor,
        matrix: DenseMatrix,
        residual: Tensor | None = None,
        loras: tuple[DenseLoraBank, ReferenceAttentionMetadata] | None = None,
    ) -> Tensor:
        out = matrix.activate(functional.linear(x, matrix.weight, matrix.bias))
        if loras:
            bank, attn_metadata = loras
            out += bank.compute_deltas(x, attn_metadata.spans)
        if matrix.gate:
            gate, up = out.chunk(2, dim=-1)
            out = _GATES[matrix.gate](gate) * up
        return out if residual is None else out + residual

    def fused_moe(
        self,
        x: Tensor,
        logits: Tensor,
        router_config: MoeRouterConfig,
        inner: DenseMatrix,
        outer: DenseMatrix,
        residual: Tensor | None,
    ) -> Tensor:
        top_ids = logits.argsort(dim=1, descending=True, stable=True)[:, : router_config.top_k]
        top_weights = logits.float().softmax(1).gather(1, top_ids)
        if router_config.renormalize:
            top_weights /= top_weights.sum(1, keepdim=True)
        if residual is None:
            total = torch.zeros_like(x, dtype=torch.float32)
        else:
            total = residual.to(torch.float32, copy=True)
        for expert in top_ids.unique().tolist():
            rows, ranks = (top_ids == expert).nonzero(as_tuple=True)
            hidden = self.linear(x[rows], inner._replace(weight=inner.weight[expert]))
            out = self.linear(hidden, outer._replace(weight=outer.weight[expert]))
            total[rows] += top_weights[rows, ranks, None] * out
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
        locations = [
            _locate_slots(span, np.array(span.row_slots()), tokens_per_block)
            for span in attn_metadata.spans
        ]
        blocks, offsets = torch.cat(locations, dim=1).to(self.device)
        keys_and_values = qkv[:, -2 * kv_heads :].unflatten(1, (2, kv_heads))
        cache[blocks, :, :, offsets] = saturating_cast(keys_and_values, cache.dtype)

    def attend(
        self,
        qkv: Tensor,
        cache: Tensor,
        attn_metadata: ReferenceAttentionMetadata,
        window: SlidingWindow | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        spans = attn_metadata.spans
        queries = qkv[:, : -2 * cache.shape[2]].split([span.length for span in spans])
        outputs = []
        for span, query in zip(spans, queries, strict=True):
            end = span.start + span.length
            visible = torch.ones(span.length, end, dtype=torch.bool).tril(span.start)
            visible[:, : span.num_encoded] = False
            if window:
                in_window = visible.triu(span.start + 1 - window.size)
                visible[:, window.num_sinks :] &= in_window[:, window.num_sinks :]
            outputs.append(_attend_span(query, cache, span, visible, bias))
        return torch.cat(outputs)

    def attend_encoded(
        self,
        qkv: Tensor,
        query_heads: int,
        cache: Tensor,
        attn_metadata: ReferenceAttentionMetadata,
        bias: Tensor | None = None,
    ) -> Tensor:
        spans = attn_metadata.spans
        queries = qkv[:, :query_heads].split([span.length for span in spans])
        outputs = []
        for span, query in zip(spans, queries, strict=True):
            visible = torch.ones(span.length, span.num_encoded, dtype=torch.bool)
            outputs.append(_attend_span(query, cache, span, visible, bias))
        return torch.cat(outputs)


def _locate_slots(span: Span, slots: np.ndarray, tokens_per_block: int) -> Tensor:
    """Returns [2, slots]: each slot's block, and its offset in that block."""
    blocks = np.array(span.blocks)[slots // tokens_per_block]
    return torch.from_numpy(np.stack([blocks, slots % tokens_per_block]))


def _attend_span(
    queries: Tensor, cache: Tensor, span: Span, visible: Tensor, bias: Tensor | None
) -> Tensor:
    """Returns one span's attention under the mask `visible`, which is [rows, positions].

    A position that no row sees is not read.
    """
    (key_positions,) = visible.any(0).nonzero(as_tuple=True)
    if not len(key_positions):
        return torch.zeros_like(queries).flatten(1)
    slots = np.arange(visible.shape[1])
    if span.tree_slots and key_positions[-1] >= span.num_encoded:
        slots[-len(span.tree_slots) :] = span.tree_slots
    locations = _locate_slots(span, slots[key_positions.numpy()], cache.shape[3])
    blocks, offsets = locations.to(cache.device)
    keys, values = cache[blocks, :, :, offsets].permute(1, 2, 0, 3).float()
    mask = visible[:, key_positions].to(cache.device)
    if bias is not None:
        max_distance = bias.shape[1] // 2
        distances = key_positions - torch.arange(span.start, span.start + span.length)[:, None]
        columns = max_distance + distances.clamp(-max_distance, max_distance)
        mask = bias[:, columns.to(cache.device)].masked_fill(~mask, -torch.inf)
    out = functional.scaled_dot_product_attention(
        queries.float().transpose(0, 1), keys, values, attn_mask=mask, enable_gqa=True
    )
    return out.transpose(0, 1).flatten(1).to(queries.dtype)
