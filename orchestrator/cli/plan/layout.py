"""A layout: one way to divide the devices among workers, with the limits on their steps."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from baton.config import Role
from orchestrator.cli.plan.profile import WorkerCosts

MAX_BATCH_SIZE = 256
_MAX_SAMPLE_WORKERS = 4
_MAX_SAMPLE_SEQUENCES = 256  # decodes are what a simulation spends its time on


class PoolLayout(NamedTuple):
    """The workers of one role in a layout: how many there are, and of which size."""

    role: Role
    num_workers: int
    costs: WorkerCosts

    @property
    def devices(self) -> int:
        return self.num_workers * self.costs.devices

    def describe(self, device: str) -> str:
        text = f"{self.num_workers} {self.role}"
        if self.costs.devices > 1:
            text += f" of {self.costs.devices} {'threads' if device == 'cpu' else 'GPUs'}"
        return text


@dataclass(frozen=True)
class ClusterLayout:
    """A cluster's pools of workers, which are either one mixed pool or the two of a split.

    Both pools get the same limits on a step, so that workers of one size can change roles.
    """

    pools: tuple[PoolLayout, ...]  # the mixed pool, or the context and then the generation pool
    max_num_tokens: int
    max_batch_size: int

    @property
    def is_split(self) -> bool:
        return len(self.pools) > 1

    def describe(self, device: str) -> str:
        pools = " + ".join(pool.describe(device) for pool in self.pools)
        return f"{pools}, chunk {self.max_num_tokens}"

    def settings(self, device: str) -> dict[str, Any]:
        """Returns the layout as the settings of a cluster YAML."""
        settings: dict[str, Any] = {
            "device": device,
            "max_num_tokens": self.max_num_tokens,
            "max_batch_size": self.max_batch_size,
        }
        for pool in self.pools:
            settings[pool.role.section_key] = {
                "num_instances": pool.num_workers,
                worker_size_key(device): pool.costs.devices,
            }
        return settings

    def scale_down(self) -> "LayoutSample":
        """Returns a few of the layout's workers to simulate, since all would take too long."""
        if sum(pool.num_workers for pool in self.pools) <= _MAX_SAMPLE_WORKERS:
            return LayoutSample(self, prefill_share=1.0, decode_share=1.0)
        prefill_pool = self.pools[0]
        decode_pool = self.pools[-1]  # in a mixed layout, the same pool
        # Prompts need two workers to choose from, to queue as they would in the whole layout.
        min_decode = 1 if self.is_split else 2
        num_decode = max(min_decode, _MAX_SAMPLE_SEQUENCES // self.max_batch_size)
        num_decode = min(num_decode, decode_pool.num_workers, _MAX_SAMPLE_WORKERS)
        decode_share = num_decode / decode_pool.num_workers
        pools = [decode_pool._replace(num_workers=num_decode)]
        if self.is_split:
            num_prefill = max(2, math.ceil(decode_share * prefill_pool.num_workers))
            num_prefill = min(num_prefill, prefill_pool.num_workers)
            pools.insert(0, prefill_pool._replace(num_workers=num_prefill))
        prefill_share = pools[0].num_workers / prefill_pool.num_workers
        return LayoutSample(replace(self, pools=tuple(pools)), prefill_share, decode_share)


class LayoutSample(NamedTuple):
    """A small layout that stands in for a large one, with its shares of that one's requests.

    It prefills `prefill_share` of them and decodes `decode_share`: the others end at their first
    token. So each worker has the load that it would have in the whole layout.
    """

    layout: ClusterLayout
    prefill_share: float
    decode_share: float  # at most `prefill_share`


def worker_size_key(device: str) -> str:
    """Returns the YAML key that gives a worker several devices."""
    return "threads" if device == "cpu" else "tensor_parallel_size"
