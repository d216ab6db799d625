"""Paged attention in plain PyTorch, which the CPU's and the GPU's are tested against.

`AttentionBackend` in `attention_backend.py` specifies each method.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from baton.messages import SlidingWindow
from model_engine.kernels.attention_backend import AttentionMetadata, HeadNorms, Span
from model_engine.kernels.scaled_weight import saturating_cast


@dataclass
class ReferenceAttentionMetadata(AttentionMetadata):
    """The reference back end's attention metadata: the spans themselves."""

    spans: Sequence[Span]
    tokens_per_block: int


class ReferenceAttention:
    """The reference attention back end. It runs on any device, one span at a time."""

    def build_metadata(
        self, spans: Sequence[Span], tokens_per_block: int
    ) -> ReferenceAttentionMetadata:
        return ReferenceAttentionMetadata(spans, tokens_per_block)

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
            queries.copy_(_norm_heads(queries, norms.query_weight, norms.epsilon))
            keys.copy_(_norm_heads(keys, norms.key_weight, norms.epsilon))
        if cos_sin is not None:
            cos = cos_sin[:, :1]
            sin = cos_sin[:, 1:]
            rotated = qkv[:, :-kv_heads, : 2 * cos_sin.shape[2]]
            low, high = rotated.float().chunk(2, dim=-1)
            rotated.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1))
        locations = [
            _locate_slots(span, np.array(span.row_slots()), tokens_per_block)
            for span in attn_metadata.spans
        ]
        blocks, offsets = torch.cat(locations, dim=1).to(cache.device)
        keys_and_values = qkv[:, -2 * kv_heads :].unflatten(1, (2, kv_heads))
        cache[blocks, :, :, offsets] = saturating_cast(keys_and_values, cache.dtype)

    def attend(
        self,
        qkv: Tensor,
        cache: Tensor,
        attn_metadata: ReferenceAttentionMetadata,
        window: SlidingWindow | None = None,
        bias: Tensor | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        chunk_size: int | None = None,
        query_heads: int | None = None,
    ) -> Tensor:
        spans = attn_metadata.spans
        query_heads = query_heads or qkv.shape[1] - 2 * cache.shape[2]
        queries = qkv[:, :query_heads].split([span.length for span in spans])
        outputs = []
        for span, query in zip(spans, queries, strict=True):
            end = span.start + span.length
            visible = torch.ones(span.length, end, dtype=torch.bool).tril(span.start)
            visible[:, : span.num_encoded] = False
            if window:
                in_window = visible.triu(span.start + 1 - window.size)
                if chunk_size:
                    chunks = torch.arange(end) // chunk_size
                    in_window &= chunks == chunks[span.start :, None]
                visible[:, window.num_sinks :] &= in_window[:, window.num_sinks :]
            outputs.append(_attend_span(query, cache, span, visible, bias, scale, softcap, sinks))
        return torch.cat(outputs)

    def attend_encoded(
        self,
        qkv: Tensor,
        query_heads: int,
        cache: Tensor,
        attn_metadata: ReferenceAttentionMetadata,
        bias: Tensor | None = None,
        scale: float | None = None,
    ) -> Tensor:
        spans = attn_metadata.spans
        queries = qkv[:, :query_heads].split([span.length for span in spans])
        outputs = []
        for span, query in zip(spans, queries, strict=True):
            visible = torch.ones(span.length, span.num_encoded, dtype=torch.bool)
            outputs.append(_attend_span(query, cache, span, visible, bias, scale))
        return torch.cat(outputs)

    def slab_order(self, tokens_per_block: int, head_size: int) -> np.ndarray:
        return row_major_slab_order(tokens_per_block, head_size)


def row_major_slab_order(tokens_per_block: int, head_size: int) -> np.ndarray:
    """Returns the `slab_order` of a cache in which each token's key, and its value, is one row."""
    offsets = np.arange(tokens_per_block * head_size).reshape(tokens_per_block, head_size)
    return np.tile(offsets, (2, 1, 1))


def _norm_heads(heads: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return functional.rms_norm(heads.float(), weight.shape, weight, epsilon)


def _locate_slots(span: Span, slots: np.ndarray, tokens_per_block: int) -> Tensor:
    """Returns [2, slots]: each slot's block, and its offset in that block."""
    blocks = np.array(span.blocks)[slots // tokens_per_block]
    return torch.from_numpy(np.stack([blocks, slots % tokens_per_block]))


def _attend_span(
    queries: Tensor,
    cache: Tensor,
    span: Span,
    visible: Tensor,
    bias: Tensor | None,
    scale: float | None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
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
    heads = queries.float().transpose(0, 1)
    group_size = len(heads) // len(keys)
    scores = heads @ keys.repeat_interleave(group_size, dim=0).mT
    scores *= scale or queries.shape[2] ** -0.5
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if bias is not None:
        max_distance = bias.shape[1] // 2
        distances = key_positions - torch.arange(span.start, span.start + span.length)[:, None]
        columns = max_distance + distances.clamp(-max_distance, max_distance)
        scores += bias[:, columns.to(cache.device)]
    scores.masked_fill_(~visible[:, key_positions].to(cache.device), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, span.length, 1)], dim=-1)
    out = scores.softmax(-1)[..., : len(key_positions)] @ values.repeat_interleave(
        group_size, dim=0
    )
    return out.transpose(0, 1).flatten(1).to(queries.dtype)
