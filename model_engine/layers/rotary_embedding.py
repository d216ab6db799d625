"""The cosines and sines that a step's rows are rotated by."""

import torch
from torch import Tensor

from model_engine.config.model_spec import ModelSpec
from model_engine.config.rope import Parameters, rotary_table
from model_engine.kernels.interface import Kernels
from model_engine.positions import COLUMN_SHIFT, MAX_GRID_SIDE, ROW_SHIFT


class RotaryEmbedding:
    def __init__(self, spec: ModelSpec, parameters: Parameters, kernels: Kernels) -> None:
        self._kernels = kernels
        self._head_size = spec.head_size
        self._sections = spec.rotary_sections
        self._table = torch.from_numpy(
            rotary_table(parameters, spec.head_size, spec.max_positions)
        ).to(kernels.device)

    def __call__(self, positions: Tensor) -> Tensor:
        if not self._sections:
            return self._table[positions]
        return self._kernels.run_eager(self._by_sections, positions, self._head_size).view(
            len(positions), 2, -1
        )

    def _by_sections(self, packed: Tensor) -> Tensor:
        """M-RoPE: some frequencies follow the position, and the others add the row or the column to it."""
        packed = packed.clamp(min=0)  # a CUDA graph's unused rows have -1
        position = packed % (1 << ROW_SHIFT)
        row = (packed >> ROW_SHIFT) % MAX_GRID_SIDE
        column = packed >> COLUMN_SHIFT
        axes = position, position + row, position + column
        tables = zip(self._table.split(self._sections, dim=2), axes, strict=True)
        return torch.cat([table[rows] for table, rows in tables], dim=2).flatten(1)
