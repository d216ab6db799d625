"""Loads Medusa's or EAGLE's heads beside a model, and gives them their runner and their drafter."""

from model_engine.config.engine_settings import EngineSettings
from model_engine.config.head_specs import EagleSpec, HeadSpec
from model_engine.kv_cache.manager import KvCacheManager
from model_engine.kv_cache.tensors import KvTensors
from model_engine.loader.checkpoint import Weights
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.eagle import Eagle
from model_engine.models.hidden_states import FeatureDecoder, FeatureReader
from model_engine.models.medusa import Medusa
from model_engine.spec_decode.head_proposer import HeadProposer
from model_engine.spec_decode.head_runner import HeadRunner, Heads
from model_engine.spec_decode.runners import time_levels, warm_up_heads
from model_engine.spec_decode.speculator import most_drawing_rows


class LoadedHeads:
    def __init__(
        self, settings: EngineSettings, spec: HeadSpec, weights: Weights, model: FeatureDecoder
    ) -> None:
        self._settings = settings
        self._spec = spec
        self._kernels = model.kernels
        self._heads: Heads = (
            Eagle(WeightLoader(spec.layer, weights, model.kernels), spec.has_bias, model)
            if isinstance(spec, EagleSpec)
            else Medusa(WeightLoader(model.spec, weights, model.kernels), spec)
        )

    def build_runner(self, kv: KvTensors) -> HeadRunner:
        runner = HeadRunner(self._heads, FeatureReader(kv, self._kernels), kv)
        settings = self._settings
        if kv.device.type == "cuda":
            most_rows = most_drawing_rows(settings.max_batch_size)
            warm_up_heads(runner, kv, most_rows, settings.max_num_tokens, self._spec.max_depth)
        else:  # one set of kernels serves every size
            warm_up_heads(runner, kv, most_rows=1, max_num_tokens=2, depth=self._spec.max_depth)
        self._costs = time_levels(runner, kv, settings.max_batch_size)
        return runner

    def build_drafter(self, cache: KvCacheManager) -> HeadProposer:
        assert self._settings.speculation
        return HeadProposer(
            self._settings.speculation,
            self._spec,
            cache,
            self._costs,
            self._settings.max_num_tokens,
        )
