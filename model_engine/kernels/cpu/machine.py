"""The machine's vector registers, and the tile shapes that fill them."""

import os
import platform
from typing import NamedTuple

from llvmlite import binding

from baton.errors import ConfigError

# of a panel, on every machine, so that layouts and the order of sums are the same everywhere
LANES = 16


class TileShape(NamedTuple):
    rows: int
    panels: int


class VectorUnit(NamedTuple):
    name: str
    lanes: int  # float32 numbers in a register
    # Tallest first. The first one's sums take three quarters of the registers, and its factors the rest. Low tiles are
    # wider, because a multiply-add must wait for the last one on its sum.
    tile_shapes: list[TileShape]
    # How far a product of few rows prefetches its weights. That speeds up Zen 5 (AVX-512), and slows Zen 3 (AVX2).
    panels_ahead: int = 0


def _shapes(*shapes: tuple[int, int]) -> list[TileShape]:
    return [TileShape(*shape) for shape in shapes]


# AVX2 has 16 registers, and the others have 32.
AVX2 = VectorUnit("avx2", 8, _shapes((6, 1), (5, 1), (4, 1), (3, 1), (2, 2), (1, 4)))
AVX512 = VectorUnit(
    "avx512", 16, _shapes((12, 2), (8, 2), (4, 4), (3, 4), (2, 4), (1, 4)), panels_ahead=4
)
NEON = VectorUnit("neon", 4, _shapes((6, 1), (5, 1), (4, 1), (3, 1), (2, 2), (1, 4)))
VECTOR_UNITS = {unit.name: unit for unit in (AVX2, AVX512, NEON)}


def default_vector_unit(architecture: str, has_avx512: bool) -> VectorUnit:
    if architecture in ("aarch64", "arm64"):
        return NEON
    return AVX512 if has_avx512 else AVX2


def select_vector_unit() -> VectorUnit:
    """Any unit's tiles run on any machine, with the same results, so a variable may name another one."""
    name = os.environ.get("BATON_CPU_TILES")
    if not name:
        return default_vector_unit(
            platform.machine(), binding.get_host_cpu_features().get("avx512f", False)
        )
    if name not in VECTOR_UNITS:
        raise ConfigError(
            f"BATON_CPU_TILES is {name!r}, but must be one of {', '.join(VECTOR_UNITS)}"
        )
    return VECTOR_UNITS[name]


UNIT = select_vector_unit()
