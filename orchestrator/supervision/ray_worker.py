"""One worker process on Ray: making it, calling it, connecting to it and noticing its death."""

import asyncio
import importlib.util
import logging
from collections.abc import Awaitable, Callable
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
_LOADING_SILENCE_S = 60.0  # compiling and loading can hold the GIL for far longer than a step does
_WATCH_INTERVAL_S = 0.25
_RAY_CHECK_INTERVAL_S = 5.0
_WAIT_FOR_CAUSE_S = 1.0


class RayLostError(UnavailableError):
    """Trying again cannot help."""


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


class RayWorker:
    def __init__(self, settings: WorkerSettings, hardware: Hardware, embedded: bool, timeout_s: float) -> None:
        actor_class: Any = ray.remote(WorkerActor)
        # With no max_concurrency, `serve` occupies Ray's main thread, which would otherwise take the GIL every 10 ms.
        options = {"num_cpus": 0 if embedded else hardware.cpus, "num_gpus": hardware.gpus, "enable_task_events": False}
        self._actor = actor_class.options(**options).remote(settings)
        self._name, self._timeout_s = settings.name, timeout_s
        self._end = OrchestratorEnd()

    async def connect(self) -> None:
        """Directly, because a Ray call or a streamed item costs about a millisecond."""
        try:
            async with asyncio.timeout(_PLACEMENT_TIMEOUT_S):
                invitation = await _first_of(self._actor.listen.remote(), _notice_loss_of_ray())
        except TimeoutError:
            raise ConfigError(
                f"{self._name} did not begin in {_PLACEMENT_TIMEOUT_S:g} s: Ray has no place for it, or it froze"
            ) from None
        except ray.exceptions.RayError as error:
            raise UnavailableError(f"{self._name} could not start: {error}") from error
        try:
            await self._end.connect(invitation)
        except OSError as error:
            place = join_address(invitation.host, invitation.port)
            raise UnavailableError(f"cannot connect to {self._name} at {place}: {error!r}") from error

    async def call(self, method: str, *arguments: Any) -> Any:
        """For start-up."""
        silence = self._notice_silence(max(self._timeout_s, _LOADING_SILENCE_S))
        try:
            async with asyncio.timeout(_START_CALL_TIMEOUT_S):
                return await _first_of(self._actor.call.remote(method, *arguments), silence)
        except (ray.exceptions.RayError, TimeoutError) as error:
            if isinstance(cause := getattr(error, "cause", None), BatonError):
                raise type(cause)(f"{self._name}: {cause}") from None
            raise UnavailableError(f"{self._name} could not start: {method} failed: {_described(error)}") from error

    async def serve(self, on_report: Callable[[Report], None]) -> str:
        """Returns once the worker must count as dead, with the first sign of that. No report follows."""
        self._end.on_report = on_report
        self._serving = self._actor.serve.remote()
        try:
            await _first_of(self._serving, self._end.wait_closed(), self._notice_silence(self._timeout_s))
        except Exception as error:
            if not isinstance(error, ray.exceptions.RayError | TimeoutError):
                log.error("The orchestrator could not handle a report, and gives %s up", self._name, exc_info=error)
            self._serving = None
            return _described(error)
        finally:
            self._end.close()
        return "its connection closed"

    async def cause_of_death(self) -> str | None:
        """What Ray can add, where all that `serve` saw was a closed connection."""
        if self._serving is not None:
            try:
                await asyncio.wait_for(self._serving, _WAIT_FOR_CAUSE_S)
            except ray.exceptions.RayError as error:
                return _described(error)
            except TimeoutError:
                pass
        return None

    def send(self, commands: list[Command]) -> None:
        self._end.send(commands)

    def kill(self) -> None:
        ray.kill(self._actor)
        self._end.close()

    async def _notice_silence(self, limit_s: float) -> None:
        # Counted in ticks, so that time which the orchestrator itself spent suspended is not held against a worker.
        silent_s = 0.0
        while silent_s < limit_s:
            heard = self._end.num_frames
            await asyncio.sleep(_WATCH_INTERVAL_S)
            silent_s = silent_s + _WATCH_INTERVAL_S if self._end.num_frames == heard else 0.0
        raise TimeoutError(f"it sent no heartbeat for {limit_s:g} s")


async def _notice_loss_of_ray() -> None:
    """Without its own node's raylet the orchestrator can start no worker, and Ray would let it wait for ever."""
    own_id = ray.get_runtime_context().get_node_id()
    while True:
        await asyncio.sleep(_RAY_CHECK_INTERVAL_S)
        if not any(node["Alive"] and node["NodeID"] == own_id for node in await asyncio.to_thread(ray.nodes)):
            raise RayLostError("Ray has stopped on the orchestrator's node")


async def _first_of(*jobs: Awaitable[Any]) -> Any:
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        for task in tasks:
            task.cancel()


def _described(error: BaseException) -> str:
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        return "Ray ended it, because its node was running out of memory"
    if isinstance(error, ray.exceptions.RayActorError):
        return "its process ended"
    cause = getattr(error, "cause", None) or error
    return str(cause) if isinstance(cause, TimeoutError | ConnectionError) and str(cause) else repr(cause)
