"""Qwen2 and Qwen2.5."""

from typing import ClassVar

from model_engine.config.model_config import ModelConfig
from model_engine.config.model_spec import ModelSpec
from model_engine.layers.attention import Attention, load_self_attention
from model_engine.layers.mlp import GATES, load_gated_mlp
from model_engine.layers.rotary_embedding import RotaryEmbedding, get_rope
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.decoder import Block
from model_engine.models.decoder_config import read_decoder_spec, read_layer_windows
from model_engine.models.llama import LlamaForCausalLM


class Qwen2ForCausalLM(LlamaForCausalLM):
    """Llama with biases in the query, key and value projections, and windows in some layers."""

    title = "Qwen2 and Qwen2.5"
    # transformers has turned these into `sliding_window` and `layer_types`.
    unused_keys: ClassVar[tuple[str, ...]] = ("use_sliding_window", "max_window_layers")

    @classmethod
    def read_spec(cls, config: ModelConfig) -> ModelSpec:
        return read_decoder_spec(config, read_layer_windows(config, config.sliding_window))

    def build_attention(self, loader: WeightLoader, prefix: str, layer: int) -> Block:
        attn = Attention(loader, layer, self.build_rope(loader))
        return load_self_attention(
            loader, f"{prefix}.self_attn", attn, bias=("q_proj", "k_proj", "v_proj")
        )

    def build_rope(self, loader: WeightLoader) -> RotaryEmbedding:
        return get_rope(loader)

    def build_mlp(self, loader: WeightLoader, prefix: str, layer: int) -> Block:
        return load_gated_mlp(loader, f"{prefix}.mlp", loader.config.look_up("hidden_act", GATES))
