"""Encoder-decoder models, such as T5 and Whisper.

The keys and values of cross-attention are in a sequence's first KV slots, before its own. So they
are cached, shared, evicted and transferred as any other KV is. Only attention tells the two kinds
apart.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from baton.messages import MultiModalItem
from model_engine.config.cache_spec import CacheSpec
from model_engine.kernels.attention_backend import LayerCache, Span
from model_engine.kv_cache.tensors import KvLayout, KvTensors
from model_engine.layers.attention import Attention, CrossAttention, SelfAttention
from model_engine.layers.forward_context import ForwardContext
from model_engine.layers.linear import (
    ColumnParallelLinear,
    LinearBase,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)
from model_engine.layers.mlp import Mlp
from model_engine.layers.vocab_parallel_embedding import VocabParallelEmbedding
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.interface import LanguageModel

_SCRATCH_BLOCK_SIZE = 16


Norm = Callable[[Tensor], Tensor]


class AttentionNames(NamedTuple):
    """Where a checkpoint has an attention block's weights."""

    norm: str  # the norm before the block
    prefix: str
    projections: tuple[str, str, str, str]  # under `prefix`: the query, key, value and output
    biased: tuple[str, ...] = ()  # those of `projections` that have a bias


class Seq2SeqLayer:
    """A pre-norm layer of either stack. Only a decoder's has cross-attention."""

    def __init__(
        self,
        model: "Seq2SeqModel",
        loader: WeightLoader,
        stack: str,
        index: int,
        bias: Tensor | None,
    ) -> None:
        is_decoder = stack == "decoder"
        scale = model.attention_scale
        names = model.name_attention(stack, index, is_cross=False)
        qkv_names = names.projections[:3]
        # An encoder's layers read no other's KV, so they all reuse the blocks of one layer.
        cache_layer = index if is_decoder else 0
        self.self_attn_norm = model.build_norm(loader, names.norm)
        self.self_attn = SelfAttention(
            QKVParallelLinear(loader, names.prefix, qkv_names, set(names.biased) & set(qkv_names)),
            Attention(loader, cache_layer, scale=scale, position_bias=bias, is_causal=is_decoder),
            _load_o_proj(loader, names),
        )
        self.cross_attn = None
        if is_decoder:
            names = model.name_attention(stack, index, is_cross=True)
            self.cross_attn_norm = model.build_norm(loader, names.norm)
            q_proj = _load_q_proj(loader, names)
            self.cross_attn = CrossAttention(
                loader, index, q_proj, _load_o_proj(loader, names), scale
            )
        self.mlp_norm, self.mlp = model.build_mlp(loader, stack, index)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        x = self.self_attn(self.self_attn_norm(x), context, residual=x)
        if self.cross_attn:
            x = self.cross_attn(self.cross_attn_norm(x), context, residual=x)
        return self.mlp(self.mlp_norm(x), context, residual=x)


class Encoder:
    """The encoder, and the decoder's cross-attention K and V projections.

    Only a worker that runs prefill needs them.
    """

    def __init__(
        self,
        model: "Seq2SeqModel",
        loader: WeightLoader,
        kv_dtype: torch.dtype,
        max_num_tokens: int,
    ) -> None:
        spec = loader.spec
        self._kernels = loader.kernels
        assert spec.encoder
        self.max_length = spec.encoder.max_length
        self.max_rows = max(max_num_tokens, self.max_length)  # in one batch
        self.blank_input = model.make_blank_input()
        self._embed = model.load_encoder_embedding(loader)
        bias = model.load_position_bias(loader, "encoder")
        self.layers = [
            Seq2SeqLayer(model, loader, "encoder", index, bias)
            for index in range(spec.encoder.num_layers)
        ]
        self._norm = model.build_final_norm(loader, "encoder")
        self._kv_projs = [
            _load_kv_proj(loader, model.name_attention("decoder", index, is_cross=True))
            for index in range(spec.num_layers)
        ]
        one_layer = replace(spec, cache=CacheSpec.from_layers(spec.cache.layers[:1]))
        self._scratch = KvLayout(one_layer, kv_dtype, _SCRATCH_BLOCK_SIZE)

    def __call__(self, mm_items: Sequence[MultiModalItem]) -> list[Tensor]:
        """Encodes each input, in batches of up to `max_rows`, since a step may have any number."""
        outputs: list[Tensor] = []
        batch: list[Tensor] = []
        num_rows = 0
        for rows in map(self._embed, mm_items):
            if num_rows + len(rows) > self.max_rows and batch:
                outputs += self.encode(batch)
                batch = []
                num_rows = 0
            batch.append(rows)
            num_rows += len(rows)
        return outputs + self.encode(batch)

    def encode(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Runs the layers on each input's rows, all in one batch."""
        num_blocks = (-(-len(rows) // _SCRATCH_BLOCK_SIZE) for rows in inputs)
        ends = list(accumulate(num_blocks, initial=0))
        spans = [
            Span(0, len(rows), range(first, end), num_encoded=len(rows))
            for rows, first, end in zip(inputs, ends, ends[1:], strict=False)
        ]
        [(_, blocks)] = KvTensors(self._scratch, ends[-1], self._kernels.device).layers
        x = torch.cat(list(inputs))
        cache = LayerCache(
            blocks, self._kernels.attention.build_metadata(spans, _SCRATCH_BLOCK_SIZE)
        )
        for layer in self.layers:
            x = layer(x, ForwardContext([cache]))
        return list(self._norm(x).split(list(map(len, inputs))))

    def store(self, rows: Tensor, spans: Sequence[Span], kv: KvTensors) -> None:
        """Writes each decoder layer's cross-attention KV for these rows of the encoder's output."""
        attn_metadata = self._kernels.attention.build_metadata(spans, kv.layout.tokens_per_block)
        head_dim = kv.layout.spec.head_dim
        for projection, (_, blocks) in zip(self._kv_projs, kv.layers, strict=True):
            self._kernels.attention.rotate_and_store(
                projection(rows).view(len(rows), -1, head_dim), None, blocks, attn_metadata
            )


class Seq2SeqModel(LanguageModel):
    """The decoder of an encoder-decoder model. `load_encoder` gives the rest.

    A family supplies its weight names, norms and positions. `stack` is "encoder" or "decoder".
    """

    attention_scale: float | None = None  # by default 1 / sqrt(head_dim)
    lm_head: VocabParallelEmbedding

    def __init__(self, loader: WeightLoader) -> None:
        super().__init__(loader)
        self._loader = loader
        self.load_tables(loader)
        bias = self.load_position_bias(loader, "decoder")
        self.layers = [
            Seq2SeqLayer(self, loader, "decoder", index, bias)
            for index in range(self.spec.num_layers)
        ]
        self._norm = self.build_final_norm(loader, "decoder")
        # The copy leaves out the encoder's checksums, since not every worker loads the encoder.
        self.checksums = self.checksums.copy()

    @abstractmethod
    def load_tables(self, loader: WeightLoader) -> None:
        """Loads `lm_head`, and what `embed` needs."""

    @abstractmethod
    def embed(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        """Returns the decoder's input embeddings."""

    @abstractmethod
    def name_attention(self, stack: str, layer: int, is_cross: bool) -> AttentionNames: ...

    @abstractmethod
    def build_mlp(self, loader: WeightLoader, stack: str, layer: int) -> tuple[Norm, Mlp]:
        """Returns a layer's MLP, after the norm that comes before it."""

    @abstractmethod
    def build_norm(self, loader: WeightLoader, name: str) -> Norm: ...

    @abstractmethod
    def build_final_norm(self, loader: WeightLoader, stack: str) -> Norm: ...

    @abstractmethod
    def load_encoder_embedding(self, loader: WeightLoader) -> Callable[[MultiModalItem], Tensor]:
        """Loads the function that turns an encoder input into the first layer's rows."""

    @abstractmethod
    def make_blank_input(self) -> MultiModalItem:
        """Returns a valid input to warm the encoder up with."""

    def load_position_bias(self, loader: WeightLoader, stack: str) -> Tensor | None:
        """Returns the relative position bias that Attention takes, if the family has one."""
        return None

    def load_encoder(self, kv_dtype: torch.dtype, max_num_tokens: int) -> Encoder:
        return Encoder(self, self._loader, kv_dtype, max_num_tokens)

    def hidden_states(
        self,
        token_ids: Tensor,
        positions: Tensor,
        inputs_embeds: Tensor,
        caches: Sequence[LayerCache],
    ) -> Tensor:
        context = ForwardContext(caches)
        self.debug_tensors.begin_step(token_ids=token_ids, positions=positions)
        x = self.debug_tensors("embeddings", self.embed(token_ids, positions))
        for index, layer in enumerate(self.layers):
            x = self.debug_tensors(f"layers.{index}", layer(x, context))
        return x

    def logits(self, hidden_states: Tensor) -> Tensor:
        return self.debug_tensors("logits", self.lm_head.logits(self._norm(hidden_states)))


def _load_q_proj(loader: WeightLoader, names: AttentionNames) -> LinearBase:
    spec = loader.spec
    name = names.projections[0]
    return ColumnParallelLinear(
        loader, f"{names.prefix}.{name}", spec.hidden_size, spec.q_size, name in names.biased
    )


def _load_kv_proj(loader: WeightLoader, names: AttentionNames) -> LinearBase:
    spec = loader.spec
    kv_names = names.projections[1:3]
    biased = set(names.biased) & set(kv_names)
    return MergedColumnParallelLinear(
        loader, names.prefix, kv_names, spec.hidden_size, spec.q_size, biased
    )


def _load_o_proj(loader: WeightLoader, names: AttentionNames) -> LinearBase:
    spec = loader.spec
    name = names.projections[3]
    return RowParallelLinear(
        loader, f"{names.prefix}.{name}", spec.q_size, spec.hidden_size, name in names.biased
    )
