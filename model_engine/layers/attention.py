"""Attention over the paged KV cache, for this rank's heads."""

from collections.abc import Collection
from dataclasses import dataclass

from torch import Tensor

from model_engine.kernels.attention_backend import HeadNorms
from model_engine.layers.forward_context import ForwardContext
from model_engine.layers.linear import LinearBase, QKVParallelLinear, RowParallelLinear
from model_engine.layers.rotary_embedding import RotaryEmbedding
from model_engine.loader.weight_loader import WeightLoader


class Attention:
    """Applies any head norms and RoPE, stores a step's K and V, and attends.

    `layer` is the index of its cache spec, which gives the window. `AttentionBackend.attend`
    specifies `scale`, `softcap` and `position_bias`. An encoder's attention is not causal.
    """

    def __init__(
        self,
        loader: WeightLoader,
        layer: int,
        rotary_emb: RotaryEmbedding | None = None,
        *,
        head_norms: HeadNorms | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        position_bias: Tensor | None = None,
        is_causal: bool = True,
    ) -> None:
        self._backend = loader.kernels.attention
        self._layer = layer
        self._cache_spec = loader.spec.cache.layers[layer]
        self._rotary_emb = rotary_emb
        self._head_norms = head_norms
        self._scale = scale
        self._softcap = softcap
        self._position_bias = position_bias
        self._is_causal = is_causal

    def __call__(self, qkv: Tensor, context: ForwardContext) -> Tensor:
        """Takes each row's queries, keys and values, end to end. It overwrites them."""
        backend = self._backend
        blocks, attn_metadata = context.get_cache(self._layer)
        qkv = qkv.view(len(qkv), -1, self._cache_spec.head_dim)
        cos_sin = context.look_up_positions(self._rotary_emb) if self._rotary_emb else None
        backend.rotate_and_store(qkv, cos_sin, blocks, attn_metadata, self._head_norms)
        bias = self._position_bias
        if not self._is_causal:
            num_heads = qkv.shape[1] - 2 * blocks.shape[2]
            return backend.attend_encoded(qkv, num_heads, blocks, attn_metadata, bias, self._scale)
        window = self._cache_spec.window
        return backend.attend(qkv, blocks, attn_metadata, window, bias, self._scale, self._softcap)


@dataclass
class SelfAttention:
    """An attention block: the QKV projection, attention, and the output projection."""

    qkv_proj: LinearBase
    attn: Attention
    o_proj: LinearBase

    def __call__(
        self, hidden_states: Tensor, context: ForwardContext, residual: Tensor | None = None
    ) -> Tensor:
        qkv = self.qkv_proj(hidden_states, context)
        return self.o_proj(self.attn(qkv, context), context, residual)


class CrossAttention:
    """A decoder's attention block over an encoder's output, whose KV is in the cache already."""

    def __init__(
        self,
        loader: WeightLoader,
        layer: int,
        q_proj: LinearBase,
        o_proj: LinearBase,
        scale: float | None = None,
    ) -> None:
        self._backend = loader.kernels.attention
        self._layer = layer
        self._head_dim = loader.spec.cache.layers[layer].head_dim
        self._scale = scale
        self.q_proj = q_proj
        self.o_proj = o_proj

    def __call__(self, hidden_states: Tensor, context: ForwardContext, residual: Tensor) -> Tensor:
        queries = self.q_proj(hidden_states, context).view(len(hidden_states), -1, self._head_dim)
        blocks, attn_metadata = context.get_cache(self._layer)
        output = self._backend.attend_encoded(
            queries, queries.shape[1], blocks, attn_metadata, scale=self._scale
        )
        return self.o_proj(output, context, residual)


def load_self_attention(
    loader: WeightLoader, prefix: str, attn: Attention, bias: bool | Collection[str] = False
) -> SelfAttention:
    """Loads `q_proj`, `k_proj`, `v_proj` and `o_proj` under `prefix`, around `attn`.

    `bias` is true, false, or the names that have one.
    """
    spec = loader.spec
    names = "q_proj", "k_proj", "v_proj"
    if isinstance(bias, bool):
        bias = (*names, "o_proj") if bias else ()
    return SelfAttention(
        QKVParallelLinear(loader, prefix, names, bias=set(bias).intersection(names)),
        attn,
        RowParallelLinear(
            loader, f"{prefix}.o_proj", spec.q_size, spec.hidden_size, "o_proj" in bias
        ),
    )
