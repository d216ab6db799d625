"""DeepSeek V4's attention: a sliding window of tokens, and a compressed cache of all the rest.

All heads share one vector for each token, which is both its key and its value. A layer may also
pool each group of tokens into one such vector, an *entry*. With heavily compressed attention (HCA)
a token attends to all entries. With compressed sparse attention (CSA) the groups are small, and an
indexer selects among them.
"""

from functools import partial

import torch
from torch import Tensor

from baton.errors import ConfigError
from baton.messages import SlidingWindow
from model_engine.checkpoint.reader import MatrixShard
from model_engine.config.cache_spec import LatentSpec
from model_engine.config.model_config import ModelConfig
from model_engine.kernels.attention_backend import AttentionMetadata
from model_engine.kernels.interface import Kernels
from model_engine.kernels.latent_backend import LatentCache, LatentKeys
from model_engine.layers.attention import load_sinks
from model_engine.layers.forward_context import ForwardContext
from model_engine.layers.latent_attention import LatentCacheLookup
from model_engine.layers.linear import (
    ColumnParallelLinear,
    LinearBase,
    ReplicatedLinear,
    RowParallelLinear,
    UnquantizedLinear,
    cut_rows,
    section_by_head,
)
from model_engine.layers.norm import GroupedRMSNorm, RMSNorm
from model_engine.layers.rotary_embedding import RotaryEmbedding, get_rope
from model_engine.loader.weight_loader import WeightLoader

# These are the values of `layer_types`.
SLIDING = "sliding_attention"
CSA = "compressed_sparse_attention"
HCA = "heavily_compressed_attention"
# These are where the compressor's two caches and the indexer's two start among a layer's.
_COMPRESSOR_CACHES = 1
_INDEXER_CACHES = 3


def read_layer_caches(config: ModelConfig, layer_type: str) -> list[LatentSpec]:
    """Returns a layer's caches: its window's, then two for its compressor and two for its indexer.

    A compressor's first has the values and gates of the tokens that it may still have to pool.
    """
    caches = [LatentSpec(config.head_dim, SlidingWindow(config.sliding_window))]
    sizes = {SLIDING: [], HCA: [config.head_dim], CSA: [config.head_dim, config.index_head_dim]}
    for size in sizes[layer_type]:
        group_size = config.compress_rates[layer_type]
        num_groups = 2 if layer_type == CSA else 1  # which one entry pools
        window = SlidingWindow(num_groups * group_size)
        # For each entry that a token is pooled into, it has a value and a gate.
        caches.append(LatentSpec(2 * num_groups * size, window, is_float32=True))
        caches.append(LatentSpec(size, tokens_per_entry=group_size))
    return caches


class Compressor:
    """Stores an entry for each group of tokens that a step completes.

    Its two caches are those at `first_cache`. An entry has the RoPE of its group's first token.
    """

    def __init__(
        self, loader: WeightLoader, prefix: str, first_cache: int, rope: RotaryEmbedding
    ) -> None:
        self._kernels = loader.kernels
        self._tokens = LatentCacheLookup(loader, first_cache)
        self._entries = LatentCacheLookup(loader, first_cache + 1)
        size = self._entries.spec.size
        group_size = self._entries.spec.tokens_per_entry
        width = self._tokens.spec.size // 2
        self._overlaps = width > size
        self._rope = loader.share(
            ("group rope", group_size), lambda: partial(rope.look_up_earlier, group_size - 1)
        )
        shards = [
            MatrixShard.whole(f"{prefix}.{name}", width, loader.spec.hidden_size)
            for name in ("wkv", "wgate")
        ]
        self.kv_gate_proj = LinearBase(loader, shards)
        self._position_bias = loader.load_tensor(
            f"{prefix}.ape", group_size, width, dtype=torch.float32
        )
        self.norm = RMSNorm(loader, f"{prefix}.norm", loader.config.rms_norm_eps, size=size)

    def __call__(
        self, hidden_states: Tensor, context: ForwardContext
    ) -> LatentCache[AttentionMetadata]:
        """Returns the cache of entries."""
        backend = self._kernels.latent
        tokens = self._tokens(context)
        backend.store(self.kv_gate_proj(hidden_states, context), None, tokens)
        pooled = self.norm(backend.compress(tokens, self._position_bias, self._overlaps))
        _rotate_tail(self._kernels, pooled[:, None], context.look_up_positions(self._rope))
        entries = self._entries(context)
        backend.store(pooled, None, entries)
        return entries


class CompressedIndexer:
    """The lightning indexer, over entries that a compressor of its own makes."""

    def __init__(
        self, loader: WeightLoader, prefix: str, first_cache: int, rope: RotaryEmbedding
    ) -> None:
        config = loader.config
        num_heads = config.index_n_heads
        self._kernels = loader.kernels
        self._head_dim = config.index_head_dim
        self._top_k = config.index_topk
        self._rope = rope
        self.compressor = Compressor(loader, f"{prefix}.compressor", first_cache, rope)
        self.wq_b = ReplicatedLinear(
            loader, f"{prefix}.wq_b", config.q_lora_rank, num_heads * self._head_dim
        )
        self.weights_proj = UnquantizedLinear(
            loader, f"{prefix}.weights_proj", loader.spec.hidden_size, num_heads
        )

    def __call__(self, hidden_states: Tensor, q_latent: Tensor, context: ForwardContext) -> Tensor:
        entries = self.compressor(hidden_states, context)
        queries = self.wq_b(q_latent, context).view(len(q_latent), -1, self._head_dim)
        _rotate_tail(self._kernels, queries, context.look_up_positions(self._rope))
        head_weights = self.weights_proj(hidden_states)
        return self._kernels.latent.select_top_k(queries, head_weights, entries, self._top_k)


class CompressedAttention:
    """An attention block of any of the three types.

    Its output projection has two steps, the first for each group of heads on its own. Tensor ranks
    shard it by those groups.
    """

    def __init__(self, loader: WeightLoader, prefix: str, layer: int) -> None:
        config = loader.config
        spec = loader.spec
        layer_type = config.layer_types[layer]
        first_cache = spec.cache.indices(layer).start
        epsilon = config.rms_norm_eps
        q_rank = config.q_lora_rank
        self._kernels = loader.kernels
        self._head_dim = spec.head_dim
        self._window = config.sliding_window
        self._tokens = LatentCacheLookup(loader, first_cache)
        rope_type = "main" if layer_type == SLIDING else "compress"
        self._rope = get_rope(loader, rope_type, may_be_partial=True)
        self._sinks = load_sinks(loader, f"{prefix}.attn_sink")

        self.wq_a = ReplicatedLinear(loader, f"{prefix}.wq_a", spec.hidden_size, q_rank)
        self.q_norm = RMSNorm(loader, f"{prefix}.q_norm", epsilon, size=q_rank)
        self.wq_b = ColumnParallelLinear(loader, f"{prefix}.wq_b", q_rank, spec.q_size)
        self.head_norm = GroupedRMSNorm(
            loader, torch.ones(len(self._sinks), spec.head_dim), epsilon
        )
        self.wkv = ReplicatedLinear(loader, f"{prefix}.wkv", spec.hidden_size, spec.head_dim)
        # transformers saves this under the first name, and DeepSeek under the second.
        kv_norm = loader.find_name(f"{prefix}.norm.weight", f"{prefix}.kv_norm.weight")
        self.kv_norm = RMSNorm(loader, kv_norm.removesuffix(".weight"), epsilon, size=spec.head_dim)
        self.compressor = None
        self.indexer = None
        if layer_type != SLIDING:
            self.compressor = Compressor(
                loader, f"{prefix}.compressor", first_cache + _COMPRESSOR_CACHES, self._rope
            )
        if layer_type == CSA:
            self.indexer = CompressedIndexer(
                loader, f"{prefix}.indexer", first_cache + _INDEXER_CACHES, self._rope
            )
        group_shards = _shard_groups(loader, f"{prefix}.wo_a")
        self._num_groups = len(group_shards)
        # `batched_linear` takes each group's matrix as if it were an expert's.
        self._wo_a = loader.load_experts([[shard] for shard in group_shards])
        self.wo_b = RowParallelLinear(
            loader, f"{prefix}.wo_b", config.o_groups * config.o_lora_rank, spec.hidden_size
        )

    def __call__(
        self, hidden_states: Tensor, context: ForwardContext, residual: Tensor | None = None
    ) -> Tensor:
        kernels = self._kernels
        num_rows = len(hidden_states)
        cos_sin = context.look_up_positions(self._rope)
        q_latent = self.q_norm(self.wq_a(hidden_states, context))

        kv = self.kv_norm(self.wkv(hidden_states, context))
        _rotate_tail(kernels, kv[:, None], cos_sin)
        tokens = self._tokens(context)
        kernels.latent.store(kv, None, tokens)
        keys = [LatentKeys(tokens, window=self._window)]
        if self.compressor:
            entries = self.compressor(hidden_states, context)
            selected = self.indexer(hidden_states, q_latent, context) if self.indexer else None
            keys.append(LatentKeys(entries, selected=selected))

        queries = self.head_norm(self.wq_b(q_latent, context)).view(num_rows, -1, self._head_dim)
        _rotate_tail(kernels, queries, cos_sin)
        scale = self._head_dim**-0.5
        output = kernels.latent.attend(queries, keys, self._head_dim, scale, self._sinks)
        # The values have RoPE too. Undoing the query's leaves them with relative positions.
        _rotate_tail(kernels, output, cos_sin, inverse=True)
        grouped = kernels.batched_linear(output.view(num_rows, self._num_groups, -1), self._wo_a)
        return self.wo_b(grouped.flatten(1), context, residual)


def _rotate_tail(kernels: Kernels, heads: Tensor, cos_sin: Tensor, inverse: bool = False) -> None:
    """Applies interleaved RoPE to the last elements of each head."""
    first = heads.shape[2] - 2 * cos_sin.shape[2]
    kernels.rotate(heads, cos_sin, first, interleaved=True, inverse=inverse)


def _shard_groups(loader: WeightLoader, name: str) -> list[MatrixShard]:
    """Returns the first output projection of each of this rank's groups of heads."""
    num_groups = loader.config.o_groups
    rank = loader.config.o_lora_rank
    if num_groups % loader.shard.tp_size:
        raise ConfigError(f"tensor_parallel_size must divide the model's o_groups, {num_groups}")
    rows = section_by_head(loader.shard.local_range(num_groups), rank, 0, rank)
    return cut_rows(name, (num_groups * rank, loader.spec.q_size // num_groups), rows)
