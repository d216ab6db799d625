"""What a worker needs in order to run a model as transformers' own module."""

from dataclasses import dataclass, field
from typing import Any, Literal

from model_engine.config.cache_spec import CacheSpec

# A weight is multiplied as stored, multiplied transposed, or has its rows looked up.
WeightUse = Literal["linear", "transposed", "embedding"]


@dataclass(frozen=True, kw_only=True)
class FallbackSpec:
    """transformers' class for a model, and what a trace of its forward pass has shown."""

    reason: str  # why no file of Baton's runs the model
    class_name: str
    config: dict[str, Any] = field(repr=False)  # the whole transformers config
    backbone: str  # the module that has the layers, and whose output the LM head reads
    cache: CacheSpec = field(repr=False)  # before `max_attention_window` narrows any window
    # These two are keyed by a parameter's name, with * for the index of each layer and expert.
    weight_uses: dict[str, WeightUse] = field(repr=False)  # the weights that Baton's kernels take
    other_matrices: frozenset[str] = field(repr=False)  # those that torch computes with
