"""Encoder-decoder models, such as T5 and Whisper.

The keys and values of cross-attention are in a sequence's first KV slots, before its own. So they
are cached, shared, evicted and transferred as any other KV is. Only attention tells the two kinds
apart.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from baton.messages import MultiModalItem
from model_engine.kernels.interface import LayerCache, Span
from model_engine.kv_cache.tensors import KvLayout, KvTensors
from model_engine.layers.debug_tensors import DebugTensorRecorder
from model_engine.layers.encoder_layers import Linear, Norm, SelfAttention
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.decoder import decoder_debug_tensor_names

_SCRATCH_BLOCK_SIZE = 16


class AttentionWeights(NamedTuple):
    """An attention block's input norm, and a loader of its projections."""

    norm: Norm
    # This loads the projections whose letters it is given, fused: some of "qkv", or "o".
    projection: Callable[[str], Linear]


class MlpWeights(NamedTuple):
    """A pre-norm MLP block with a residual connection."""

    norm: Norm
    up_proj: Linear
    down_proj: Linear

    def __call__(self, x: Tensor) -> Tensor:
        return self.down_proj(self.up_proj(self.norm(x)), x)


class Seq2SeqArchitecture(Protocol):
    """What differs between encoder-decoder families: weight names, norms and positions.

    `stack` is "encoder" or "decoder".
    """

    loader: WeightLoader

    def attention(self, stack: str, layer: int, is_cross: bool) -> AttentionWeights: ...

    def mlp(self, stack: str, layer: int) -> MlpWeights: ...

    def final_norm(self, stack: str) -> Norm: ...

    def position_bias(self, stack: str) -> Tensor | None:
        """Returns the relative position bias that `attend` takes, if the family has one."""

    def load_encoder_embedding(self) -> Callable[[MultiModalItem], Tensor]:
        """Loads the function that turns an encoder input into the first layer's rows."""

    def blank_input(self) -> MultiModalItem:
        """Returns a valid input to warm the encoder up with."""

    def embed(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        """Returns the decoder's input embeddings."""

    def head(self, x: Tensor) -> Tensor:
        """Applies the LM head."""


class CrossAttention:
    """A decoder layer's attention to the encoder's output, whose KV `Encoder.store` has cached."""

    def __init__(self, loader: WeightLoader, weights: AttentionWeights) -> None:
        self._kernels = loader.kernels
        self._spec = loader.spec
        self._norm = weights.norm
        self.q_proj = weights.projection("q")
        self.o_proj = weights.projection("o")

    def __call__(self, x: Tensor, cache: LayerCache) -> Tensor:
        queries = self.q_proj(self._norm(x)).view(len(x), -1, self._spec.head_dim)
        return self.o_proj(self._kernels.attend_encoded(queries, self._spec.num_heads, *cache), x)


class Seq2SeqLayer:
    """A pre-norm layer of either stack. Only a decoder's has cross-attention."""

    def __init__(
        self, architecture: Seq2SeqArchitecture, stack: str, index: int, bias: Tensor | None
    ) -> None:
        loader = architecture.loader
        is_decoder = stack == "decoder"
        self._norm, projection = architecture.attention(stack, index, is_cross=False)
        self.self_attn = SelfAttention(loader, projection("qkv"), projection("o"), is_decoder, bias)
        self.cross_attn: CrossAttention | None = None
        if is_decoder:
            weights = architecture.attention(stack, index, is_cross=True)
            self.cross_attn = CrossAttention(loader, weights)
        self.mlp = architecture.mlp(stack, index)

    def __call__(self, x: Tensor, cache: LayerCache) -> Tensor:
        x = self.self_attn(self._norm(x), x, cache)
        return self.mlp(self.cross_attn(x, cache) if self.cross_attn else x)


class Encoder:
    """The encoder, and the decoder's cross-attention K and V projections.

    Only a worker that runs prefill needs them.
    """

    def __init__(
        self, architecture: Seq2SeqArchitecture, layout: KvLayout, max_num_tokens: int
    ) -> None:
        spec = architecture.loader.spec
        self._kernels = architecture.loader.kernels
        assert spec.encoder
        self.max_length = spec.encoder.max_length
        self.max_rows = max(max_num_tokens, self.max_length)  # in one batch
        self.blank_input = architecture.blank_input()
        self._embed = architecture.load_encoder_embedding()
        bias = architecture.position_bias("encoder")
        self.layers = [
            Seq2SeqLayer(architecture, "encoder", index, bias)
            for index in range(spec.encoder.num_layers)
        ]
        self._norm = architecture.final_norm("encoder")
        self._kv_projs = [
            architecture.attention("decoder", index, is_cross=True).projection("kv")
            for index in range(spec.num_layers)
        ]
        self._scratch = KvLayout(replace(spec, num_layers=1), layout.dtype, _SCRATCH_BLOCK_SIZE)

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
        cache = LayerCache(blocks, self._kernels.build_attn_metadata(spans, _SCRATCH_BLOCK_SIZE))
        for layer in self.layers:
            x = layer(x, cache)
        return list(self._norm(x).split(list(map(len, inputs))))

    def store(self, rows: Tensor, spans: Sequence[Span], kv: KvTensors) -> None:
        """Writes each decoder layer's cross-attention KV for these rows of the encoder's output."""
        attn_metadata = self._kernels.build_attn_metadata(spans, kv.layout.tokens_per_block)
        head_dim = kv.layout.spec.head_dim
        for projection, (_, blocks) in zip(self._kv_projs, kv.layers, strict=True):
            self._kernels.rotate_and_store(
                projection(rows).view(len(rows), -1, head_dim), None, blocks, attn_metadata
            )


class Seq2SeqDecoder:
    """The decoder of an encoder-decoder model. It implements LanguageModel."""

    def __init__(self, architecture: Seq2SeqArchitecture) -> None:
        loader = architecture.loader
        self._architecture = architecture
        self.debug_tensors = DebugTensorRecorder()
        self.spec = loader.spec
        self.kernels = loader.kernels
        self.communicator = loader.communicator
        self.loras = loader.loras
        bias = architecture.position_bias("decoder")
        self.layers = [
            Seq2SeqLayer(architecture, "decoder", index, bias)
            for index in range(self.spec.num_layers)
        ]
        self._norm = architecture.final_norm("decoder")
        # The copy leaves out the encoder's checksums, since not every worker loads the encoder.
        self.checksums = loader.checksums.copy()
        self.debug_tensor_names = decoder_debug_tensor_names(self.spec)

    def load_encoder(self, layout: KvLayout, max_num_tokens: int) -> Encoder:
        return Encoder(self._architecture, layout, max_num_tokens)

    def hidden_states(
        self,
        token_ids: Tensor,
        positions: Tensor,
        inputs_embeds: Tensor,
        caches: Sequence[LayerCache],
    ) -> Tensor:
        self.debug_tensors.begin_step(token_ids=token_ids, positions=positions)
        x = self.debug_tensors("embeddings", self._architecture.embed(token_ids, positions))
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            x = self.debug_tensors(f"layers.{index}", layer(x, cache))
        return x

    def logits(self, hidden_states: Tensor) -> Tensor:
        return self.debug_tensors(
            "logits", self._architecture.head(self._norm(hidden_states)).float()
        )
