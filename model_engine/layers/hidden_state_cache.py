"""Stores each token's final hidden state in the KV cache, for Medusa and EAGLE to draft from.

The hidden state is the LM head's input, which the EAGLE paper calls a *feature*. It has a layer of
the cache to itself, so it is reused, transferred and recovered as KV is.
"""

from functools import partial
from typing import cast

from torch import Tensor
from torch.nn import functional

from model_engine.config.cache_spec import HiddenStateSpec
from model_engine.layers.forward_context import ForwardContext
from model_engine.loader.weight_loader import WeightLoader


class HiddenStateWriter:
    """Writes a step's hidden states to the layer that has a HiddenStateSpec."""

    def __init__(self, loader: WeightLoader) -> None:
        cache = loader.spec.cache
        assert cache.hidden_state_layer is not None
        self._kernels = loader.kernels
        self._layer = cache.hidden_state_layer
        self._spec = cast(HiddenStateSpec, cache.layers[self._layer])

    def __call__(self, hidden_states: Tensor, context: ForwardContext) -> None:
        width = self._spec.values_per_token
        if padding := width - hidden_states.shape[1]:
            pad = partial(functional.pad, pad=(0, padding))
            hidden_states = self._kernels.run_eager(pad, hidden_states, width)
        pieces = hidden_states.view(len(hidden_states), -1, self._spec.head_dim)
        self._kernels.attention.rotate_and_store(pieces, None, *context.get_cache(self._layer))
