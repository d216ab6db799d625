"""Takes workers from new processes to serving, through any means of calling them."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Iterable, Sequence
from typing import ParamSpec, Protocol, TypeVar

from baton.errors import ConfigError
from baton.messages import WorkerInfo
from worker_process.ranks.rank import FreeMemory
from worker_process.settings import WorkerSettings
from worker_process.worker import Worker, WorkerMethod

log = logging.getLogger("baton")

P = ParamSpec("P")
T = TypeVar("T")

_PROGRESS_INTERVAL_S = 15.0


class WorkerCaller(Protocol):
    """Calls a method of the named worker's `Worker`, wherever that object lives."""

    def __call__(
        self, name: str, method: WorkerMethod[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Awaitable[T]: ...


async def start_workers(
    workers: Sequence[WorkerSettings], call: WorkerCaller, serving: WorkerInfo | None = None
) -> list[WorkerInfo]:
    """They must have the same weights as each other, and as a worker that is `serving` already."""
    fingerprints = await all_or_none(_load(worker.name, call) for worker in workers)
    for worker, weights in zip(workers, fingerprints, strict=True):
        expected = (
            ("the cluster", serving.kv_format.weights_fingerprint)
            if serving
            else (workers[0].name, fingerprints[0])
        )
        _require_same_weights(worker.name, weights, *expected)

    # Everyone measures before anyone allocates, and then the ranks on a device divide what is left.
    rooms: list[list[FreeMemory]] = await all_or_none(
        call(worker.name, Worker.rooms) for worker in workers
    )
    _require_host_tiers_to_fit(workers, rooms)
    sharers = Counter((room.node, room.device) for own in rooms for room in own)
    shares = [
        tuple(room.free_bytes // sharers[room.node, room.device] for room in own) for own in rooms
    ]
    return await all_or_none(
        call(worker.name, Worker.start, own) for worker, own in zip(workers, shares, strict=True)
    )


async def start_replacement(name: str, first: WorkerInfo, call: WorkerCaller) -> WorkerInfo:
    """It gets the first one's shares of memory, so that the cluster's limits stay."""
    _require_same_weights(
        name, await _load(name, call), "the cluster", first.kv_format.weights_fingerprint
    )
    return await call(name, Worker.start, first.memory_shares)


async def all_or_none(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """The first failure calls the others off."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _require_same_weights(name: str, weights: str, other: str, expected: str) -> None:
    if weights != expected:
        raise ConfigError(
            f"{name} has other weights than {other} (fingerprints {weights} and {expected}): "
            "the model's files differ between their nodes, or have changed"
        )


def _require_host_tiers_to_fit(
    workers: Sequence[WorkerSettings], rooms: list[list[FreeMemory]]
) -> None:
    wanted: Counter[str] = Counter()
    for worker, own in zip(workers, rooms, strict=True):
        for room in own:
            wanted[room.node] += worker.engine.kv_cache.host_cache_size // len(own)
    for room in (room for own in rooms for room in own):
        if wanted[room.node] > room.free_host_bytes:
            raise ConfigError(
                f"host_cache_size comes to {wanted[room.node] >> 20} MiB for the workers on {room.node}, "
                f"which has {room.free_host_bytes >> 20} MiB free"
            )


async def _load(name: str, call: WorkerCaller) -> str:
    """Gives the fingerprint of its weights."""
    began = time.monotonic()
    loading = asyncio.ensure_future(call(name, Worker.load))
    try:
        while not (await asyncio.wait([loading], timeout=_PROGRESS_INTERVAL_S))[0]:
            log.info(
                "%s is still loading (%.0f s); a first start also compiles the kernels",
                name,
                time.monotonic() - began,
            )
        weights = loading.result()
    finally:
        loading.cancel()
    log.info("%s has loaded the model (%.1f s)", name, time.monotonic() - began)
    return weights
