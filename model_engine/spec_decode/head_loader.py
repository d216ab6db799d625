"""Loads Medusa's or EAGLE's heads beside the target model, and builds their runner and proposer."""

from dataclasses import replace

from model_engine.checkpoint.files import Weights
from model_engine.config.engine_settings import EngineSettings
from model_engine.config.head_specs import EagleSpec, HeadSpec
from model_engine.config.model_spec import ModelSpec
from model_engine.kv_cache.manager import KvCacheManager
from model_engine.kv_cache.tensors import KvTensors
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.decoder import DecoderModel
from model_engine.models.eagle import Eagle
from model_engine.models.medusa import Medusa
from model_engine.spec_decode.head_proposer import HeadProposer
from model_engine.spec_decode.head_runner import DraftHeads, HeadRunner
from model_engine.spec_decode.hidden_state_reader import HiddenStateReader
from model_engine.spec_decode.runners import time_tree_level, warm_up_heads
from model_engine.spec_decode.speculator import max_sampled_rows


def find_loader_spec(heads: HeadSpec, target: ModelSpec) -> ModelSpec:
    """Returns the spec that the heads' layers take their sizes from. Heads are never quantised."""
    return replace(heads.layer if isinstance(heads, EagleSpec) else target, quantization=None)


def build_heads(loader: WeightLoader, spec: HeadSpec, target: DecoderModel | None) -> DraftHeads:
    """Builds the heads. A dry run needs no `target`."""
    return Eagle(loader, spec, target) if isinstance(spec, EagleSpec) else Medusa(loader, spec)


class LoadedHeads:
    """Medusa's or EAGLE's weights on the device."""

    def __init__(
        self, settings: EngineSettings, spec: HeadSpec, weights: Weights, model: DecoderModel
    ) -> None:
        self._settings = settings
        self._spec = spec
        self._kernels = model.kernels
        loader = WeightLoader(find_loader_spec(spec, model.spec), weights, model.kernels)
        self._heads = build_heads(loader, spec, model)

    def build_runner(self, kv: KvTensors) -> HeadRunner:
        """Builds a runner over the target model's KV cache, warms it up and times it."""
        runner = HeadRunner(self._heads, HiddenStateReader(kv, self._kernels), kv)
        settings = self._settings
        if kv.device.type == "cuda":
            max_rows = max_sampled_rows(settings.max_batch_size)
            max_num_tokens = settings.max_num_tokens
        else:  # on a CPU, one set of kernels serves every size
            max_rows = 1
            max_num_tokens = 2
        warm_up_heads(runner, kv, max_rows, max_num_tokens, max_depth=self._spec.max_depth)
        self._costs = time_tree_level(runner, kv, settings.max_batch_size)
        return runner

    def build_proposer(self, cache: KvCacheManager) -> HeadProposer:
        """Builds the proposer. Call `build_runner` first, which measures the costs."""
        assert self._settings.speculative_config
        return HeadProposer(
            config=self._settings.speculative_config,
            heads=self._spec,
            cache=cache,
            costs=self._costs,
            max_num_tokens=self._settings.max_num_tokens,
        )
