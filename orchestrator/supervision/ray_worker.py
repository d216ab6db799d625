"""One worker on Ray: making its ranks, calling it, connecting to it and noticing its death."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, TypeVar

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from baton.errors import BatonError, ConfigError, UnavailableError
from baton.messages import WorkerCommand, WorkerReport
from orchestrator.hub.weight_files import Snapshots
from orchestrator.ipc.worker_connection import WorkerConnection
from orchestrator.supervision.actor import RankActor
from orchestrator.supervision.placement import ResourceRequest
from orchestrator.supervision.ray_resources import reserve
from orchestrator.supervision.ray_session import ray_session
from orchestrator.supervision.startup import all_or_none
from orchestrator.utils.addresses import join_address
from worker_process.link_tester import LinkTesterMethod
from worker_process.ranks.rank_group import LOADING_SILENCE_S
from worker_process.ranks.rpc import method_name
from worker_process.settings import WorkerSettings
from worker_process.worker import Worker, WorkerMethod

log = logging.getLogger("baton")

P = ParamSpec("P")
T = TypeVar("T")

_BEGIN_TIMEOUT_S = 180.0
_START_CALL_TIMEOUT_S = 3600.0
_DOWNLOAD_TIMEOUT_S = 6 * 3600.0
# a GPU can wait this long behind a link that was given up as it was being made
_EXAMINE_TIMEOUT_S = 300.0
_END_TIMEOUT_S = 5.0
_WATCH_INTERVAL_S = 0.25
_RAY_CHECK_INTERVAL_S = 5.0
_WAIT_FOR_CAUSE_S = 1.0


class RayLostError(UnavailableError):
    """Trying again cannot help."""


class RayWorker:
    """A placement group with an actor for each rank. Only the leader is spoken to, and it ends if any other does."""

    def __init__(
        self,
        settings: WorkerSettings,
        claim: ResourceRequest,
        snapshots: Snapshots,
        placement_timeout_s: float,
    ) -> None:
        self._settings = settings
        self._claim = claim
        self._snapshots = snapshots
        self._name = settings.name
        self._placement_timeout_s = placement_timeout_s
        self._end = WorkerConnection()
        self._group: PlacementGroup | None = None
        self._actors: list[Any] = []
        # For calls that wait for Ray's control server, which the other workers can serve without.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="placement")
        self._serving: Awaitable[None] | None = None
        self._is_killed = threading.Event()
        self._removal: Future[None] | None = None

    async def connect(self) -> None:
        """Directly, because a Ray call or a streamed item costs about a millisecond."""
        try:
            await _first_of(
                asyncio.wrap_future(self._thread.submit(self._create)), _notice_loss_of_ray()
            )
            async with asyncio.timeout(_BEGIN_TIMEOUT_S):
                begun = all_or_none(actor.__ray_ready__.remote() for actor in self._actors)
                await _first_of(begun, _notice_loss_of_ray())
                invitation = await _call_actor(self._actors[0], RankActor.listen)
        except TimeoutError:
            raise ConfigError(
                f"{self._name} has its place, but did not begin in {_BEGIN_TIMEOUT_S:g} s"
            ) from None
        except ray.exceptions.RayError as error:
            raise UnavailableError(f"{self._name} could not start: {error}") from error
        try:
            await self._end.connect(invitation)
        except OSError as error:
            place = join_address(invitation.host, invitation.port)
            raise UnavailableError(
                f"cannot connect to {self._name} at {place}: {error!r}"
            ) from error
        preparing = all_or_none(
            _call_actor(actor, RankActor.prepare, self._snapshots) for actor in self._actors
        )
        await self._during_start("finding its weights", preparing, _DOWNLOAD_TIMEOUT_S)
        if followers := self._actors[1:]:
            invitation = await self.call(Worker.invite_followers)
            self._following = [
                _call_actor(actor, RankActor.follow, invitation) for actor in followers
            ]

    async def call(self, method: WorkerMethod[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """For start-up."""
        return await self._during_start(
            method_name(method),
            _call_actor(self._actors[0], RankActor.call, method, args, kwargs),
            _START_CALL_TIMEOUT_S,
        )

    async def examine(
        self, step: LinkTesterMethod[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """For `baton verify`, between start-up and `serve`."""
        job = _call_actor(self._actors[0], RankActor.call, Worker.examine, (step, *args), kwargs)
        timeout_s = self._settings.transfer_timeout_s + _EXAMINE_TIMEOUT_S
        return await self._during_start(
            f"the step {method_name(step)!r}", job, timeout_s, "was lost"
        )

    async def serve(self, on_report: Callable[[WorkerReport], None]) -> str:
        """Returns once the worker must count as dead, with the first sign of that. No report follows."""
        self._end.on_report = on_report
        self._serving = _call_actor(self._actors[0], RankActor.serve)
        silence = self._notice_silence(self._settings.silence_timeout_s)
        try:
            await _first_of(self._serving, self._end.wait_closed(), silence)
        except Exception as error:
            if not isinstance(error, ray.exceptions.RayError | TimeoutError):
                log.error(
                    "The orchestrator could not handle a report, and gives %s up",
                    self._name,
                    exc_info=error,
                )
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

    def send(self, commands: list[WorkerCommand]) -> None:
        self._end.send(commands)

    def kill(self) -> None:
        self._end.close()
        self._is_killed.set()
        if self._removal is None:
            self._removal = self._thread.submit(self._remove)
            self._thread.shutdown(wait=False)

    async def wait_until_gone(self) -> None:
        """After `kill`."""
        assert self._removal
        await asyncio.wait([asyncio.wrap_future(self._removal)], timeout=_END_TIMEOUT_S)

    def _create(self) -> None:
        claim = self._claim
        actor_class = ray.remote(RankActor)
        self._group = reserve(self._name, claim, self._placement_timeout_s, self._is_killed)
        for rank in range(len(self._settings.shards)):
            place = PlacementGroupSchedulingStrategy(self._group, rank // claim.ranks_per_bundle)
            # With no max_concurrency, a call occupies Ray's main thread, which otherwise takes the GIL every 10 ms.
            options = {
                "num_cpus": 0,
                "num_gpus": claim.gpus,
                "enable_task_events": False,
                "scheduling_strategy": place,
            }
            options["runtime_env"] = ray_session.worker_runtime_env
            self._actors.append(actor_class.options(**options).remote(self._settings, rank))

    def _remove(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        if self._group:
            ray.util.remove_placement_group(self._group)

    async def _during_start(
        self, what: str, job: Awaitable[Any], timeout_s: float, fate: str = "could not start"
    ) -> Any:
        silence = self._notice_silence(max(self._settings.silence_timeout_s, LOADING_SILENCE_S))
        try:
            async with asyncio.timeout(timeout_s):
                return await _first_of(job, silence)
        except (ray.exceptions.RayError, TimeoutError) as error:
            if isinstance(cause := getattr(error, "cause", None), BatonError):
                raise type(cause)(f"{self._name}: {cause}") from None
            raise UnavailableError(
                f"{self._name} {fate}: {what} failed: {_described(error)}"
            ) from error

    async def _notice_silence(self, limit_s: float) -> None:
        # Counted in ticks, so that time which the orchestrator itself spent suspended is not held against a worker.
        silent_s = 0.0
        while silent_s < limit_s:
            heard = self._end.num_frames
            await asyncio.sleep(_WATCH_INTERVAL_S)
            silent_s = silent_s + _WATCH_INTERVAL_S if self._end.num_frames == heard else 0.0
        raise TimeoutError(f"it sent no heartbeat for {limit_s:g} s")


def _call_actor(
    actor: Any, method: Callable[Concatenate[RankActor, P], T], /, *args: P.args, **kwargs: P.kwargs
) -> Awaitable[T]:
    """Does `actor.<method>.remote(...)` in a way that mypy can check."""
    return getattr(actor, method_name(method)).remote(*args, **kwargs)


async def _notice_loss_of_ray() -> None:
    """Without its own node's raylet the orchestrator can start no worker, and Ray would let it wait for ever."""
    own_id = ray.get_runtime_context().get_node_id()
    while True:
        if not any(
            node["Alive"] and node["NodeID"] == own_id
            for node in await asyncio.to_thread(ray.nodes)
        ):
            raise RayLostError("Ray has stopped on the orchestrator's node")
        await asyncio.sleep(_RAY_CHECK_INTERVAL_S)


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
    return (
        str(cause)
        if isinstance(cause, TimeoutError | ConnectionError | BatonError) and str(cause)
        else repr(cause)
    )
