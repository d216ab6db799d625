"""What the front ends call for metrics, stats, the dashboard and KV events."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from prometheus_client import generate_latest

from baton.config import ClusterConfig, WorkerConfig
from baton.errors import InvalidRequestError, OverloadedError
from orchestrator.dispatch.dispatcher import Dispatcher
from orchestrator.dispatch.routing.worker_record import WorkerRecord
from orchestrator.monitoring import kv_event_feed
from orchestrator.monitoring.dashboard.snapshot import Dashboard, ModelTask
from orchestrator.monitoring.metrics import MAX_ITERATIONS
from orchestrator.monitoring.prometheus import ClusterCollector
from orchestrator.monitoring.recorder import Recorder
from orchestrator.monitoring.stats import iteration_json, request_json
from orchestrator.utils.thread_pools import run_in_monitoring_pool

DEFAULT_ITERATIONS = 10
MAX_KV_READERS = 16


class Monitor:
    """The read side of monitoring: it renders what the Recorder has recorded.

    Use it on the event loop only. Metrics and iteration stats, which grow with the number of
    workers, are rendered on another thread.
    """

    def __init__(
        self,
        config: ClusterConfig,
        dispatcher: Dispatcher[Recorder],
        model_name: str,
        task: ModelTask = "generate",
    ) -> None:
        self._config = config
        self._dispatcher = dispatcher
        self._metrics = dispatcher.observer.metrics
        self._model_name = model_name
        self._dashboard = Dashboard(config, dispatcher, task)
        self._buffer_sizes = {
            name: worker.kv_cache_config.event_buffer_max_size
            for name, _, worker in config.workers()
        }
        # Each reader maps to the one worker that it asked for, or to None if it asked for all.
        self._readers: dict[kv_event_feed.KvEventReader, str | None] = {}

    def on_worker_added(self, worker: WorkerRecord, config: WorkerConfig) -> None:
        size = config.kv_cache_config.event_buffer_max_size
        self._buffer_sizes[worker.name] = size
        for reader, worker_name in self._readers.items():
            if size and worker_name in (None, worker.name):
                reader.subscribe(worker, size)

    async def metrics(self) -> bytes | None:
        """Returns the metrics in Prometheus's text format, or None if they are off."""
        if self._metrics is None:
            return None
        collector = ClusterCollector(
            self._config, self._dispatcher, self._metrics, self._model_name
        )
        return await run_in_monitoring_pool(partial(generate_latest, collector))

    async def stats(self, num_iterations: int | None) -> dict[str, Any]:
        """Returns each worker's last `num_iterations` steps, and the requests in flight."""
        num_iterations = DEFAULT_ITERATIONS if num_iterations is None else num_iterations
        if not 0 <= num_iterations <= MAX_ITERATIONS:
            raise InvalidRequestError(
                f"iterations must be from 0 to {MAX_ITERATIONS}, not {num_iterations}"
            )
        now = time.monotonic()
        offset_s = time.time() - time.monotonic()
        workers = self._metrics.workers if self._metrics and num_iterations else {}
        latest = {
            name: list(metrics.iterations)[-num_iterations:]
            for name, metrics in workers.items()
            if name in self._dispatcher.workers
        }
        requests = [request_json(req_state, now) for req_state in self._dispatcher.req_states()]

        def render_iterations() -> list[dict[str, Any]]:
            return [
                iteration_json(name, record, offset_s) for name in latest for record in latest[name]
            ]

        iterations = await run_in_monitoring_pool(render_iterations)
        return {"iterations": iterations, "requests": requests}

    def dashboard(self, status: dict[str, Any]) -> dict[str, Any]:
        """Returns the dashboard's data.

        It is rendered on the event loop, because reading the demand changes its meter.
        """
        return self._dashboard.snapshot(status, time.monotonic())

    @contextmanager
    def kv_events(self, worker_name: str | None) -> Iterator[kv_event_feed.KvEventReader]:
        """Yields a reader of one worker's KV events, or with None, of every worker's."""
        workers = (
            [self._dispatcher.get_worker(worker_name)]
            if worker_name
            else self._dispatcher.workers.values()
        )
        all_sizes = {worker: self._buffer_sizes[worker.name] for worker in workers}
        sizes = {worker: size for worker, size in all_sizes.items() if size}
        if not sizes:
            raise InvalidRequestError("KV events are off, because event_buffer_max_size is 0")
        if len(self._readers) == MAX_KV_READERS:
            raise OverloadedError(f"KV events have {MAX_KV_READERS} readers, which is the limit")
        with kv_event_feed.open_reader(sizes) as reader:
            self._readers[reader] = worker_name or None
            try:
                yield reader
            finally:
                del self._readers[reader]
