"""Changes the number of workers of a cluster that is serving."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from baton.config import MAX_INSTANCES, ClusterConfig, Role, WorkerConfig
from baton.errors import BatonError, ConfigError, InvalidRequestError, UnavailableError
from baton.messages import Started
from orchestrator.intake.limits import Limits
from orchestrator.requests.workers import State, WorkerRecord
from orchestrator.service import Service
from orchestrator.supervision.supervisor import Supervisor
from worker_process.settings import WorkerSettings

log = logging.getLogger("baton")

_POLL_S = 0.05


class Scaler:
    """It adds before it removes, so a change that fails takes nothing away. Use it on the event loop only."""

    def __init__(
        self,
        config: ClusterConfig,
        settings_for: Callable[[ClusterConfig, Mapping[str, Started]], list[WorkerSettings]],
        supervisor: Supervisor,
        service: Service,
    ) -> None:
        self._config, self._settings_for, self._supervisor, self._service = config, settings_for, supervisor, service
        self._change: asyncio.Task[None] | None = None
        self._goal = config

    async def scale(self, counts: Mapping[Role, int]) -> None:
        """A role that is left out keeps its workers. The change goes on if the caller stops waiting."""
        roles = [worker.role for worker in self._service.workers.values()]
        try:
            config = _resized(self._config, {role: counts.get(role, roles.count(role)) for role in Role})
            change = await self._begin(config)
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

    async def _begin(self, config: ClusterConfig) -> "asyncio.Task[None]":
        """It replaces a change whose workers have yet to start, since their nodes may never come."""
        while self._change and not self._change.done():
            if config == self._goal:
                return self._change
            if not self._service.coming:
                raise UnavailableError("the cluster is still removing workers; `baton status` shows how far it is")
            await self.stop()
        new = self._settings_for(config, {name: worker.process for name, worker in self._service.workers.items()})
        self._service.coming = [WorkerRecord(each.name, each.role, state=State.STARTING) for each in new]
        self._goal, self._change = config, asyncio.create_task(self._change_to(config, new))
        self._change.add_done_callback(self._on_end)
        return self._change

    def _on_end(self, change: "asyncio.Task[None]") -> None:
        if change is self._change:
            self._service.coming = []
        if not change.cancelled() and (error := change.exception()):
            log.error("Scaling failed: %s", error, exc_info=None if isinstance(error, BatonError) else error)

    async def _change_to(self, config: ClusterConfig, new: list[WorkerSettings]) -> None:
        workers = {name: worker for name, _, worker in config.workers()}
        if new:
            await self._add(new, workers)
        if surplus := [name for name in self._service.workers if name not in workers]:
            await self._remove(surplus)

    async def _add(self, settings: Sequence[WorkerSettings], configs: Mapping[str, WorkerConfig]) -> None:
        service, names = self._service, [each.name for each in settings]
        log.info("Adding %s", ", ".join(names))
        try:
            started = await self._supervisor.start(settings, next(iter(service.workers.values())).process)
            records = [WorkerRecord(each.name, each.role, info) for each, info in zip(settings, started, strict=True)]
            for record in records:
                _require_within(service.limits, record, configs[record.name])
        except BaseException as error:
            await self._supervisor.stop(names)
            if isinstance(error, BatonError):
                raise UnavailableError(f"no worker was added: {error}") from None
            raise
        service.coming = []
        for record in records:
            service.add_worker(record, configs[record.name])
        await self._supervisor.supervise(service, settings, started)

    async def _remove(self, names: list[str]) -> None:
        """One that dies as it drains has nothing left to move, and is not replaced."""
        log.info("Removing %s", ", ".join(names))
        service = self._service
        service.start_draining([name for name in names if service.workers[name].is_alive])
        while leaving := [service.workers[name] for name in names if name in service.workers]:
            if resumed := [each.name for each in leaving if each.state is State.READY]:
                raise UnavailableError(f"{', '.join(resumed)} went back in service, and so was not removed")
            gone = [each.name for each in leaving if each.is_drained or not each.is_alive]
            for name in gone:
                service.remove_worker(name)
            await (self._supervisor.stop(gone) if gone else asyncio.sleep(_POLL_S))


def _resized(config: ClusterConfig, counts: Mapping[Role, int]) -> ClusterConfig:
    sections: dict[str, Any] = {}
    for role, count in counts.items():
        if not 0 <= count <= MAX_INSTANCES:
            raise ConfigError(f"the number of {role} workers must be from 0 to {MAX_INSTANCES}, not {count}")
        section = config.section(role)
        plain = WorkerConfig(**{each.name: getattr(section, each.name) for each in fields(WorkerConfig)})
        instances = [*section.instances, *[plain] * count][:count]
        sections[role.section_key] = replace(section, num_instances=count, instances=instances)
    return replace(config, **sections)


def _require_within(limits: Limits, worker: WorkerRecord, config: WorkerConfig) -> None:
    """Requests are in flight that were admitted under the limits of start-up, so those stay."""
    length = limits.max_seq_len if worker.role.generates else limits.prompt_limit
    if worker.process.max_seq_len < length:
        raise ConfigError(
            f"{worker.name} holds {worker.process.max_seq_len} tokens, but the cluster's limit is {length}"
        )
    if config.max_beam_width < limits.max_beam_width:
        raise ConfigError(f"{worker.name} has a smaller max_beam_width than the cluster's {limits.max_beam_width}")
