"""SmolLM3."""

from model_engine.config.model_config import ModelConfig
from model_engine.config.model_spec import ModelSpec
from model_engine.layers.attention import Attention, load_self_attention
from model_engine.layers.rotary_embedding import get_rope
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.decoder import Block
from model_engine.models.decoder_config import read_decoder_spec, read_layer_windows
from model_engine.models.llama import LlamaForCausalLM


class SmolLM3ForCausalLM(LlamaForCausalLM):
    """Llama in which some layers have no position embedding (NoPE)."""

    title = "SmolLM3"
    # transformers has turned these into `no_rope_layers` and `layer_types`.
    unused_keys = ("no_rope_layer_interval", "use_sliding_window")

    @classmethod
    def read_spec(cls, config: ModelConfig) -> ModelSpec:
        return read_decoder_spec(config, read_layer_windows(config, config.sliding_window))

    def build_attention(self, loader: WeightLoader, prefix: str, layer: int) -> Block:
        # Despite its name, `no_rope_layers` has a 1 for each layer that has RoPE.
        rotary_emb = get_rope(loader) if loader.config.no_rope_layers[layer] else None
        attn = Attention(loader, layer, rotary_emb)
        return load_self_attention(
            loader, f"{prefix}.self_attn", attn, loader.config.attention_bias
        )
