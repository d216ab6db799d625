"""Idefics3 and SmolVLM: a text model of another family, beside a vision tower.

`multimodal/vision_towers.py` runs the tower, as transformers' own modules.
"""

from dataclasses import replace

from model_engine.config.model_config import ModelConfig
from model_engine.config.model_spec import ModelSpec
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.decoder import DecoderModel
from model_engine.models.decoder_config import read_vision_spec
from model_engine.models.interface import Model
from model_engine.models.llama import LlamaForCausalLM
from model_engine.models.mistral import MistralForCausalLM
from model_engine.models.qwen2 import Qwen2ForCausalLM
from model_engine.models.qwen3 import Qwen3ForCausalLM

_TEXT_MODELS: dict[str, type[DecoderModel]] = {
    "llama": LlamaForCausalLM,
    "mistral": MistralForCausalLM,
    "qwen2": Qwen2ForCausalLM,
    "qwen3": Qwen3ForCausalLM,
}


class Idefics3ForConditionalGeneration(Model):
    """Builds the text model that `text_config` names."""

    title = "Idefics3 and SmolVLM"
    # The tower reads the last two keys, and loads these tensors and checks them itself.
    unused_keys = (*Qwen2ForCausalLM.unused_keys, "vision_config", "scale_factor")
    unused_tensors = (*DecoderModel.unused_tensors, "model.vision_model.*", "model.connector.*")

    @classmethod
    def read_spec(cls, config: ModelConfig) -> ModelSpec:
        text_config = config.section("text_config")
        return replace(
            text_config.look_up("model_type", _TEXT_MODELS).read_spec(text_config),
            tie_word_embeddings=config.tie_word_embeddings,
            vision=read_vision_spec(config),
        )

    @classmethod
    def load(cls, loader: WeightLoader) -> Model:
        return _TEXT_MODELS[loader.config.model_type](loader, prefix="model.text_model")


class SmolVLMForConditionalGeneration(Idefics3ForConditionalGeneration):
    """The same model under a newer name."""

    title = "SmolVLM2"
