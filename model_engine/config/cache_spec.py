"""The cache specs: what each layer of a model keeps for a token, and for how long.

The pools, prefix caching, the host tier, KV transfer and the planner know a model only by these.
vLLM's counterpart is KVCacheSpec.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from baton.messages import SlidingWindow


@dataclass(frozen=True)
class KvSpec:
    """The keys and values of one attention layer. With no `window`, all tokens' are kept."""

    num_kv_heads: int
    head_dim: int
    window: SlidingWindow | None = None

    @property
    def values_per_token(self) -> int:
        return 2 * self.num_kv_heads * self.head_dim

    def block_shape(self, tokens_per_block: int) -> tuple[int, ...]:
        """Returns the shape of one block. The first axis is K and V."""
        return 2, self.num_kv_heads, tokens_per_block, self.head_dim


@dataclass(frozen=True)
class CrossAttentionSpec(KvSpec):
    """KV whose first slots are those of an encoder's output, and whose others are the decoder's.

    One block table covers both, so the encoder's KV is reused, evicted and sent as any other is.
    """


@dataclass(frozen=True)
class HiddenStateSpec(KvSpec):
    """Each token's final hidden state, which Medusa and EAGLE draft from.

    It is cut into pieces of `head_dim`, and padded, so that attention's kernel can store it.
    """

    @classmethod
    def for_size(cls, hidden_size: int, head_dim: int) -> "HiddenStateSpec":
        return cls(math.ceil(hidden_size / (2 * head_dim)), head_dim)


@dataclass(frozen=True)
class CacheSpec:
    """A spec for each layer, and the *cache groups* that the layers form.

    A group's layers have one window, so their blocks share a lifetime and a block table. They may
    differ in shape.
    """

    layers: tuple[KvSpec, ...]
    # Each group's window, the widest first. A pipeline stage may have no layer of some group.
    windows: tuple[SlidingWindow | None, ...]

    @classmethod
    def from_layers(cls, layers: Iterable[KvSpec]) -> "CacheSpec":
        layers = tuple(layers)
        windows = {layer.window for layer in layers}
        widest_first = sorted(windows, key=lambda window: -window.size if window else -math.inf)
        return cls(layers, tuple(widest_first))

    @property
    def layer_groups(self) -> list[list[int]]:
        """The indices of each group's layers."""
        return [
            [index for index, layer in enumerate(self.layers) if layer.window == window]
            for window in self.windows
        ]

    @property
    def values_per_token(self) -> int:
        """How many numbers a token takes in all layers, while every window still has it."""
        return sum(layer.values_per_token for layer in self.layers)

    @property
    def num_head_sets(self) -> int:
        """The most equal sets that every layer's KV heads can be cut into, for sharding.

        If all layers have as many heads, a set is one head.
        """
        return math.gcd(*(layer.num_kv_heads for layer in self.layers))

    @property
    def has_encoder_slots(self) -> bool:
        return any(isinstance(layer, CrossAttentionSpec) for layer in self.layers)

    @property
    def hidden_state_layer(self) -> int | None:
        """The index of the layer that stores hidden states, if there is one."""
        for index, layer in enumerate(self.layers):
            if isinstance(layer, HiddenStateSpec):
                return index
        return None
