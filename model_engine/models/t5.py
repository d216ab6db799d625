"""T5's names, and its relative positions."""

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
    def __init__(self, loader: WeightLoader) -> None:
        shape = cast(T5Spec, loader.spec.encoder)
        self.loader = loader
        self._spec = loader.spec
        self._shape = shape
        self._kernels = loader.kernels
        self._tables: dict[str, PackedWeight] = {}  # by the module that has the weight
        self._table = self._token_table("decoder.embed_tokens")
        self._head = self._token_table("lm_head")

    def attention(self, stack: str, layer: int, is_cross: bool) -> AttentionWeights:
        loader = self.loader
        spec = self._spec
        name = f"{stack}.block.{layer}.layer.{int(is_cross)}"
        inner = spec.num_heads * spec.head_size
        module = "EncDecAttention" if is_cross else "SelfAttention"

        def weight(letter: str) -> Tensor:
            shape = (spec.hidden_size, inner) if letter == "o" else (inner, spec.hidden_size)
            numbers = loader.whole(f"{name}.{module}.{letter}.weight", *shape).float()
            # undoes the scale that T5 lacks
            return numbers * spec.head_size**0.5 if letter == "q" else numbers

        norm = decoder.RMSNorm(loader, f"{name}.layer_norm", spec.hidden_size)
        return AttentionWeights(
            norm, lambda letters: Linear(loader, torch.cat(list(map(weight, letters))), None)
        )

    def mlp(self, stack: str, layer: int) -> MlpWeights:
        loader = self.loader
        shape = self._shape
        width = self._spec.hidden_size
        name = f"{stack}.block.{layer}.layer.{1 + (stack == 'decoder')}"
        size = shape.intermediate_size
        inner = [
            f"{name}.DenseReluDense.{each}"
            for each in (("wi_0", "wi_1") if shape.gate else ("wi",))
        ]
        return MlpWeights(
            decoder.RMSNorm(loader, f"{name}.layer_norm", width),
            Linear.named(
                loader,
                inner,
                size,
                width,
                has_bias=False,
                gate=shape.gate,
                activation=shape.activation,
            ),
            Linear.named(loader, [f"{name}.DenseReluDense.wo"], width, size, has_bias=False),
        )

    def final_norm(self, stack: str) -> Norm:
        scale = self._shape.output_scale if stack == "decoder" else 1.0
        return decoder.RMSNorm(
            self.loader, f"{stack}.final_layer_norm", self._spec.hidden_size, scale
        )

    def position_bias(self, stack: str) -> Tensor:
        name = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        by_bucket = self.loader.whole(name, self._shape.num_buckets, self._spec.num_heads)
        buckets = _buckets(self._shape, looks_both_ways=stack == "encoder")
        return by_bucket[buckets].T.to(self._kernels.device, torch.float32).contiguous()

    def load_encoder_front(self) -> Callable[[MultiModalItem], Tensor]:
        table = self._token_table("encoder.embed_tokens")

        def embed(mm_item: MultiModalItem) -> Tensor:
            token_ids = np.frombuffer(mm_item.data, np.int32).astype(np.int64)
            return self._kernels.embed(upload(token_ids, self._kernels.device), table)

        return embed

    def blank_input(self) -> MultiModalItem:
        return MultiModalItem(
            "tokens", np.zeros(1, np.int32).tobytes(), digest=b"", prompt_ranges=()
        )

    def embed(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        return self._kernels.embed(token_ids, self._table)

    def head(self, x: Tensor) -> Tensor:
        return self._kernels.linear(x, self._head)

    def _token_table(self, module: str) -> PackedWeight:
        """Gives the module's own table, or the one that all tied modules share."""
        name = self.loader.untied_or(module, "shared")
        if name not in self._tables:
            self._tables[name] = self.loader.some_tokens(name, range(self._spec.vocab_size))
        return self._tables[name]


def _buckets(shape: T5Spec, looks_both_ways: bool) -> Tensor:
    """For each offset from a query to a key. Near ones have a bucket each, and far ones share on a log scale."""
    offsets = torch.arange(-shape.max_distance, shape.max_distance + 1)
    per_side = shape.num_buckets // (1 + looks_both_ways)
    distances = offsets.abs()
    num_near = per_side // 2
    # In float32, since that decides on which side of a bucket's edge the trained model has a distance.
    share = (distances.clamp(min=num_near).float() / num_near).log() / math.log(
        shape.max_distance / num_near
    )
    far = (num_near + (share * (per_side - num_near)).long()).clamp(max=per_side - 1)
    return (
        torch.where(distances < num_near, distances, far)
        + per_side * (offsets > 0) * looks_both_ways
    )
