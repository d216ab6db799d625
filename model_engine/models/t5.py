"""T5: its weight names and its relative position bias. `seq2seq.py` runs it."""

import math
from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from torch import Tensor

from baton.messages import MultiModalItem
from model_engine.config.encoder_spec import T5Spec
from model_engine.kernels.interface import PackedWeight
from model_engine.kernels.upload import upload
from model_engine.layers.encoder_layers import Linear, Norm
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models import decoder
from model_engine.models.seq2seq import AttentionWeights, MlpWeights


class T5:
    """The Seq2SeqArchitecture of T5."""

    def __init__(self, loader: WeightLoader) -> None:
        encoder_spec = cast(T5Spec, loader.spec.encoder)
        self.loader = loader
        self._spec = loader.spec
        self._encoder_spec = encoder_spec
        self._kernels = loader.kernels
        self._tables: dict[str, PackedWeight] = {}  # by the module that has the weight
        self._embed_tokens = self._load_table("decoder.embed_tokens")
        self._lm_head = self._load_table("lm_head")

    def attention(self, stack: str, layer: int, is_cross: bool) -> AttentionWeights:
        loader = self.loader
        spec = self._spec
        name = f"{stack}.block.{layer}.layer.{int(is_cross)}"
        q_size = spec.num_heads * spec.head_dim
        module = "EncDecAttention" if is_cross else "SelfAttention"

        def read_weight(letter: str) -> Tensor:
            shape = (spec.hidden_size, q_size) if letter == "o" else (q_size, spec.hidden_size)
            matrix = loader.read_full(f"{name}.{module}.{letter}.weight", *shape).float()
            # T5 does not scale its scores, so this cancels the kernel's 1 / sqrt(head_dim).
            return matrix * spec.head_dim**0.5 if letter == "q" else matrix

        def projection(letters: str) -> Linear:
            return Linear(loader, torch.cat(list(map(read_weight, letters))), bias=None)

        norm = decoder.RMSNorm(loader, f"{name}.layer_norm", spec.hidden_size)
        return AttentionWeights(norm, projection)

    def mlp(self, stack: str, layer: int) -> MlpWeights:
        loader = self.loader
        encoder_spec = self._encoder_spec
        hidden_size = self._spec.hidden_size
        name = f"{stack}.block.{layer}.layer.{1 + (stack == 'decoder')}"
        size = encoder_spec.intermediate_size
        up_modules = ("wi_0", "wi_1") if encoder_spec.gate else ("wi",)
        up_names = [f"{name}.DenseReluDense.{module}" for module in up_modules]
        return MlpWeights(
            decoder.RMSNorm(loader, f"{name}.layer_norm", hidden_size),
            Linear.load(
                loader,
                up_names,
                size,
                hidden_size,
                has_bias=False,
                gate=encoder_spec.gate,
                activation=encoder_spec.activation,
            ),
            Linear.load(loader, [f"{name}.DenseReluDense.wo"], hidden_size, size, has_bias=False),
        )

    def final_norm(self, stack: str) -> Norm:
        scale = self._encoder_spec.output_scale if stack == "decoder" else 1.0
        return decoder.RMSNorm(
            self.loader, f"{stack}.final_layer_norm", self._spec.hidden_size, scale
        )

    def position_bias(self, stack: str) -> Tensor:
        name = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        by_bucket = self.loader.read_full(
            name, self._encoder_spec.num_buckets, self._spec.num_heads
        )
        buckets = _relative_position_buckets(self._encoder_spec, bidirectional=stack == "encoder")
        return by_bucket[buckets].T.to(self._kernels.device, torch.float32).contiguous()

    def load_encoder_embedding(self) -> Callable[[MultiModalItem], Tensor]:
        table = self._load_table("encoder.embed_tokens")

        def embed(mm_item: MultiModalItem) -> Tensor:
            token_ids = np.frombuffer(mm_item.data, np.int32).astype(np.int64)
            return self._kernels.embed(upload(token_ids, self._kernels.device), table)

        return embed

    def blank_input(self) -> MultiModalItem:
        return MultiModalItem(
            "tokens", np.zeros(1, np.int32).tobytes(), digest=b"", prompt_ranges=()
        )

    def embed(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        return self._kernels.embed(token_ids, self._embed_tokens)

    def head(self, x: Tensor) -> Tensor:
        return self._kernels.linear(x, self._lm_head)

    def _load_table(self, module: str) -> PackedWeight:
        """Returns the module's own embedding table, or the one that all tied modules share."""
        name = self.loader.resolve_tied(module, "shared")
        if name not in self._tables:
            self._tables[name] = self.loader.vocab_parallel(name, range(self._spec.vocab_size))
        return self._tables[name]


def _relative_position_buckets(encoder_spec: T5Spec, bidirectional: bool) -> Tensor:
    """Returns the bucket of each offset from a query to a key, up to `max_distance` either way.

    Near offsets have a bucket each, and far ones share buckets on a log scale.
    """
    offsets = torch.arange(-encoder_spec.max_distance, encoder_spec.max_distance + 1)
    buckets_per_side = encoder_spec.num_buckets // (1 + bidirectional)
    distances = offsets.abs()
    max_exact = buckets_per_side // 2
    # This is in float32, as in training: rounding decides the bucket of a distance at an edge.
    log_distances = (distances.clamp(min=max_exact).float() / max_exact).log()
    share = log_distances / math.log(encoder_spec.max_distance / max_exact)
    far = max_exact + (share * (buckets_per_side - max_exact)).long()
    far = far.clamp(max=buckets_per_side - 1)
    buckets = torch.where(distances < max_exact, distances, far)
    return buckets + buckets_per_side * (offsets > 0) * bidirectional
