"""What a CPU rank tells the orchestrator before it loads the model, and what it is told in return.

orchestrator/supervision/cpu_setup.py turns the one into the other.
"""

from collections.abc import Sequence
from typing import NamedTuple

from model_engine.kernels.cpu.shared_memory import MemoryHandle


class RankCpu(NamedTuple):
    """A rank's CPU, and its memory that other ranks may join."""

    dot_products: str | None  # the instructions that it could multiply with, such as "amx"
    memory: MemoryHandle | None


class CpuSetup(NamedTuple):
    """How a worker's ranks are to compute, and with whom they share memory."""

    dot_products: str | None = None  # None for float32
    # These are the arguments of `SharedMemory.join`.
    earlier_memories: Sequence[MemoryHandle] = ()
    starting_memories: Sequence[MemoryHandle] = ()
