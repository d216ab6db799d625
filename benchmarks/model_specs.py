"""Makes specs from sizes alone, and models from specs. It needs no transformers."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from baton.messages import SlidingWindow
from model_engine.checkpoint.files import Weights
from model_engine.config.cache_spec import CacheSpec, KvSpec
from model_engine.config.model_spec import ModelSpec
from model_engine.kernels.interface import KernelBackend
from model_engine.loader.weight_loader import WeightLoader
from model_engine.models.interface import LanguageModel
from model_engine.models.llama import PLAIN_LLAMA_CONFIG
from model_engine.models.registry import find_model_class


def make_llama_spec(**sizes: Any) -> ModelSpec:
    """Returns the spec of a Llama in bfloat16, with an LM head of its own."""
    spec = ModelSpec(
        model_type="llama",
        config=PLAIN_LLAMA_CONFIG,
        cache=CacheSpec.from_layers(()),
        dtype="bfloat16",
        tie_word_embeddings=False,
        **sizes,
    )
    return change_spec(spec, windows=[None])


def change_spec(
    spec: ModelSpec,
    windows: Sequence[SlidingWindow | None] = (),
    config: dict[str, Any] | None = None,
    **fields: Any,
) -> ModelSpec:
    """Returns a decoder's spec with other fields and config keys, and a cache that fits them.

    `windows` is repeated over the layers. By default they keep their own.
    """
    spec = replace(spec, config=spec.config | (config or {}), **fields)
    windows = windows or [layer.window for layer in spec.cache.layers]
    layers = [
        KvSpec(spec.num_kv_heads, spec.head_dim, window)
        for window in islice(cycle(windows), spec.num_layers)
    ]
    return replace(spec, cache=CacheSpec.from_layers(layers))


def build_decoder(
    spec: ModelSpec, weights: Weights, kernels: KernelBackend, *options: Any, **named_options: Any
) -> LanguageModel:
    """Builds a model with no engine around it. The options are WeightLoader's."""
    model = find_model_class(spec).load(
        WeightLoader(spec, weights, kernels, *options, **named_options)
    )
    assert isinstance(model, LanguageModel)
    return model
