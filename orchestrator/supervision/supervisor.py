"""Starts a cluster's workers, and replaces each one that dies."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from baton.errors import BatonError
from baton.messages import Command, Started
from orchestrator.backoff import Backoff
from orchestrator.service import Service
from orchestrator.supervision.ray_worker import RayLostError, RayWorker
from orchestrator.supervision.startup import start_replacement, start_workers
from worker_process.worker import WorkerSettings

log = logging.getLogger("baton")


class Supervisor:
    """Use it on the event loop only."""

    def __init__(self, settings: Sequence[WorkerSettings], spawn: Callable[[WorkerSettings], RayWorker]) -> None:
        self._settings, self._spawn = settings, spawn
        self._workers: dict[str, RayWorker] = {}
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> list[Started]:
        self._workers = {each.name: self._spawn(each) for each in self._settings}
        await asyncio.gather(*(worker.connect() for worker in self._workers.values()))
        self._started = await start_workers(self._settings, self._call)
        return self._started

    async def supervise(self, service: Service) -> None:
        jobs = [self._keep_alive(*each, service) for each in zip(self._settings, self._started, strict=True)]
        self._tasks = [asyncio.create_task(job) for job in (*jobs, service.keep_time())]
        for task in self._tasks:
            task.add_done_callback(partial(_report_crash, service))

    def send(self, name: str, commands: list[Command]) -> None:
        self._workers[name].send(commands)

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        for worker in self._workers.values():
            worker.kill()

    async def _call(self, name: str, method: str, *arguments: Any) -> Any:
        return await self._workers[name].call(method, *arguments)

    async def _keep_alive(self, settings: WorkerSettings, first: Started, service: Service) -> None:
        name, backoff = settings.name, Backoff()
        while True:
            cause, lasted_s = await self._serve(name, service)
            while cause:
                self._workers[name].kill()
                service.on_worker_lost(name, cause)  # after `_serve` a second time, with the better cause
                delay_s = backoff.delay_after(lasted_s)
                log.error("%s died: %s. It is replaced %s", name, cause, f"in {delay_s:g} s" if delay_s else "now")
                await asyncio.sleep(delay_s)
                cause, lasted_s = await self._replace(settings, first, service), 0.0
            log.info("%s is ready again", name)

    async def _serve(self, name: str, service: Service) -> tuple[str, float]:
        """Gives the cause of the worker's death, and how long it had served."""
        worker, ready_at = self._workers[name], time.monotonic()
        symptom = await worker.serve(partial(service.on_report, name))
        lasted_s = time.monotonic() - ready_at
        service.on_worker_lost(name, symptom)  # its requests move at once, while Ray finds out what happened
        return await worker.cause_of_death() or symptom, lasted_s

    async def _replace(self, settings: WorkerSettings, first: Started, service: Service) -> str:
        """Gives the reason, if the replacement could not start."""
        service.on_worker_starting(settings.name)
        # On a thread, because it waits for Ray's control server, which the other workers can serve without.
        worker = self._workers[settings.name] = await asyncio.to_thread(self._spawn, settings)
        try:
            await worker.connect()
            service.on_worker_replaced(settings.name, await start_replacement(settings.name, first, self._call))
        except RayLostError:
            raise
        except BatonError as error:
            return str(error)
        return ""


def _report_crash(service: Service, task: "asyncio.Task[None]") -> None:
    if not task.cancelled():
        log.critical("The orchestrator can no longer look after its workers", exc_info=task.exception())
        service.is_live = False
