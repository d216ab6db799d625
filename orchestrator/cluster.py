"""Starts a whole cluster, and stops all of it again."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Self, TypeVar

from baton import Client, ClusterConfig, ConfigError, load_config
from orchestrator.addresses import local_address, require_free_ports
from orchestrator.frontends.grpc_server import GrpcServer
from orchestrator.frontends.http_server import start_http
from orchestrator.garbage import lighter_collections
from orchestrator.model_files import ModelFiles
from orchestrator.requests.dispatcher import Dispatcher
from orchestrator.requests.intake import Intake
from orchestrator.requests.routing import WorkerRecord
from orchestrator.service import Service
from orchestrator.supervision.ray_session import ray_session
from orchestrator.supervision.settings import require_compatible_links, weight_bytes, worker_settings
from orchestrator.supervision.startup import start_workers
from orchestrator.unbuilt import require_built
from worker_process.worker import Started, WorkerSettings

if TYPE_CHECKING:
    from orchestrator.supervision.ray_workers import RayWorkers

log = logging.getLogger("baton")

T = TypeVar("T")


class Cluster:
    """A context manager. Entering it returns once the cluster serves; leaving it stops all that it started.

    `config` is a ClusterConfig, a YAML file's path, or a mapping with the YAML's keys.
    """

    grpc_address: str
    http_url: str

    def __init__(
        self,
        config: ClusterConfig | str | os.PathLike[str] | Mapping[str, Any] | None = None,
        *,
        ray_address: str | None = None,
    ) -> None:
        self.config = config if isinstance(config, ClusterConfig) else load_config(config)
        self._ray_address = ray_address
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        try:
            self._start()
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def client(self) -> Client:
        return Client(self.grpc_address)

    def _start(self) -> None:
        """The checks come in order of cost, so that a mistake is reported early."""
        config = self.config
        require_built(config)
        require_free_ports(config)
        log.info("Reading %s", config.model)
        model = ModelFiles(config)
        require_compatible_links(config, model.spec)

        log.info("Connecting to Ray")
        self._cleanup.enter_context(ray_session.use(self._ray_address))
        from orchestrator.supervision.ray_workers import RayWorkers, find_hardware  # Ray may be imported only now

        hardware = find_hardware(config, weight_bytes(config, model.spec), ray_session.is_embedded)
        if config.load_format != "dummy":
            model.fetch_weights()
        settings = worker_settings(config, model.spec, model.folder, hardware)
        log.info("Starting %s on %s", ", ".join(each.name for each in settings), hardware.device)
        self._loop = self._cleanup.enter_context(_event_loop_thread())
        workers = RayWorkers(settings, hardware, ray_session.is_embedded)
        self._cleanup.callback(lambda: self._run(workers.stop()))
        started = self._run(start_workers(settings, workers.call))
        service = _build_service(config, model, settings, started, workers)
        self._cleanup.enter_context(lighter_collections())
        self._run(self._serve(service, workers))
        _describe(settings, service, model)

    async def _serve(self, service: Service, workers: "RayWorkers") -> None:
        config = self.config
        await workers.supervise(service.on_report, service.on_worker_lost, config.worker_timeout_seconds)
        try:
            grpc_server = GrpcServer(service, config.hostname, config.grpc_port)
            await grpc_server.start()
            self._cleanup.callback(lambda: self._run(grpc_server.stop()))
            http_server = await start_http(service, config.hostname, config.port)
            self._cleanup.callback(lambda: self._run(http_server.stop()))
        except OSError as error:
            raise ConfigError(f"a port was taken while the cluster started: {error}") from error
        self.grpc_address = local_address(config.hostname, grpc_server.port)
        self.http_url = f"http://{local_address(config.hostname, http_server.port)}"

    def _run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()


@contextmanager
def _event_loop_thread() -> Iterator[asyncio.AbstractEventLoop]:
    loop, stopping = asyncio.new_event_loop(), asyncio.Event()

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(stopping.wait())

    thread = threading.Thread(target=run, name="orchestrator", daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(stopping.set)
        thread.join()


def _build_service(
    config: ClusterConfig,
    model: ModelFiles,
    settings: Sequence[WorkerSettings],
    started: Sequence[Started],
    workers: "RayWorkers",
) -> Service:
    pairs = list(zip(settings, started, strict=True))
    intake = Intake(
        tokenizer=model.tokenizer,
        vocab_size=model.spec.vocab_size,
        end_ids=model.end_ids,
        sampling_defaults=model.sampling_defaults,
        prompt_limit=min(each.max_seq_len for each in started),
        max_seq_len=min(info.max_seq_len for worker, info in pairs if worker.role.generates),
    )
    records = [WorkerRecord(worker.name, worker.role, info.pid, info.node, stats=info.stats) for worker, info in pairs]
    return Service(config, intake, Dispatcher(config, records, _global_ids(), time.monotonic), workers.send)


def _global_ids() -> Iterator[int]:
    """Microseconds since 1970: unique across restarts, and small enough for a JSON number."""
    global_id = 0
    while True:
        yield (global_id := max(global_id + 1, time.time_ns() // 1000))


def _describe(settings: Sequence[WorkerSettings], service: Service, model: ModelFiles) -> None:
    if model.spec.max_seq_len < model.spec.max_positions:
        log.warning("Sequences are limited to the model's attention window of %d tokens", model.spec.max_seq_len)
    engines = [each.engine for each in settings]
    exact = all(engine.deterministic and engine.dtype == engines[0].dtype for engine in engines)
    promise = (
        "an answer is the same, bit for bit, whatever the layout and the load"
        if exact
        else "an answer can vary with the load, because deterministic is off or the workers' dtypes differ"
    )
    log.info("Up to %d tokens a sequence, in %s; %s", service.max_seq_len, engines[0].dtype, promise)
