"""Mistral, and Ministral, in which only some layers have the sliding window."""

from model_engine.config.model_config import ModelConfig
from model_engine.config.model_spec import ModelSpec
from model_engine.layers.attention import Attention, load_self_attention
from model_engine.layers.mlp import GATES, load_gated_mlp
from model_engine.layers.rotary_embedding import get_rope
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.decoder import Block
from model_engine.models.decoder_config import (
    read_decoder_spec,
    read_layer_windows,
    read_uniform_windows,
)
from model_engine.models.llama import LlamaForCausalLM


class MistralForCausalLM(LlamaForCausalLM):
    """Llama with no biases, and with any sliding window in all layers."""

    title = "Mistral"

    @classmethod
    def read_spec(cls, config: ModelConfig) -> ModelSpec:
        return read_decoder_spec(config, read_uniform_windows(config, config.sliding_window))

    def build_attention(self, loader: WeightLoader, prefix: str, layer: int) -> Block:
        attn = Attention(loader, layer, get_rope(loader))
        return load_self_attention(loader, f"{prefix}.self_attn", attn)

    def build_mlp(self, loader: WeightLoader, prefix: str, layer: int) -> Block:
        return load_gated_mlp(loader, f"{prefix}.mlp", loader.config.look_up("hidden_act", GATES))


class MinistralForCausalLM(MistralForCausalLM):
    """Mistral with `layer_types`. transformers loads any Mistral config that has them as this."""

    title = "Ministral"

    @classmethod
    def list_architectures(cls) -> list[str]:
        return [cls.__name__, *MistralForCausalLM.list_architectures()]

    @classmethod
    def read_spec(cls, config: ModelConfig) -> ModelSpec:
        return read_decoder_spec(config, read_layer_windows(config, config.sliding_window))
