"""Starts a cluster's workers, and replaces each one that dies.

This is what happens when a worker dies, whether it does prefill (context) or decode (generation).
`Supervisor._serve_and_replace` runs the chain:

1. Detection. `RayWorker.wait_for_death` returns when the leader's process ends or raises, its
   connection closes, or its heartbeats stop. A follower's death makes the leader raise.
2. Failover. `Service.on_worker_lost` calls `Dispatcher.on_worker_lost` at once, which restarts the
   worker's requests on the others, from the tokens that they have so far.
3. Replacement. All of the worker's ranks are killed, and a new worker of the same name starts,
   after a back-off that grows while replacements keep failing (orchestrator/utils/backoff.py).
   `Service.on_worker_replaced` then puts it in service.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any, ParamSpec, TypeVar

from baton.errors import BatonError
from baton.messages import WorkerCommand, WorkerInfo
from orchestrator.service.service import Service
from orchestrator.supervision.cpu_setup import CpuRegistry
from orchestrator.supervision.ray_worker import RayLostError, RayWorker
from orchestrator.supervision.startup import gather_or_cancel, start_replacement, start_workers
from orchestrator.utils.backoff import Backoff
from worker_process.settings import WorkerSettings
from worker_process.worker import WorkerMethod

log = logging.getLogger("baton")

P = ParamSpec("P")
T = TypeVar("T")


class Supervisor:
    """The owner of the workers' processes, with a task for each. Use it on the event loop only."""

    def __init__(
        self, new_worker: Callable[[WorkerSettings], RayWorker], cpus: CpuRegistry
    ) -> None:
        self._cpus = cpus
        self._new_worker = new_worker
        self._workers: dict[str, RayWorker] = {}
        # Each worker's task is under its name, and that of the deadline checks is under None.
        self._tasks: dict[str | None, asyncio.Task[None]] = {}

    async def start(
        self, all_settings: Sequence[WorkerSettings], serving: WorkerInfo | None = None
    ) -> list[WorkerInfo]:
        """Starts workers, with the same weights as `serving` if the cluster has a worker already.

        If it fails, the caller must `stop` them.
        """
        # Workers with the most tensor-parallel ranks go first, or small ones would take a part of
        # every node.
        largest_first = sorted(all_settings, key=lambda settings: -settings.tensor_parallel_size)
        workers = {settings.name: self._new_worker(settings) for settings in largest_first}
        self._workers |= workers
        await gather_or_cancel(worker.connect() for worker in workers.values())
        return await start_workers(all_settings, self._call, self._cpus, serving)

    async def supervise(
        self, service: Service, all_settings: Sequence[WorkerSettings], infos: Sequence[WorkerInfo]
    ) -> None:
        """Has started workers serve, and keeps them alive in the background. It returns at once.

        The first call also starts the service's deadline checks.
        """
        if None not in self._tasks:
            self._start_task(None, service.run_deadline_checks(), service)
        for settings, info in zip(all_settings, infos, strict=True):
            self._start_task(
                settings.name, self._serve_and_replace(settings, info, service), service
            )

    def send(self, name: str, commands: list[WorkerCommand]) -> None:
        self._workers[name].send(commands)

    async def stop(self, names: Sequence[str] | None = None) -> None:
        """Kills the named workers for good. With no names it stops all, and the deadline checks."""

        def is_stopping(name: str | None) -> bool:
            return names is None or name in names

        for task_name in list(filter(is_stopping, self._tasks)):
            self._tasks.pop(task_name).cancel()
        workers = {
            name: self._workers.pop(name) for name in list(self._workers) if is_stopping(name)
        }
        for name, worker in workers.items():
            worker.kill()
            self._cpus.forget(name)
        for worker in workers.values():
            await worker.wait_until_gone()

    def _start_task(
        self, name: str | None, coroutine: Coroutine[Any, Any, None], service: Service
    ) -> None:
        self._tasks[name] = asyncio.create_task(coroutine)
        self._tasks[name].add_done_callback(partial(_report_crash, service))

    async def _call(
        self, name: str, method: WorkerMethod[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await self._workers[name].call(method, *args, **kwargs)

    async def _serve_and_replace(
        self, settings: WorkerSettings, original: WorkerInfo, service: Service
    ) -> None:
        """Lets a worker serve, and replaces it each time that it dies, until it is cancelled."""
        name = settings.name
        backoff = Backoff()
        while True:
            cause, lasted_s = await self._serve_until_death(name, service)
            while cause:
                self._workers[name].kill()
                # The service has heard of the death already. This gives it the better cause, or
                # the reason why a replacement did not start.
                service.on_worker_lost(name, cause)
                delay_s = backoff.delay_after(lasted_s)
                when = f"in {delay_s:g} s" if delay_s else "now"
                log.error("%s died: %s. It is replaced %s", name, cause, when)
                await asyncio.sleep(delay_s)
                cause = await self._replace(settings, original, service)
                lasted_s = 0.0
            log.info("%s is ready again", name)

    async def _serve_until_death(self, name: str, service: Service) -> tuple[str, float]:
        """Passes a worker's reports to the service until it dies, and then starts the failover.

        Returns the cause of death, and the seconds for which the worker served.
        """
        worker = self._workers[name]
        ready_at = time.monotonic()
        worker.start_serving(partial(service.on_report, name))
        symptom = await worker.wait_for_death()
        lasted_s = time.monotonic() - ready_at
        # The worker's requests move at once, while Ray finds out what happened.
        service.on_worker_lost(name, symptom)
        cause = await worker.cause_of_death()
        return cause or symptom, lasted_s

    async def _replace(
        self, settings: WorkerSettings, original: WorkerInfo, service: Service
    ) -> str:
        """Makes one attempt to start a replacement. Returns why it failed, or "" if it started."""
        name = settings.name
        service.on_worker_starting(name)
        # The dead worker's resources are likely to be the only ones that the new one can have.
        await self._workers[name].wait_until_gone()
        self._workers[name] = self._new_worker(settings)
        try:
            await self._workers[name].connect()
            info = await start_replacement(name, original, self._call, self._cpus)
            service.on_worker_replaced(name, info)
        except RayLostError:
            raise
        except BatonError as error:
            return str(error)
        return ""


def _report_crash(service: Service, task: "asyncio.Task[None]") -> None:
    """Makes `/live` fail if one of the supervisor's tasks has ended without being cancelled."""
    if not task.cancelled():
        log.critical(
            "The orchestrator can no longer look after its workers", exc_info=task.exception()
        )
        service.is_live = False
