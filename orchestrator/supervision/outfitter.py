"""Gives each worker of a cluster its settings and its claim on Ray, at start-up and whenever one is added."""

from collections.abc import Container

import psutil

from baton.config import ClusterConfig, WorkerConfig
from orchestrator.model_files import ModelFiles
from orchestrator.supervision.placement import PROCESS_BYTES, claim_of, require_memory
from orchestrator.supervision.ray_supply import find_hardware
from orchestrator.supervision.ray_worker import RayWorker
from orchestrator.supervision.settings import rank_bytes, require_runnable, worker_settings
from orchestrator.weight_files import HubSnapshot
from worker_process.settings import WorkerSettings


class Outfitter:
    def __init__(self, config: ClusterConfig, model: ModelFiles, snapshot: HubSnapshot | None, embedded: bool) -> None:
        self._model, self._snapshot, self._embedded = model, snapshot, embedded
        self._placement_timeout_s = config.placement_timeout_seconds
        self._workers: dict[str, WorkerConfig] = {}
        require_runnable(config, model.spec)
        self.hardware = find_hardware(config, embedded)

    def settings_for(self, config: ClusterConfig, running: Container[str] = ()) -> list[WorkerSettings]:
        """Of those workers of the cluster, at some size, that are not `running` yet."""
        model, new = self._model, {name: worker for name, _, worker in config.workers() if name not in running}
        require_runnable(config, model.spec)
        if self._embedded and self.hardware.device == "cpu":
            sizes = [size for worker in new.values() for size in rank_bytes(worker, model.spec)]
            require_memory(sizes, psutil.virtual_memory().available)
        self._workers |= new
        vocabulary = model.compiler.vocabulary if model.compiler else None
        settings = worker_settings(config, model.spec, model.folder, self.hardware, vocabulary)
        return [each for each in settings if each.name in new]

    def new_worker(self, settings: WorkerSettings) -> RayWorker:
        worker, hardware = self._workers[settings.name], self.hardware
        cpus, memory = hardware.cpus, max(rank_bytes(worker, self._model.spec)) + PROCESS_BYTES
        if self._embedded or hardware.device != "cpu":  # a private Ray has no cores, and a stale figure for memory
            cpus, memory = 0, 1  # a bundle cannot be empty
        claim = claim_of(worker, cpus, hardware.gpus, memory)
        return RayWorker(settings, claim, self._snapshot, self._placement_timeout_s)
