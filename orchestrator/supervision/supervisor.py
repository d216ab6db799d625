"""Starts a cluster's workers, and replaces each one that dies."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ParamSpec, TypeVar

from baton.errors import BatonError
from baton.messages import WorkerCommand, WorkerInfo
from orchestrator.service.service import Service
from orchestrator.supervision.ray_worker import RayLostError, RayWorker
from orchestrator.supervision.startup import all_or_none, start_replacement, start_workers
from orchestrator.utils.backoff import Backoff
from worker_process.settings import WorkerSettings
from worker_process.worker import WorkerMethod

log = logging.getLogger("baton")

P = ParamSpec("P")
T = TypeVar("T")


class Supervisor:
    """Use it on the event loop only."""

    def __init__(self, new_worker: Callable[[WorkerSettings], RayWorker]) -> None:
        self._new_worker = new_worker
        self._workers: dict[str, RayWorker] = {}
        self._tasks: dict[str | None, asyncio.Task[None]] = {}  # each worker's, and the clock's

    async def start(
        self, settings: Sequence[WorkerSettings], serving: WorkerInfo | None = None
    ) -> list[WorkerInfo]:
        """If it fails, the caller must `stop` them."""
        # or narrow ones would break up every node
        widest_first = sorted(settings, key=lambda each: -each.tensor_size)
        self._workers |= {each.name: self._new_worker(each) for each in widest_first}
        await all_or_none(self._workers[each.name].connect() for each in widest_first)
        return await start_workers(settings, self._call, serving)

    async def supervise(
        self, service: Service, settings: Sequence[WorkerSettings], started: Sequence[WorkerInfo]
    ) -> None:
        if None not in self._tasks:
            self._watch(None, service.run_deadline_checks(), service)
        for each, first in zip(settings, started, strict=True):
            self._watch(each.name, self._keep_alive(each, first, service), service)

    def send(self, name: str, commands: list[WorkerCommand]) -> None:
        self._workers[name].send(commands)

    async def stop(self, names: Sequence[str] | None = None) -> None:
        """Those workers, or everything."""
        for name in list(self._tasks) if names is None else self._tasks.keys() & names:
            self._tasks.pop(name).cancel()
        ending = [
            self._workers.pop(name)
            for name in list(self._workers)
            if names is None or name in names
        ]
        for worker in ending:
            worker.kill()
        for worker in ending:
            await worker.wait_until_gone()

    def _watch(self, name: str | None, job: Any, service: Service) -> None:
        self._tasks[name] = asyncio.create_task(job)
        self._tasks[name].add_done_callback(partial(_report_crash, service))

    async def _call(
        self, name: str, method: WorkerMethod[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await self._workers[name].call(method, *args, **kwargs)

    async def _keep_alive(
        self, settings: WorkerSettings, first: WorkerInfo, service: Service
    ) -> None:
        name = settings.name
        backoff = Backoff()
        while True:
            cause, lasted_s = await self._serve(name, service)
            while cause:
                self._workers[name].kill()
                # after `_serve` a second time, with the better cause
                service.on_worker_lost(name, cause)
                delay_s = backoff.delay_after(lasted_s)
                log.error(
                    "%s died: %s. It is replaced %s",
                    name,
                    cause,
                    f"in {delay_s:g} s" if delay_s else "now",
                )
                await asyncio.sleep(delay_s)
                cause = await self._replace(settings, first, service)
                lasted_s = 0.0
            log.info("%s is ready again", name)

    async def _serve(self, name: str, service: Service) -> tuple[str, float]:
        """Gives the cause of the worker's death, and how long it had served."""
        worker = self._workers[name]
        ready_at = time.monotonic()
        symptom = await worker.serve(partial(service.on_report, name))
        lasted_s = time.monotonic() - ready_at
        # its requests move at once, while Ray finds out what happened
        service.on_worker_lost(name, symptom)
        return await worker.cause_of_death() or symptom, lasted_s

    async def _replace(self, settings: WorkerSettings, first: WorkerInfo, service: Service) -> str:
        """Gives the reason, if the replacement could not start."""
        service.on_worker_starting(settings.name)
        # its place is likely to be the only one
        await self._workers[settings.name].wait_until_gone()
        worker = self._workers[settings.name] = self._new_worker(settings)
        try:
            await worker.connect()
            service.on_worker_replaced(
                settings.name, await start_replacement(settings.name, first, self._call)
            )
        except RayLostError:
            raise
        except BatonError as error:
            return str(error)
        return ""


def _report_crash(service: Service, task: "asyncio.Task[None]") -> None:
    if not task.cancelled():
        log.critical(
            "The orchestrator can no longer look after its workers", exc_info=task.exception()
        )
        service.is_live = False
