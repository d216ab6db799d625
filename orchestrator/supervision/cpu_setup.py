"""What a cluster's CPU ranks agree on before they load: their arithmetic and shared memory."""

import logging
import secrets
from collections.abc import Mapping, Sequence
from itertools import chain

from baton.errors import ConfigError
from model_engine.kernels.cpu.shared_memory import MemoryHandle
from worker_process.ranks.cpu_setup import CpuSetup, RankCpu

log = logging.getLogger("baton")


class CpuRegistry:
    """The CPU ranks of one cluster, oldest first, for as long as the cluster lives.

    The first workers decide the arithmetic: dot-product instructions if all their CPUs have the
    same ones, and otherwise float32, which every CPU rounds alike. A later worker whose CPU cannot
    match that is refused if the cluster `must_be_deterministic`.
    """

    def __init__(self, must_be_deterministic: bool = False) -> None:
        self.memory_name = f"baton-{secrets.token_hex(8)}"
        self._must_be_deterministic = must_be_deterministic
        self._ranks: dict[str, Sequence[RankCpu]] = {}
        self._has_agreed = False
        self._dot_products: str | None = None

    def register(self, new_ranks: Mapping[str, Sequence[RankCpu]]) -> dict[str, CpuSetup]:
        """Takes the ranks of workers that are about to load, and returns each worker's setup."""
        if not self._has_agreed:
            self._dot_products = _choose_dot_products(list(chain(*new_ranks.values())))
            self._has_agreed = True
        can_match = {name: self._check_match(name, ranks) for name, ranks in new_ranks.items()}
        for name in new_ranks:
            self.forget(name)
        memories = _list_memories(self._ranks), _list_memories(new_ranks)
        self._ranks |= new_ranks
        return {
            name: CpuSetup(self._dot_products if can_match[name] else None, *memories)
            for name in new_ranks
        }

    def forget(self, name: str) -> None:
        self._ranks.pop(name, None)

    def _check_match(self, name: str, ranks: Sequence[RankCpu]) -> bool:
        """Returns whether a worker can compute as the cluster does, and warns or raises if not."""
        if not self._dot_products or all(rank.dot_products == self._dot_products for rank in ranks):
            return True
        problem = (
            f"{name} cannot multiply with {self._dot_products} instructions, as the cluster does. "
            "Restart with cpu_arithmetic: float32 for workers on unlike CPUs to agree"
        )
        if self._must_be_deterministic:
            raise ConfigError(problem)
        log.warning("An answer can vary from now on: %s", problem)
        return False


def _choose_dot_products(ranks: Sequence[RankCpu]) -> str | None:
    kinds = {rank.dot_products for rank in ranks}
    if len(kinds) > 1:
        log.info("The workers' CPUs or dtypes differ, so all of them multiply in float32")
        return None
    return next(iter(kinds), None)


def _list_memories(ranks: Mapping[str, Sequence[RankCpu]]) -> list[MemoryHandle]:
    return [rank.memory for rank in chain(*ranks.values()) if rank.memory]
