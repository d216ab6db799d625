"""The machine's vector registers, and the tile shapes that fill them."""

import os
import platform
from typing import NamedTuple

from llvmlite import binding

from baton.errors import ConfigError

LANES = 16  # of a strip, on every machine, so that layouts and the order of sums are the same everywhere


class TileShape(NamedTuple):
    rows: int
    strips: int


class VectorUnit(NamedTuple):
    name: str
    lanes: int  # float32 numbers in a register
    sum_registers: int  # three quarters of all; the rest hold the factors
    tile_heights: tuple[int, ...]  # tallest first

    @property
    def tile_shapes(self) -> list[TileShape]:
        """Each is as wide as the registers allow, because a multiply-add must wait for the last one on its sum."""
        most_cells = self.sum_registers * self.lanes // LANES
        return [
            TileShape(rows, next(strips for strips in (4, 2, 1) if rows * strips <= most_cells))
            for rows in self.tile_heights
        ]


AVX2 = VectorUnit("avx2", lanes=8, sum_registers=12, tile_heights=(6, 5, 4, 3, 2, 1))
AVX512 = VectorUnit("avx512", lanes=16, sum_registers=24, tile_heights=(12, 8, 4, 3, 2, 1))
NEON = VectorUnit("neon", lanes=4, sum_registers=24, tile_heights=(6, 5, 4, 3, 2, 1))
VECTOR_UNITS = {unit.name: unit for unit in (AVX2, AVX512, NEON)}


def unit_for(architecture: str, has_avx512: bool) -> VectorUnit:
    if architecture in ("aarch64", "arm64"):
        return NEON
    return AVX512 if has_avx512 else AVX2


def chosen_unit() -> VectorUnit:
    """Any unit's tiles run on any machine, with the same results, so a variable may name another one."""
    name = os.environ.get("BATON_CPU_TILES")
    if not name:
        return unit_for(platform.machine(), binding.get_host_cpu_features().get("avx512f", False))
    if name not in VECTOR_UNITS:
        raise ConfigError(f"BATON_CPU_TILES is {name!r}, but must be one of {', '.join(VECTOR_UNITS)}")
    return VECTOR_UNITS[name]


UNIT = chosen_unit()
