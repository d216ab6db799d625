"""Encoder-decoder models. The keys and values of cross-attention lie in a sequence's first places, before its own.

So they are cached, shared, evicted and transferred as any other KV is. Only attention tells the two kinds apart.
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
from model_engine.models.decoder import decoder_tap_names

_SCRATCH_BLOCK_SIZE = 16


class AttentionWeights(NamedTuple):
    norm: Norm
    projection: Callable[[str], Linear]  # of some of "qkv", joined, or of "o"


class MlpWeights(NamedTuple):
    norm: Norm
    inner: Linear
    outer: Linear

    def __call__(self, x: Tensor) -> Tensor:
        return self.outer(self.inner(self.norm(x)), x)


class Seq2SeqArchitecture(Protocol):
    """What sets a family apart. `stack` is "encoder" or "decoder"."""

    loader: WeightLoader

    def attention(self, stack: str, layer: int, is_cross: bool) -> AttentionWeights: ...

    def mlp(self, stack: str, layer: int) -> MlpWeights: ...

    def final_norm(self, stack: str) -> Norm: ...

    def position_bias(self, stack: str) -> Tensor | None: ...

    def load_encoder_front(self) -> Callable[[MultiModalItem], Tensor]:
        """What gives the first layer its rows."""

    def blank_input(self) -> MultiModalItem:
        """A valid input for the encoder, to warm it up with."""

    def embed(self, token_ids: Tensor, positions: Tensor) -> Tensor: ...

    def head(self, x: Tensor) -> Tensor: ...


class CrossAttention:
    def __init__(self, loader: WeightLoader, weights: AttentionWeights) -> None:
        self._kernels = loader.kernels
        self._spec = loader.spec
        self._norm = weights.norm
        self._query = weights.projection("q")
        self._output = weights.projection("o")

    def __call__(self, x: Tensor, cache: LayerCache) -> Tensor:
        queries = self._query(self._norm(x)).view(len(x), -1, self._spec.head_size)
        return self._output(self._kernels.attend_encoded(queries, self._spec.num_heads, *cache), x)


class Seq2SeqLayer:
    def __init__(
        self, dialect: Seq2SeqArchitecture, stack: str, index: int, bias: Tensor | None
    ) -> None:
        loader = dialect.loader
        decodes = stack == "decoder"
        self._norm, projection = dialect.attention(stack, index, is_cross=False)
        self._attention = SelfAttention(loader, projection("qkv"), projection("o"), decodes, bias)
        self._cross = (
            CrossAttention(loader, dialect.attention(stack, index, is_cross=True))
            if decodes
            else None
        )
        self._mlp = dialect.mlp(stack, index)

    def __call__(self, x: Tensor, cache: LayerCache) -> Tensor:
        x = self._attention(self._norm(x), x, cache)
        return self._mlp(self._cross(x, cache) if self._cross else x)


class Encoder:
    """All that only a worker which reads prompts needs."""

    def __init__(self, dialect: Seq2SeqArchitecture, layout: KvLayout, max_num_tokens: int) -> None:
        spec = dialect.loader.spec
        self._kernels = dialect.loader.kernels
        assert spec.encoder
        self.max_length = spec.encoder.max_length
        self.max_rows = max(max_num_tokens, self.max_length)  # of one batch
        self.blank_input = dialect.blank_input()
        self._front = dialect.load_encoder_front()
        bias = dialect.position_bias("encoder")
        self._layers = [
            Seq2SeqLayer(dialect, "encoder", index, bias)
            for index in range(spec.encoder.num_layers)
        ]
        self._norm = dialect.final_norm("encoder")
        self._keys_and_values = [
            dialect.attention("decoder", at, True).projection("kv") for at in range(spec.num_layers)
        ]
        self._scratch = KvLayout(replace(spec, num_layers=1), layout.dtype, _SCRATCH_BLOCK_SIZE)

    def __call__(self, media: Sequence[MultiModalItem]) -> list[Tensor]:
        """Encodes each input, in batches of up to `max_rows`, since one step may begin any number of inputs."""
        outputs: list[Tensor] = []
        batch: list[Tensor] = []
        num_rows = 0
        for rows in map(self._front, media):
            if num_rows + len(rows) > self.max_rows and batch:
                outputs += self.encode(batch)
                batch = []
                num_rows = 0
            batch.append(rows)
            num_rows += len(rows)
        return outputs + self.encode(batch)

    def encode(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Runs the layers on each input's rows, all in one batch."""
        ends = list(
            accumulate((-(-len(rows) // _SCRATCH_BLOCK_SIZE) for rows in inputs), initial=0)
        )
        spans = [
            Span(0, len(rows), range(first, end), num_encoded=len(rows))
            for rows, first, end in zip(inputs, ends, ends[1:], strict=False)
        ]
        [(_, blocks)] = KvTensors(self._scratch, ends[-1], self._kernels.device).layers
        x = torch.cat(list(inputs))
        cache = LayerCache(blocks, self._kernels.build_attn_metadata(spans, _SCRATCH_BLOCK_SIZE))
        for layer in self._layers:
            x = layer(x, cache)
        return list(self._norm(x).split(list(map(len, inputs))))

    def store(self, rows: Tensor, spans: Sequence[Span], kv: KvTensors) -> None:
        """Writes every decoder layer's keys and values for these rows of its output."""
        attn_metadata = self._kernels.build_attn_metadata(spans, kv.layout.tokens_per_block)
        head_size = kv.layout.spec.head_size
        for projection, (_, blocks) in zip(self._keys_and_values, kv.layers, strict=True):
            self._kernels.rotate_and_store(
                projection(rows).view(len(rows), -1, head_size), None, blocks, attn_metadata
            )


class CrossDecoder:
    def __init__(self, dialect: Seq2SeqArchitecture) -> None:
        loader = dialect.loader
        self._dialect = dialect
        self.taps = DebugTensorRecorder()
        self.spec = loader.spec
        self.kernels = loader.kernels
        self.communicator = loader.communicator
        self.loras = loader.loras
        bias = dialect.position_bias("decoder")
        self._layers = [
            Seq2SeqLayer(dialect, "decoder", index, bias) for index in range(self.spec.num_layers)
        ]
        self._norm = dialect.final_norm("decoder")
        # without the encoder's, which not every worker loads
        self.checksums = loader.checksums.copy()
        self.tap_names = decoder_tap_names(self.spec)

    def load_encoder(self, layout: KvLayout, max_num_tokens: int) -> Encoder:
        return Encoder(self._dialect, layout, max_num_tokens)

    def hidden_states(
        self,
        token_ids: Tensor,
        positions: Tensor,
        inputs_embeds: Tensor,
        caches: Sequence[LayerCache],
    ) -> Tensor:
        self.taps.begin_step(token_ids=token_ids, positions=positions)
        x = self.taps("embeddings", self._dialect.embed(token_ids, positions))
        for index, (layer, cache) in enumerate(zip(self._layers, caches, strict=True)):
            x = self.taps(f"layers.{index}", layer(x, cache))
        return x

    def logits(self, hidden_states: Tensor) -> Tensor:
        return self.taps("logits", self._dialect.head(self._norm(hidden_states)).float())
