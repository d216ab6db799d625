"""Qwen3.5, dense and with experts. A multimodal checkpoint is served as text."""

from dataclasses import replace
from typing import ClassVar

from model_engine.config.model_config import ModelConfig
from model_engine.config.model_spec import ModelSpec
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.qwen3_next import Qwen3NextForCausalLM


class Qwen3_5ForCausalLM(Qwen3NextForCausalLM):
    """Qwen3-Next with separate input projections in its gated delta nets."""

    title = "Qwen3.5, as text"
    has_fused_inputs = False
    # For text, the three axes of M-RoPE have one position, so it is plain RoPE.
    unused_keys = ("vision_config", "mrope_*")
    unused_tensors = (*Qwen3NextForCausalLM.unused_tensors, "*.visual.*")
    renamed_prefixes: ClassVar = {"model.": "model.language_model."}

    @classmethod
    def list_architectures(cls) -> list[str]:
        return [cls.__name__, cls.__name__.replace("CausalLM", "ConditionalGeneration")]

    @classmethod
    def read_spec(cls, config: ModelConfig) -> ModelSpec:
        spec = super().read_spec(config.text_section())
        return replace(spec, tie_word_embeddings=config.tie_word_embeddings)

    def __init__(self, loader: WeightLoader) -> None:
        super().__init__(loader, prefix="model.language_model")


class Qwen3_5MoeForCausalLM(Qwen3_5ForCausalLM):
    """Qwen3.5 with experts in every layer."""

    title = "Qwen3.5 MoE, as text"

    def renormalizes(self, config: ModelConfig) -> bool:
        return True
