"""ForwardContext: what every layer may need to know of the step that is running."""

from collections.abc import Callable, Sequence

from torch import Tensor

from model_engine.kernels.attention_backend import AttentionMetadata, LayerCache

_PositionTable = Callable[[Tensor], Tensor]


class ForwardContext:
    """One step's caches and positions. A model makes it, and passes it to its layers.

    `caches` are those of this pipeline stage, whose first layer is `first_layer`.
    """

    def __init__(
        self, caches: Sequence[LayerCache], positions: Tensor | None = None, first_layer: int = 0
    ) -> None:
        self._caches = caches
        self._positions = positions
        self._first_layer = first_layer
        self._looked_up: dict[_PositionTable, Tensor] = {}

    @property
    def lora_metadata(self) -> AttentionMetadata:
        """The metadata that has each row's LoRA slot. Any cache group's does."""
        return self._caches[0].attn_metadata

    def get_cache(self, layer: int) -> LayerCache:
        return self._caches[layer - self._first_layer]

    def look_up_positions(self, table: _PositionTable) -> Tensor:
        """Returns `table(positions)`, which is computed once for all the layers that share it."""
        assert self._positions is not None
        if table not in self._looked_up:
            self._looked_up[table] = table(self._positions)
        return self._looked_up[table]
