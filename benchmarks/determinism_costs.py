"""The kernels that identical answers make prefill use, beside those that it would otherwise use.

Prefill must round as decode does. So latent attention is absorbed and not expanded, and a recurrent
layer scans token by token and not in chunks. `architectures.py` times one layer of each form.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from benchmarks.recurrent_layers import RecurrentCase, RecurrentShape
from model_engine.config.cache_spec import KvSpec, LatentSpec, RecurrentSpec
from model_engine.config.model_spec import ModelSpec
from model_engine.kernels.attention_backend import AttentionMetadata, Span
from model_engine.kernels.interface import Kernels
from model_engine.kernels.latent_backend import LatentCache, LatentKeys

_TOKENS_PER_BLOCK = 16

Work = Callable[[], object]


class Forms(NamedTuple):
    """One layer's work for a whole prompt, in two forms. Baton's is a call for each chunk."""

    deterministic: list[Work]
    other: list[Work]
    num_layers: int  # how many layers do that work in a prefill


def build_scan_forms(spec: ModelSpec, kernels: Kernels, length: int, chunk_tokens: int) -> Forms:
    """Returns Baton's scan, and transformers' chunked one. Both include the convolution."""
    layers = [layer for layer in spec.cache.layers if isinstance(layer, RecurrentSpec)]
    shape = RecurrentShape(layers[0], is_mamba=spec.model_type == "nemotron_h")
    ours: list[Work] = [
        RecurrentCase(shape, kernels, 1, span.length).operation(span.start)
        for span in _cut_prompt(length, chunk_tokens)
    ]
    return Forms(
        ours, [RecurrentCase(shape, kernels, 1, length).scan_with_transformers], len(layers)
    )


def build_attention_forms(config: Any, kernels: Kernels, length: int, chunk_tokens: int) -> Forms:
    """Returns absorbed and expanded latent attention, for a transformers config.

    A sparse model's indexer is in neither, since both need it. Its expanded form is dense, as the
    ordinary kernel takes no selection.
    """
    layer = _LatentLayer(config, kernels, length)
    spans = _cut_prompt(length, chunk_tokens)
    return Forms(
        deterministic=[layer.prepare_absorbed(span) for span in spans],
        other=[layer.prepare_expanded(span) for span in spans],
        num_layers=config.num_hidden_layers - 1,  # the last attends only for the last row
    )


class _LatentLayer:
    """Random weights and caches for one layer of latent attention, in both forms."""

    def __init__(self, config: Any, kernels: Kernels, length: int) -> None:
        self._config = config
        self._kernels = kernels
        self._num_blocks = -(-length // _TOKENS_PER_BLOCK)
        self._num_heads = config.num_attention_heads
        latent_size = config.kv_lora_rank
        key_up = _random_weight(self._num_heads, config.qk_nope_head_dim, latent_size)
        value_up = _random_weight(self._num_heads, config.v_head_dim, latent_size)
        self._key_up = kernels.pack_experts(key_up.mT.contiguous())
        self._value_up = kernels.pack_experts(value_up)
        self._kv_b_proj = kernels.pack(torch.cat([key_up, value_up], dim=1).flatten(0, 1))
        self._latents = self._random_blocks(LatentSpec(latent_size + config.qk_rope_head_dim))
        # The ordinary kernel has one head size. The mean of a key's and a value's is as much work.
        self._head_size = (config.qk_head_dim + config.v_head_dim) // 2
        self._kv = self._random_blocks(KvSpec(self._num_heads, self._head_size))

    def prepare_absorbed(self, span: Span) -> Work:
        config = self._config
        kernels = self._kernels
        attn_metadata = kernels.attention.build_metadata([span], _TOKENS_PER_BLOCK)
        selected = self._select(span, attn_metadata) if hasattr(config, "index_topk") else None
        keys = LatentKeys(LatentCache(self._latents, attn_metadata), selected=selected)
        queries = torch.randn(span.length, self._num_heads, config.qk_head_dim)
        scale = config.qk_head_dim**-0.5

        def attend() -> None:
            absorbed = kernels.batched_linear(queries, self._key_up)
            output = kernels.latent.attend(absorbed, [keys], config.kv_lora_rank, scale)
            kernels.batched_linear(output, self._value_up)

        return attend

    def prepare_expanded(self, span: Span) -> Work:
        """Each token is expanded once, as if its keys and values stayed for the whole prefill."""
        kernels = self._kernels
        attn_metadata = kernels.attention.build_metadata([span], _TOKENS_PER_BLOCK)
        latent = torch.randn(span.length, self._config.kv_lora_rank)
        qkv = torch.randn(span.length, 3 * self._num_heads, self._head_size)

        def attend() -> None:
            kernels.linear(latent, self._kv_b_proj)
            kernels.attention.rotate_and_store(qkv, None, self._kv, attn_metadata)
            kernels.attention.attend(qkv, self._kv, attn_metadata)

        return attend

    def _select(self, span: Span, attn_metadata: AttentionMetadata) -> torch.Tensor:
        config = self._config
        cache = LatentCache(self._random_blocks(LatentSpec(config.index_head_dim)), attn_metadata)
        queries = torch.randn(span.length, config.index_n_heads, config.index_head_dim)
        head_weights = torch.randn(span.length, config.index_n_heads)
        return self._kernels.latent.select_top_k(queries, head_weights, cache, config.index_topk)

    def _random_blocks(self, spec: KvSpec | LatentSpec) -> torch.Tensor:
        """The last block is spare, because a kernel may read a little past a block."""
        shape = self._num_blocks + 1, *spec.block_shape(_TOKENS_PER_BLOCK)
        return torch.randn(shape, dtype=self._kernels.weight_dtype)


def _random_weight(*shape: int) -> torch.Tensor:
    return torch.randn(shape) * shape[-1] ** -0.5


def _cut_prompt(length: int, chunk_tokens: int) -> list[Span]:
    table = range(-(-length // _TOKENS_PER_BLOCK))
    starts = range(0, length, chunk_tokens)
    return [Span(start, min(chunk_tokens, length - start), table) for start in starts]
