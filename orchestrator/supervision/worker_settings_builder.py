"""Gives each worker of a cluster its settings and its claim on Ray, at start-up and whenever one is added."""

from collections.abc import Mapping

import psutil

from baton.config import ClusterConfig, WorkerConfig
from baton.messages import WorkerInfo
from orchestrator.hub.weight_files import Snapshots
from orchestrator.model.files import ModelFiles
from orchestrator.model.worker_settings import (
    WorkerList,
    build_worker_settings,
    require_memory_for_links,
    require_runnable,
    weight_bytes_per_rank,
)
from orchestrator.supervision.placement import claim_of, require_memory
from orchestrator.supervision.ray_resources import find_hardware
from orchestrator.supervision.ray_worker import RayWorker
from worker_process.settings import WorkerSettings


class WorkerSettingsBuilder:
    def __init__(
        self, config: ClusterConfig, model: ModelFiles, snapshots: Snapshots, embedded: bool
    ) -> None:
        self._model = model
        self._snapshots = snapshots
        self._embedded = embedded
        self._config = config
        self._workers: dict[str, WorkerConfig] = {}
        self._link_bytes: dict[str, int] = {}  # that each worker set aside as it started
        require_runnable(config.workers(), model.spec)
        self.hardware = find_hardware(config, embedded)

    def settings_for(
        self, members: WorkerList, running: Mapping[str, WorkerInfo] = {}
    ) -> list[WorkerSettings]:
        """Of those of the cluster's workers that are not `running` yet."""
        model = self._model
        new = {name: worker for name, _, worker in members if name not in running}
        require_runnable(members, model.spec)
        vocabulary = model.grammar_compiler.vocabulary if model.grammar_compiler else None
        settings = build_worker_settings(
            self._config, model.spec, model.folder, self.hardware, vocabulary, model.drafts, members
        )
        if self._embedded and self.hardware.device == "cpu":
            sizes = [
                size
                for each in settings
                if each.name in new
                for size in weight_bytes_per_rank(each)
            ]
            require_memory(sizes, psutil.virtual_memory().available)
        for each in settings:
            if each.name in running:
                require_memory_for_links(each, self._link_bytes[each.name], running[each.name])
        self._workers |= new
        self._link_bytes |= {each.name: each.link_bytes for each in settings if each.name in new}
        return [each for each in settings if each.name in new]

    def new_worker(self, settings: WorkerSettings) -> RayWorker:
        worker = self._workers[settings.name]
        hardware = self.hardware
        claim = claim_of(worker, hardware, max(weight_bytes_per_rank(settings)), self._embedded)
        return RayWorker(settings, claim, self._snapshots, self._config.placement_timeout_seconds)
