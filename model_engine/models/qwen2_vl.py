"""Qwen2-VL and Qwen2.5-VL. `multimodal/vision_towers.py` runs their vision towers."""

from dataclasses import replace
from typing import ClassVar

from baton.errors import ConfigError
from model_engine.config.model_config import ModelConfig
from model_engine.config.model_spec import ModelSpec
from model_engine.layers.rotary_embedding import RotaryEmbedding, get_rope
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.decoder_config import read_vision_spec
from model_engine.models.qwen2 import Qwen2ForCausalLM

_DEFAULT_MROPE_SECTION = (16, 24, 24)


class Qwen2VLForConditionalGeneration(Qwen2ForCausalLM):
    """Qwen2 with M-RoPE, in which an image patch's position has a row and a column too."""

    title = "Qwen2-VL"
    is_text_decoder = False
    # The tower reads `vision_config`, and loads its tensors and checks them itself.
    unused_keys = (*Qwen2ForCausalLM.unused_keys, "vision_config")
    unused_tensors = (*Qwen2ForCausalLM.unused_tensors, "model.visual.*")
    renamed_prefixes: ClassVar = {"model.": "model.language_model.", "visual.": "model.visual."}

    @classmethod
    def read_spec(cls, config: ModelConfig) -> ModelSpec:
        return replace(
            super().read_spec(config.section("text_config")),
            tie_word_embeddings=config.tie_word_embeddings,
            vision=read_vision_spec(config),
        )

    def __init__(self, loader: WeightLoader) -> None:
        super().__init__(loader, prefix="model.language_model")

    def build_rope(self, loader: WeightLoader) -> RotaryEmbedding:
        parameters = loader.config.section("rope_parameters")
        sections = tuple(parameters.get("mrope_section", _DEFAULT_MROPE_SECTION))
        num_pairs = loader.spec.head_dim // 2
        if len(sections) != 3 or sum(sections) != num_pairs:
            raise ConfigError(
                f"mrope_section must be three numbers that add up to {num_pairs}, not {sections}"
            )
        return get_rope(loader, mrope_section=sections)


class Qwen2_5_VLForConditionalGeneration(Qwen2VLForConditionalGeneration):
    """The same text model, beside another vision tower."""

    title = "Qwen2.5-VL"
