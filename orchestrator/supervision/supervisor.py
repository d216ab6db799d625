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
from orchestrator.supervision.ray_worker import RayWorker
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
            worker, ready_at = self._workers[name], time.monotonic()
            # Its requests move at once. Ray can take a moment longer to say what happened.
            symptom = await worker.serve(partial(service.on_report, name))
            lasted_s = time.monotonic() - ready_at
            service.on_worker_lost(name, symptom)
            cause = await worker.cause_of_death() or symptom
            while True:
                self._workers[name].kill()
                service.on_worker_lost(name, cause)
                delay_s = backoff.delay_after(lasted_s)
                log.error("%s died: %s. It is replaced %s", name, cause, f"in {delay_s:g} s" if delay_s else "now")
                await asyncio.sleep(delay_s)
                service.on_worker_starting(name)
                try:
                    self._workers[name] = self._spawn(settings)
                    await self._workers[name].connect()
                    service.on_worker_replaced(name, await start_replacement(name, first, self._call))
                    break
                except BatonError as error:
                    cause, lasted_s = str(error), 0.0
            log.info("%s is ready again", name)


def _report_crash(service: Service, task: "asyncio.Task[None]") -> None:
    if not task.cancelled():
        log.critical("The orchestrator can no longer look after its workers", exc_info=task.exception())
        service.is_live = False
