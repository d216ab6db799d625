"""Gives a worker's leader the tower that its model has, if it has one."""

from collections.abc import Callable
from functools import partial

from model_engine.kv_cache.tensors import KvLayout, KvTensors
from model_engine.media.encoding_runner import EncodingRunner
from model_engine.media.image_runner import ImageRunner, ImageTower
from model_engine.media.tower_cache import TowerCache
from model_engine.models.decoder import LanguageModel
from model_engine.models.seq2seq import CrossDecoder
from model_engine.models.weights import Weights
from model_engine.settings import EngineSettings
from model_engine.step_plan import StepRunner

WithTower = Callable[[StepRunner, KvTensors], StepRunner]


def prepare_tower(
    settings: EngineSettings, model: LanguageModel, weights: Weights, layout: KvLayout, on_progress: Callable[[], None]
) -> WithTower:
    """Where prompts are read it is loaded now, before the pool takes the memory that is left."""
    if isinstance(model, CrossDecoder):
        encoder = TowerCache(partial(model.load_encoder, layout), settings.reads_prompts)
        return lambda runner, kv: EncodingRunner(runner, kv, encoder)
    if (vision := model.spec.vision) is None:
        return lambda runner, kv: runner

    def load() -> ImageTower:
        from model_engine.media.vision_towers import VisionTower  # no other worker needs transformers

        loaded = VisionTower(vision, weights, model.kernels.activation_dtype, model.kernels.device, settings.threads)
        loaded.tell_of_progress(on_progress)
        return loaded

    tower = TowerCache(load, settings.reads_prompts)
    return lambda runner, kv: ImageRunner(runner, model.spec.hidden_size, tower)
