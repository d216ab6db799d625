"""T5: its weight names and its relative position bias. `seq2seq.py` runs it."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from baton.messages import MultiModalItem
from model_engine.config.encoder_spec import T5Spec
from model_engine.config.model_config import ModelConfig
from model_engine.config.model_spec import ModelSpec
from model_engine.kernels.upload import upload
from model_engine.layers.mlp import ACTIVATIONS, GATES, Mlp, load_gated_mlp, load_plain_mlp
from model_engine.layers.norm import RMSNorm
from model_engine.layers.vocab_parallel_embedding import load_table
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.encoder_config import read_encoder_model_spec
from model_engine.models.seq2seq import AttentionNames, Norm, Seq2SeqModel

# The limit on the input and output together. Positions are relative, so the config has none.
_MAX_POSITIONS = 4096


class T5ForConditionalGeneration(Seq2SeqModel):
    """An encoder and a decoder of text, with RMS norms and no biases."""

    title = "T5 and Flan-T5"
    # transformers has turned the first into `dense_act_fn` and `is_gated_act`, and the second
    # into `scale_decoder_outputs`.
    unused_keys = ("feed_forward_proj", "tie_word_embeddings")
    unused_tensors = ("*.EncDecAttention.relative_attention_bias.weight",)
    attention_scale = 1.0

    @classmethod
    def list_architectures(cls) -> list[str]:
        return [cls.__name__, "T5WithLMHeadModel"]

    @classmethod
    def read_spec(cls, config: ModelConfig) -> ModelSpec:
        encoder = T5Spec(
            num_layers=config.num_layers, intermediate_size=config.d_ff, max_length=_MAX_POSITIONS
        )
        return read_encoder_model_spec(
            config,
            encoder,
            num_layers=config.num_decoder_layers,
            intermediate_size=config.d_ff,
            head_dim=config.d_kv,
            max_positions=_MAX_POSITIONS,
        )

    def load_tables(self, loader: WeightLoader) -> None:
        self.embed_tokens = load_table(loader, "decoder.embed_tokens", tied_to="shared")
        self.lm_head = load_table(loader, "lm_head", tied_to="shared")

    def embed(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        return self.embed_tokens.embed(token_ids)

    def name_attention(self, stack: str, layer: int, is_cross: bool) -> AttentionNames:
        name = f"{stack}.block.{layer}.layer.{int(is_cross)}"
        module = "EncDecAttention" if is_cross else "SelfAttention"
        return AttentionNames(f"{name}.layer_norm", f"{name}.{module}", ("q", "k", "v", "o"))

    def build_mlp(self, loader: WeightLoader, stack: str, layer: int) -> tuple[Norm, Mlp]:
        config = loader.config
        name = f"{stack}.block.{layer}.layer.{1 + (stack == 'decoder')}"
        prefix = f"{name}.DenseReluDense"
        if config.is_gated_act:
            gate = config.look_up("dense_act_fn", GATES)
            mlp = load_gated_mlp(loader, prefix, gate, names=("wi_0", "wi_1", "wo"))
        else:
            activation = config.look_up("dense_act_fn", ACTIVATIONS)
            size = loader.spec.intermediate_size
            mlp = load_plain_mlp(
                loader, f"{prefix}.wi", f"{prefix}.wo", size, activation, bias=False
            )
        return self.build_norm(loader, f"{name}.layer_norm"), mlp

    def build_norm(self, loader: WeightLoader, name: str) -> Norm:
        return RMSNorm(loader, name, loader.config.layer_norm_epsilon)

    def build_final_norm(self, loader: WeightLoader, stack: str) -> Norm:
        is_scaled = stack == "decoder" and loader.config.scale_decoder_outputs
        scale = loader.spec.hidden_size**-0.5 if is_scaled else 1.0
        return RMSNorm(
            loader, f"{stack}.final_layer_norm", loader.config.layer_norm_epsilon, scale=scale
        )

    def load_position_bias(self, loader: WeightLoader, stack: str) -> Tensor:
        num_buckets = loader.config.relative_attention_num_buckets
        max_distance = loader.config.relative_attention_max_distance
        name = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        by_bucket = loader.read(name, num_buckets, loader.spec.num_heads)
        buckets = _relative_position_buckets(
            num_buckets, max_distance, bidirectional=stack == "encoder"
        )
        return by_bucket[buckets].T.to(self.kernels.device, torch.float32).contiguous()

    def load_encoder_embedding(self, loader: WeightLoader) -> Callable[[MultiModalItem], Tensor]:
        table = load_table(loader, "encoder.embed_tokens", tied_to="shared")

        def embed(mm_item: MultiModalItem) -> Tensor:
            token_ids = np.frombuffer(mm_item.data, np.int32).astype(np.int64)
            return table.embed(upload(token_ids, loader.kernels.device))

        return embed

    def make_blank_input(self) -> MultiModalItem:
        return MultiModalItem(
            "tokens", np.zeros(1, np.int32).tobytes(), digest=b"", prompt_ranges=()
        )


def _relative_position_buckets(num_buckets: int, max_distance: int, bidirectional: bool) -> Tensor:
    """Returns the bucket of each offset from a query to a key, up to `max_distance` either way.

    Near offsets have a bucket each, and far ones share buckets on a log scale.
    """
    offsets = torch.arange(-max_distance, max_distance + 1)
    buckets_per_side = num_buckets // (1 + bidirectional)
    distances = offsets.abs()
    max_exact = buckets_per_side // 2
    # This is in float32, as in training: rounding decides the bucket of a distance at an edge.
    log_distances = (distances.clamp(min=max_exact).float() / max_exact).log()
    share = log_distances / math.log(max_distance / max_exact)
    far = max_exact + (share * (buckets_per_side - max_exact)).long()
    far = far.clamp(max=buckets_per_side - 1)
    buckets = torch.where(distances < max_exact, distances, far)
    return buckets + buckets_per_side * (offsets > 0) * bidirectional
