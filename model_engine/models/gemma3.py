"""Gemma 3: its text-only checkpoints, and the text model of its multimodal ones."""

from dataclasses import replace
from typing import ClassVar

from model_engine.config.model_config import ModelConfig
from model_engine.config.model_spec import ModelSpec
from model_engine.layers.attention import Attention
from model_engine.layers.norm import load_head_norms
from model_engine.layers.rotary_embedding import get_rope
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.gemma2 import Gemma2ForCausalLM


class Gemma3ForCausalLM(Gemma2ForCausalLM):
    """Gemma 2 with head norms in place of the scores' soft cap, and a RoPE for each layer type."""

    title = "Gemma 3 270M and 1B"
    # transformers has turned these into `layer_types`.
    unused_keys: ClassVar[tuple[str, ...]] = ("sliding_window_pattern", "_sliding_window_pattern")

    def build_attention(self, loader: WeightLoader, prefix: str, layer: int) -> Attention:
        config = loader.config
        return Attention(
            loader,
            layer,
            get_rope(loader, config.layer_types[layer]),
            head_norms=load_head_norms(loader, prefix, config.rms_norm_eps, offset=1),
            scale=config.query_pre_attn_scalar**-0.5,
        )


class Gemma3ForConditionalGeneration(Gemma3ForCausalLM):
    """A multimodal checkpoint, served as text. Its vision tower is not loaded."""

    title = "Gemma 3 4B, 12B and 27B, as text"
    unused_keys = (
        *Gemma3ForCausalLM.unused_keys,
        "vision_config",
        "mm_tokens_per_image",
        "*_token_index",
    )
    unused_tensors = ("*vision_tower.*", "*multi_modal_projector.*")
    renamed_prefixes: ClassVar = {
        "language_model.model.": "model.language_model.",
        "language_model.lm_head.": "lm_head.",
    }

    @classmethod
    def read_spec(cls, config: ModelConfig) -> ModelSpec:
        text_config = config.section("text_config")
        text_config.require("final_logit_softcapping")  # transformers leaves it out in this class
        spec = super().read_spec(text_config)
        return replace(spec, tie_word_embeddings=config.tie_word_embeddings)

    def __init__(self, loader: WeightLoader) -> None:
        super().__init__(loader, prefix="model.language_model")
