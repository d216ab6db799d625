"""Gives a worker's leader the tower that its model has, if it has one."""

from collections.abc import Callable
from functools import partial

from model_engine.kv_cache.tensors import KvLayout, KvTensors
from model_engine.media.encoding_runner import EncodingRunner
from model_engine.media.tower_cache import TowerCache
from model_engine.models.seq2seq import CrossDecoder
from model_engine.settings import EngineSettings
from model_engine.step_plan import StepRunner

WithTower = Callable[[StepRunner, KvTensors], StepRunner]


def prepare_tower(settings: EngineSettings, model: object, layout: KvLayout) -> WithTower:
    """Where prompts are read it is loaded now, before the pool takes the memory that is left."""
    if isinstance(model, CrossDecoder):
        encoder = TowerCache(partial(model.load_encoder, layout), settings.reads_prompts)
        return lambda runner, kv: EncodingRunner(runner, kv, encoder)
    return lambda runner, kv: runner
