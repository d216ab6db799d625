"""A cluster's actors: making them, connecting to them and noticing their deaths."""

import asyncio
import importlib.util
import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import psutil
import ray
import torch
from ray._private.utils import get_num_cpus

from baton.config import ClusterConfig
from baton.errors import BatonError, ConfigError, UnavailableError
from baton.messages import Command, Report
from orchestrator.addresses import join_address
from orchestrator.supervision import placement
from orchestrator.supervision.actor import WorkerActor
from orchestrator.supervision.orchestrator_end import OrchestratorEnd
from orchestrator.supervision.settings import Hardware
from worker_process.worker import WorkerSettings

log = logging.getLogger("baton")

_PLACEMENT_TIMEOUT_S = 180.0
_START_CALL_TIMEOUT_S = 3600.0
_LISTEN_TIMEOUT_S = 60.0
_WATCH_INTERVAL_S = 0.25
_WAIT_FOR_CAUSE_S = 1.0  # when a connection closes, Ray usually says why


def find_hardware(config: ClusterConfig, weight_bytes: int, embedded: bool) -> Hardware:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    free = ray.available_resources()
    if embedded:  # it was told of no cores, and its figure for memory is from when it started
        free = nodes[0] = nodes[0] | {"CPU": get_num_cpus(), "memory": psutil.virtual_memory().available}
    why_no_nccl = None
    if importlib.util.find_spec("cupy") is None:
        why_no_nccl = "cupy is not installed (the cuda12 or cuda13 extra)"
    elif torch.version.cuda is None:
        why_no_nccl = "this build of torch has no CUDA"
    device = placement.choose_device(config.device, nodes, why_no_nccl)
    return placement.share_out(device, len(config.workers()), weight_bytes, nodes, free)


class RayWorkers:
    def __init__(self, workers: Sequence[WorkerSettings], hardware: Hardware, embedded: bool) -> None:
        actor_class: Any = ray.remote(WorkerActor)
        # With no max_concurrency, `serve` occupies Ray's main thread, which would otherwise take the GIL every 10 ms.
        options = {"num_cpus": 0 if embedded else hardware.cpus, "num_gpus": hardware.gpus, "enable_task_events": False}
        self._actors = {worker.name: actor_class.options(**options).remote(worker) for worker in workers}
        self._ends: dict[str, OrchestratorEnd] = {}
        self._supervisors: list[asyncio.Task[None]] = []

    async def call(self, name: str, method: str, *arguments: Any) -> Any:
        """For start-up."""
        actor = self._actors[name]
        try:
            await asyncio.wait_for(actor.__ray_ready__.remote(), _PLACEMENT_TIMEOUT_S)
        except TimeoutError:
            raise ConfigError(f"Ray found no place for {name} in {_PLACEMENT_TIMEOUT_S:g} s") from None
        except ray.exceptions.RayError as error:
            raise UnavailableError(f"{name} could not start: {error}") from error
        try:
            return await asyncio.wait_for(actor.call.remote(method, *arguments), _START_CALL_TIMEOUT_S)
        except (ray.exceptions.RayError, TimeoutError) as error:
            if isinstance(cause := getattr(error, "cause", None), BatonError):
                raise type(cause)(f"{name}: {cause}") from None
            raise UnavailableError(f"{name} could not start: {method} failed: {error}") from error

    def send(self, name: str, commands: list[Command]) -> None:
        self._ends[name].send(commands)

    async def supervise(
        self, on_report: Callable[[str, Report], None], on_lost: Callable[[str, str], None], timeout_s: float
    ) -> None:
        """Connects to each worker directly: a Ray call or a streamed item costs about a millisecond."""
        serving = {name: await self._connect(name, on_report) for name in self._actors}
        for name, call in serving.items():  # only now, since the others are told of a loss
            self._supervisors.append(asyncio.create_task(self._supervise(name, call, on_lost, timeout_s)))

    async def stop(self) -> None:
        for supervisor in self._supervisors:
            supervisor.cancel()
        for actor in self._actors.values():
            ray.kill(actor)
        for end in self._ends.values():
            end.close()

    async def _connect(self, name: str, on_report: Callable[[str, Report], None]) -> Awaitable[None]:
        """Gives the call that lasts as long as the worker serves."""
        try:
            invitation = await asyncio.wait_for(self._actors[name].listen.remote(), _LISTEN_TIMEOUT_S)
        except (ray.exceptions.RayError, TimeoutError) as error:
            raise UnavailableError(f"{name} could not listen for the orchestrator: {error!r}") from error
        serving = self._actors[name].serve.remote()
        try:
            self._ends[name] = await OrchestratorEnd.connect(invitation, partial(on_report, name))
        except OSError as error:
            place = join_address(invitation.host, invitation.port)
            raise UnavailableError(f"the orchestrator could not connect to {name} at {place}: {error!r}") from error
        return serving

    async def _supervise(
        self, name: str, serving: Awaitable[None], on_lost: Callable[[str, str], None], timeout_s: float
    ) -> None:
        end = self._ends[name]

        async def notice_failure() -> None:
            await serving

        async def notice_disconnection() -> None:
            await end.wait_closed()
            await asyncio.sleep(_WAIT_FOR_CAUSE_S)
            raise ConnectionError("its connection closed")

        async def notice_silence() -> None:
            # Counted in ticks, so that time which the orchestrator itself spent suspended is not held against a worker.
            silent_s = 0.0
            while silent_s < timeout_s:
                heard = end.num_reports
                await asyncio.sleep(_WATCH_INTERVAL_S)
                silent_s = silent_s + _WATCH_INTERVAL_S if end.num_reports == heard else 0.0
            raise TimeoutError(f"it sent no heartbeat for {timeout_s:g} s")

        try:
            async with asyncio.TaskGroup() as tasks:
                for job in (notice_failure, notice_disconnection, notice_silence):
                    tasks.create_task(job())
        except ExceptionGroup as errors:
            error = errors.exceptions[0]
            if not isinstance(error, ray.exceptions.RayError | TimeoutError | ConnectionError):
                log.error("The orchestrator could not handle a report, and has to give %s up", name, exc_info=error)
            end.close()
            ray.kill(self._actors[name])
            on_lost(name, _cause_of(error))


def _cause_of(error: BaseException) -> str:
    if isinstance(error, ray.exceptions.RayActorError):
        return "its process ended"
    cause = getattr(error, "cause", None) or error
    return str(cause) if isinstance(cause, TimeoutError | ConnectionError) else repr(cause)
