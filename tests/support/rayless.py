"""A cluster with both ports whose workers are threads, which starts much sooner than on Ray."""

import asyncio
import queue
from contextlib import suppress

from orchestrator import Cluster
from orchestrator.frontends.access import AccessPolicy
from orchestrator.hub.model_source import ModelSource
from orchestrator.launch import LoopThread
from orchestrator.service.service import Service
from tests.support.clusters import ANY_PORTS
from tests.support.pipeline import worker
from tests.support.serving import Serving


class RaylessCluster(Cluster):
    def __init__(self, model, workers=None, **settings):
        super().__init__({"model": str(model)} | ANY_PORTS | settings)
        self._workers = workers or {"mixed": [worker(pool_tokens=8192, dtype="float32")]}

    def __enter__(self):
        ModelSource(self.config).fetch_weights()
        serving = Serving(self.config.model, lora_config=self.config.lora_config, **self._workers)
        self._cleanup.enter_context(serving)
        self._access = AccessPolicy.from_config(self.config)
        self._loop = LoopThread()
        self._service = Service(
            self.config,
            serving.input_processor,
            serving.dispatcher,
            lambda name, batch: serving.workers[name].submit(batch),
        )
        self._cleanup.enter_context(self._loop.running())
        for work in (self._service.run_deadline_checks(), self._pass_reports(serving._reports)):
            self._cleanup.callback(self._loop.start(work).cancel)
        self._loop.run(self._open_ports())
        return self

    async def _pass_reports(self, reports):
        while True:
            with suppress(queue.Empty):
                name, _, report = await asyncio.to_thread(reports.get, timeout=0.1)
                if isinstance(report, Exception):
                    self._service.on_worker_lost(name, repr(report))
                else:
                    self._service.on_report(name, report)
