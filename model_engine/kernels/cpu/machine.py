"""The CPU's vector unit (AVX2, AVX-512 or NEON), and the register tile shapes that suit it."""

import os
import platform
from typing import NamedTuple

from llvmlite import binding

from baton.errors import ConfigError

# The kernels' vectors have this many float32 lanes on every machine, whatever its registers hold,
# so that memory layouts and the order of sums are the same everywhere.
LANES = 16


class TileShape(NamedTuple):
    """The size of a register tile. In GEMM terms, MR is `rows` and NR is `panels * LANES`."""

    rows: int
    panels: int


class VectorUnit(NamedTuple):
    """A SIMD instruction set, and how the micro-kernel is tuned for it."""

    name: str
    lanes: int  # how many float32 values one register holds
    # The shapes are in order, tallest first. The first one's accumulators take three quarters of
    # the registers, and its operands the rest. Short tiles are wider, to hide FMA latency: an FMA
    # must wait for the previous one on the same accumulator.
    tile_shapes: list[TileShape]
    # A matmul of few rows prefetches its weights this far ahead. That speeds up Zen 5 (AVX-512),
    # and slows down Zen 3 (AVX2).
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
    """Returns the unit that BATON_CPU_TILES names, or else this machine's own.

    Any unit's tile shapes run on any machine, with the same results.
    """
    name = os.environ.get("BATON_CPU_TILES")
    if not name:
        has_avx512 = binding.get_host_cpu_features().get("avx512f", False)
        return default_vector_unit(platform.machine(), has_avx512)
    if name not in VECTOR_UNITS:
        raise ConfigError(
            f"BATON_CPU_TILES is {name!r}, but must be one of {', '.join(VECTOR_UNITS)}"
        )
    return VECTOR_UNITS[name]


UNIT = select_vector_unit()
