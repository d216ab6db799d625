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
class LatentSpec:
    """One vector of `size` numbers that all heads share, and that every tensor rank has whole.

    It is the latent of multi-head latent attention (MLA), or the key of a sparse attention's
    indexer. A compressed cache has one such *entry* for each `tokens_per_entry` tokens.
    """

    size: int
    window: SlidingWindow | None = None
    tokens_per_entry: int = 1
    is_float32: bool = False  # whatever the dtype of the other layers' caches

    def block_shape(self, tokens_per_block: int) -> tuple[int, ...]:
        return 1, 1, tokens_per_block // self.tokens_per_entry, self.size


@dataclass(frozen=True)
class RecurrentSpec:
    """The state of a gated delta net or Mamba 2 layer. It is float32, and never grows.

    A key head (Mamba's *group*) has its last inputs to the convolution, and a matrix of `key_dim`
    by `value_dim` for each of its value heads.
    """

    num_key_heads: int
    values_per_key: int  # how many value heads share a key head
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def conv_channels(self) -> int:
        """How many inputs of the convolution one key head has: its query, its key, its values."""
        return 2 * self.key_dim + self.values_per_key * self.value_dim

    def block_shape(self, tokens_per_block: int) -> tuple[int, ...]:
        matrix_size = self.values_per_key * self.key_dim * self.value_dim
        return 1, self.num_key_heads, 1, (self.conv_width - 1) * self.conv_channels + matrix_size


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
