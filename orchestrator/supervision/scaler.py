"""Changes the number and the roles of the workers of a cluster that is serving."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence

from baton.config import ClusterConfig, Role, WorkerConfig
from baton.errors import BatonError, ConfigError, InvalidRequestError, UnavailableError
from baton.messages import WorkerInfo
from orchestrator.dispatch.routing.worker_record import WorkerRecord, WorkerState
from orchestrator.inputs.limits import InputLimits
from orchestrator.service.service import Service
from orchestrator.supervision.resize import Member, Resize, first_members, needs_drain, plan_resize
from orchestrator.supervision.supervisor import Supervisor
from worker_process.settings import WorkerSettings

log = logging.getLogger("baton")

_POLL_S = 0.02


class Scaler:
    """It adds before it removes, so a change that fails takes nothing away. Use it on the event loop only."""

    def __init__(
        self,
        config: ClusterConfig,
        settings_for: Callable[[Sequence[Member], Mapping[str, WorkerInfo]], list[WorkerSettings]],
        supervisor: Supervisor,
        service: Service,
    ) -> None:
        self._config = config
        self._settings_for = settings_for
        self._supervisor = supervisor
        self._service = service
        self._change: asyncio.Task[None] | None = None
        self._goal: Mapping[Role, int] = {}
        self._settings = {each.name: each.settings for each in first_members(config)}

    @property
    def counts(self) -> dict[Role, int]:
        roles = [worker.role for worker in self._service.workers.values()]
        return {role: roles.count(role) for role in Role}

    @property
    def is_busy(self) -> bool:
        return self._change is not None and not self._change.done()

    async def scale(self, counts: Mapping[Role, int]) -> None:
        """A role that is left out keeps its workers. The change goes on if the caller stops waiting."""
        try:
            change = await self._begin(self.counts | dict(counts))
        except ConfigError as error:
            raise InvalidRequestError(str(error)) from None
        await asyncio.wait([change])
        if change.cancelled():
            raise UnavailableError("the change was called off before its workers had started")
        change.result()

    async def stop(self) -> None:
        if self._change:
            self._change.cancel()
            await asyncio.wait([self._change])

    async def _begin(self, counts: Mapping[Role, int]) -> "asyncio.Task[None]":
        """It replaces a change whose workers have yet to start, since their nodes may never come."""
        resize = self._plan(counts)  # first, so that wrong counts call nothing off
        while self._change and self.is_busy:
            if counts == self._goal:
                return self._change
            if not self._service.workers_being_added:
                raise UnavailableError(
                    "the cluster is still removing workers or changing their roles; `baton status` shows how far it is"
                )
            await self.stop()
            resize = self._plan(counts)
        running = {name: worker.process for name, worker in self._service.workers.items()}
        new = self._settings_for(resize.members, running)
        self._settings |= {each.name: each.settings for each in resize.members}
        self._service.workers_being_added = [
            WorkerRecord(each.name, each.role, state=WorkerState.STARTING) for each in new
        ]
        self._goal, self._change = counts, asyncio.create_task(self._carry_out(resize, new))
        self._change.add_done_callback(self._on_end)
        return self._change

    def _on_end(self, change: "asyncio.Task[None]") -> None:
        if change is self._change:
            self._service.workers_being_added = []
        if not change.cancelled() and (error := change.exception()):
            log.error(
                "Scaling failed: %s",
                error,
                exc_info=None if isinstance(error, BatonError) else error,
            )

    def _plan(self, counts: Mapping[Role, int]) -> Resize:
        members = [
            Member(name, worker.role, self._settings[name])
            for name, worker in self._service.workers.items()
        ]
        return plan_resize(self._config, members, counts, self._may_take)

    def _may_take(self, name: str, role: Role) -> bool:
        worker = self._service.workers[name]
        return worker.state is WorkerState.READY and worker.process.max_seq_len >= _length_for(
            self._service.limits, role
        )

    async def _carry_out(self, resize: Resize, new: list[WorkerSettings]) -> None:
        if new:
            await self._add(new)
        # one at a time, so that the others take its requests
        for name, role in resize.new_roles.items():
            await self._change_role(name, role)
        if resize.removed:
            await self._remove(resize.removed)

    async def _change_role(self, name: str, role: Role) -> None:
        """One that dies as it drains comes back in its new role."""
        service = self._service
        began = time.monotonic()
        worker = service.workers[name]
        if drains := needs_drain(worker.role, role) and worker.is_alive:
            service.start_draining([name])
            while not worker.is_vacant:
                if worker.state is WorkerState.READY:
                    raise UnavailableError(f"{name} went back in service, and so kept its role")
                await asyncio.sleep(_POLL_S)
        service.set_role(name, role)
        if drains:
            service.resume(name)
        log.info("%s is now a %s worker, after %.2f s", name, role, time.monotonic() - began)

    async def _add(self, settings: Sequence[WorkerSettings]) -> None:
        service = self._service
        configs = self._settings
        names = [each.name for each in settings]
        log.info("Adding %s", ", ".join(names))
        try:
            started = await self._supervisor.start(
                settings, next(iter(service.workers.values())).process
            )
            records = [
                WorkerRecord(each.name, each.role, info)
                for each, info in zip(settings, started, strict=True)
            ]
            for record in records:
                _require_within(service.limits, record, configs[record.name])
        except BaseException as error:
            await self._supervisor.stop(names)
            if isinstance(error, BatonError):
                raise UnavailableError(f"no worker was added: {error}") from None
            raise
        service.workers_being_added = []
        for record in records:
            service.add_worker(record, configs[record.name])
        await self._supervisor.supervise(service, settings, started)

    async def _remove(self, names: list[str]) -> None:
        """One that dies as it drains has nothing left to move, and is not replaced."""
        log.info("Removing %s", ", ".join(names))
        service = self._service
        service.start_draining([name for name in names if service.workers[name].is_alive])
        while leaving := [service.workers[name] for name in names if name in service.workers]:
            if resumed := [each.name for each in leaving if each.state is WorkerState.READY]:
                raise UnavailableError(
                    f"{', '.join(resumed)} went back in service, and so was not removed"
                )
            gone = [each.name for each in leaving if each.is_vacant]
            for name in gone:
                service.remove_worker(name)
            await (self._supervisor.stop(gone) if gone else asyncio.sleep(_POLL_S))


def _length_for(limits: InputLimits, role: Role) -> int:
    return limits.max_seq_len if role.runs_decode else limits.prompt_limit


def _require_within(limits: InputLimits, worker: WorkerRecord, config: WorkerConfig) -> None:
    """Requests are in flight that were admitted under the limits of start-up, so those stay."""
    if worker.process.max_seq_len < (length := _length_for(limits, worker.role)):
        raise ConfigError(
            f"{worker.name} holds {worker.process.max_seq_len} tokens, but the cluster's limit is {length}"
        )
    if config.max_beam_width < limits.max_beam_width:
        raise ConfigError(
            f"{worker.name} has a smaller max_beam_width than the cluster's {limits.max_beam_width}"
        )
