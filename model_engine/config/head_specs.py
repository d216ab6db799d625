"""The specs of Medusa's and EAGLE's draft heads, and what they keep in the cache."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from baton.config import MAX_DRAFT_LENGTH
from model_engine.config.cache_spec import CacheSpec, HiddenStateSpec, KvSpec
from model_engine.config.model_spec import ModelSpec


@dataclass(frozen=True)
class MedusaSpec:
    """The shape of Medusa's heads."""

    max_depth: int  # the number of heads, each of which proposes one position
    num_blocks: int  # the residual blocks in each head
    num_parameters: int


@dataclass(frozen=True)
class EagleSpec:
    """The shape of EAGLE's head: a linear layer `fc`, and then one decoder layer."""

    layer: ModelSpec
    has_bias: bool
    max_depth = MAX_DRAFT_LENGTH

    @property
    def cache_layer(self) -> KvSpec:
        return KvSpec(self.layer.num_kv_heads, self.layer.head_dim)

    def find_cache_layer(self, cache: CacheSpec) -> int:
        """Returns the index of the head's own KV in its target model's cache."""
        assert cache.hidden_state_layer is not None
        return cache.layers.index(self.cache_layer, cache.hidden_state_layer)

    @property
    def num_parameters(self) -> int:
        return replace(self.layer, vocab_size=0).num_parameters + 2 * self.layer.hidden_size**2


HeadSpec = MedusaSpec | EagleSpec


def with_draft_head_caches(spec: ModelSpec, drafts: Iterable[ModelSpec | HeadSpec]) -> ModelSpec:
    """Returns `spec` with what any draft heads among `drafts` keep, after the model's own layers.

    That is the hidden states, and then EAGLE's own KV, with a layer for each shape that a worker's
    head has. All are in the widest cache group.
    """
    heads = [draft for draft in drafts if not isinstance(draft, ModelSpec)]
    if not heads:
        return spec
    eagle_layers = dict.fromkeys(head.cache_layer for head in heads if isinstance(head, EagleSpec))
    added = [HiddenStateSpec.for_size(spec.hidden_size, spec.head_dim), *eagle_layers]
    added = [replace(layer, window=spec.cache.windows[0]) for layer in added]
    return replace(spec, cache=spec.cache.with_layers([*spec.cache.layers, *added]))
