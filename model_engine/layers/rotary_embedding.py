"""Rotary position embeddings (RoPE and M-RoPE)."""

import torch
from torch import Tensor

from model_engine.config.model_spec import ModelSpec
from model_engine.config.rope import RopeParameters, build_cos_sin_cache
from model_engine.kernels.interface import Kernels
from model_engine.positions import COLUMN_SHIFT, MAX_GRID_SIDE, ROW_SHIFT


class RotaryEmbedding:
    """Looks up the cosines and sines for a step's positions. `rotate_and_store` applies them."""

    def __init__(self, spec: ModelSpec, parameters: RopeParameters, kernels: Kernels) -> None:
        self._kernels = kernels
        self._head_dim = spec.head_dim
        self._mrope_section = spec.mrope_section
        table = build_cos_sin_cache(parameters, spec.head_dim, spec.max_positions)
        self._cos_sin_cache = torch.from_numpy(table).to(kernels.device)

    def __call__(self, positions: Tensor) -> Tensor:
        if not self._mrope_section:
            return self._cos_sin_cache[positions]
        cos_sin = self._kernels.run_eager(self._mrope_cos_sin, positions, self._head_dim)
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
