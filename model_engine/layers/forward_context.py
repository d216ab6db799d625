"""ForwardContext: what every layer may need to know of the step that is running."""

from collections.abc import Callable, Sequence

from torch import Tensor

from model_engine.kernels.attention_backend import AttentionMetadata, LayerCache

_PositionTable = Callable[[Tensor], Tensor]


class ForwardContext:
    """One step's caches and positions. A model makes it, and passes it to its layers.

    `caches` are those of this pipeline stage, whose first has the index `first_cache`.
    """

    # A layer leaves these for later ones.
    selected_entries: Tensor  # the latest indexer's choice, in sparse attention
    per_layer_inputs: Tensor  # Gemma 4's embeddings for each layer, [rows, layers, size]

    def __init__(
        self,
        caches: Sequence[LayerCache],
        positions: Tensor | None = None,
        first_cache: int = 0,
        token_ids: Tensor | None = None,
    ) -> None:
        self.token_ids = token_ids
        self._caches = caches
        self._positions = positions
        self._first_cache = first_cache
        self._looked_up: dict[_PositionTable, Tensor] = {}

    @property
    def lora_metadata(self) -> AttentionMetadata:
        """The metadata that has each row's LoRA slot. Any cache group's does."""
        return self._caches[0].attn_metadata

    def get_cache(self, index: int) -> LayerCache:
        """Returns the cache at this index of the model's `CacheSpec.layers`."""
        return self._caches[index - self._first_cache]

    def look_up_positions(self, table: _PositionTable) -> Tensor:
        """Returns `table(positions)`, which is computed once for all the layers that share it."""
        assert self._positions is not None
        if table not in self._looked_up:
            self._looked_up[table] = table(self._positions)
        return self._looked_up[table]
