"""Takes workers from new processes to serving, through any means of calling them."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from itertools import permutations
from typing import Any

from baton.errors import ConfigError
from baton.messages import LinkName, Started
from worker_process.worker import WorkerSettings

log = logging.getLogger("baton")

Call = Callable[..., Awaitable[Any]]  # (worker name, method, *arguments)

_PROGRESS_INTERVAL_S = 15.0


async def start_workers(workers: Sequence[WorkerSettings], call: Call) -> list[Started]:
    await asyncio.gather(*(_load(worker.name, call) for worker in workers))

    # One at a time, in one order, so that no two workers can each be waiting for a third.
    for sender, receiver in permutations(workers, 2):
        if sender.role.sends_to(receiver.role):
            link, address = LinkName(sender.name, receiver.name, epoch=0), await call(sender.name, "open_link")
            await asyncio.gather(*(call(end.name, "connect_link", link, address) for end in (sender, receiver)))

    # Everyone measures before anyone allocates, and then the workers on a device divide what is left.
    memories = await asyncio.gather(*(call(worker.name, "free_memory") for worker in workers))
    await _require_host_tiers_to_fit(workers, [device.rpartition("/")[0] for device, _ in memories], call)
    sharers = Counter(device for device, _ in memories)
    shares = [free_bytes // sharers[device] for device, free_bytes in memories]
    return await asyncio.gather(
        *(call(worker.name, "start", share) for worker, share in zip(workers, shares, strict=True))
    )


async def start_replacement(name: str, first: Started, call: Call) -> Started:
    """It gets the first one's share of memory, so that the cluster's limits stay. Its links are made as it serves."""
    await _load(name, call)
    return await call(name, "start", first.memory_share)


async def _require_host_tiers_to_fit(workers: Sequence[WorkerSettings], nodes: list[str], call: Call) -> None:
    wanted: Counter[str] = Counter()
    for worker, node in zip(workers, nodes, strict=True):
        wanted[node] += worker.engine.kv_cache.host_cache_size
    for node, num_bytes in (+wanted).items():
        if num_bytes > (free_bytes := await call(workers[nodes.index(node)].name, "free_host_memory")):
            raise ConfigError(
                f"host_cache_size comes to {num_bytes >> 20} MiB for the workers on {node}, "
                f"which has {free_bytes >> 20} MiB free"
            )


async def _load(name: str, call: Call) -> None:
    began = time.monotonic()
    loading = asyncio.ensure_future(call(name, "load"))
    try:
        while not (await asyncio.wait([loading], timeout=_PROGRESS_INTERVAL_S))[0]:
            log.info(
                "%s is still loading (%.0f s); a first start also compiles the kernels", name, time.monotonic() - began
            )
        loading.result()
    finally:
        loading.cancel()
    log.info("%s has loaded the model (%.1f s)", name, time.monotonic() - began)
