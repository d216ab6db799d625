"""Rotary position embeddings (RoPE and M-RoPE)."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from model_engine.config.model_config import ModelConfig, UnsupportedModelError
from model_engine.config.rope import build_cos_sin_cache, compute_frequencies
from model_engine.loader.weight_loader import WeightLoader
from model_engine.positions import COLUMN_SHIFT, MAX_GRID_SIDE, ROW_SHIFT


class RotaryEmbedding:
    """Looks up the cosines and sines for a step's positions. Attention applies them."""

    def __init__(
        self,
        loader: WeightLoader,
        parameters: ModelConfig,
        rotary_dim: int,
        mrope_section: Sequence[int],
    ) -> None:
        self._kernels = loader.kernels
        self._rotary_dim = rotary_dim
        self._mrope_section = list(mrope_section)
        max_positions = loader.spec.max_positions
        frequencies, amplitude = compute_frequencies(parameters, rotary_dim, max_positions)
        self._cos_sin_cache = loader.load_constant(
            partial(build_cos_sin_cache, frequencies, amplitude, max_positions)
        )

    def __call__(self, positions: Tensor) -> Tensor:
        if not self._mrope_section:
            return self._cos_sin_cache[positions]
        cos_sin = self._kernels.run_eager(self._mrope_cos_sin, positions, self._rotary_dim)
        return cos_sin.view(len(positions), 2, -1)

    def look_up_earlier(self, distance: int, positions: Tensor) -> Tensor:
        """Returns the cosines and sines of the positions `distance` earlier, or of position 0."""

        def look_up(positions: Tensor) -> Tensor:
            return self._cos_sin_cache[(positions - distance).clamp(min=0)].flatten(1)

        cos_sin = self._kernels.run_eager(look_up, positions, self._rotary_dim)
        return cos_sin.view(len(positions), 2, -1)

    def _mrope_cos_sin(self, packed: Tensor) -> Tensor:
        """Returns M-RoPE's cosines and sines, for positions packed as `positions.py` describes.

        The first section of frequencies follows the position. The other two add the image patch's
        row or column to it.
        """
        packed = packed.clamp(min=0)  # a CUDA graph's unused rows have -1
        position = packed % (1 << ROW_SHIFT)
        row = (packed >> ROW_SHIFT) % MAX_GRID_SIDE
        column = packed >> COLUMN_SHIFT
        axes = position, position + row, position + column
        tables = zip(self._cos_sin_cache.split(self._mrope_section, dim=2), axes, strict=True)
        return torch.cat([table[rows] for table, rows in tables], dim=2).flatten(1)


def get_rope(
    loader: WeightLoader,
    layer_type: str | None = None,
    may_be_partial: bool = False,
    mrope_section: Sequence[int] = (),
    head_dim: int | None = None,
) -> RotaryEmbedding:
    """Returns the RoPE of the config's `rope_parameters`, which the layers share.

    Give `layer_type` if each type of layer has parameters of its own. A family may apply
    `partial_rotary_factor`, and rotate only the first part of each head. With M-RoPE,
    `mrope_section` counts the frequencies that follow the position, the row and the column.
    `head_dim` is the spec's by default.
    """
    parameters = loader.config.section("rope_parameters")
    if layer_type:
        parameters = parameters.section(layer_type)
    rotary_dim = head_dim or loader.spec.head_dim
    if parameters.rope_type != "proportional":  # which has its own use for the factor
        if not may_be_partial:
            parameters.require("partial_rotary_factor", 1)
        rotary_dim = int(rotary_dim * parameters.get("partial_rotary_factor", 1))
    if rotary_dim % 2:
        raise UnsupportedModelError(
            f"RoPE over an odd number of elements, {rotary_dim}, is not supported"
        )
    build = partial(RotaryEmbedding, loader, parameters, rotary_dim, mrope_section)
    return loader.share(("rope", layer_type, rotary_dim), build)
