"""One way to use the devices."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from baton.config import Role
from orchestrator.cli.plan.profile import WorkerCosts

_CELL_WORKERS = 4
_CELL_SEQUENCES = 256  # decodes are what a simulation spends its time on


class PoolLayout(NamedTuple):
    role: Role
    workers: int
    costs: WorkerCosts

    @property
    def devices(self) -> int:
        return self.workers * self.costs.devices


@dataclass(frozen=True)
class Layout:
    """Both sides get the same limits on a step, so that workers of one size can change roles."""

    sides: tuple[PoolLayout, ...]  # the mixed one, or the context and then the generation one
    max_num_tokens: int
    max_batch_size: int

    @property
    def is_split(self) -> bool:
        return len(self.sides) > 1

    def describe(self, device: str) -> str:
        def of(side: PoolLayout) -> str:
            size = side.costs.devices
            return (
                f"{side.workers} {side.role}"
                + f" of {size} {'threads' if device == 'cpu' else 'GPUs'}" * (size > 1)
            )

        return f"{' + '.join(map(of, self.sides))}, chunk {self.max_num_tokens}"

    def settings(self, device: str) -> dict[str, Any]:
        """As in a cluster YAML."""
        limits = {
            "device": device,
            "max_num_tokens": self.max_num_tokens,
            "max_batch_size": self.max_batch_size,
        }
        return limits | {
            side.role.section_key: {
                "num_instances": side.workers,
                size_key(device): side.costs.devices,
            }
            for side in self.sides
        }

    def cell(self) -> "Cell":
        """A few of its workers, since simulating them all would take too long."""
        *readers, writers = self.sides
        if sum(side.workers for side in self.sides) <= _CELL_WORKERS:
            return Cell(self, 1.0, 1.0)
        few = min(
            writers.workers,
            _CELL_WORKERS,
            max(1 if readers else 2, _CELL_SEQUENCES // self.max_batch_size),
        )
        share = few / writers.workers
        sides = [
            side._replace(workers=min(side.workers, max(2, math.ceil(share * side.workers))))
            for side in readers
        ]
        cell = replace(self, sides=(*sides, writers._replace(workers=few)))
        return Cell(cell, cell.sides[0].workers / self.sides[0].workers, share)


class Cell(NamedTuple):
    """Each worker has the load that it would have in the whole, if some requests end at their first token."""

    layout: Layout
    prompt_share: float  # of the whole layout's
    answer_share: float  # likewise, and no more than that


def size_key(device: str) -> str:
    """That gives a worker several devices."""
    return "threads" if device == "cpu" else "tensor_parallel_size"
