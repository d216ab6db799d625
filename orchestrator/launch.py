"""Takes a cluster from its settings to a service whose workers are ready."""

import asyncio
import logging
import threading
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

from baton.config import ClusterConfig
from baton.errors import ConfigError
from orchestrator.hub.model_source import ModelSource
from orchestrator.monitoring.recorder import Trace
from orchestrator.service.service import Service
from orchestrator.supervision.ray_address import require_listening, would_start_ray
from orchestrator.supervision.ray_session import ray_session
from orchestrator.utils.gc_tuning import reduce_gc_pauses

if TYPE_CHECKING:
    from orchestrator.model.files import ModelFiles
    from orchestrator.supervision.worker_settings_builder import WorkerSettingsBuilder
    from worker_process.settings import WorkerSettings

log = logging.getLogger("baton")

T = TypeVar("T")


class LoopThread:
    """The orchestrator's event loop, for callers on other threads."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()

    def start(self, coroutine: Coroutine[Any, Any, T]) -> "Future[T]":
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        future = self.start(coroutine)
        try:
            return future.result()
        finally:
            future.cancel()

    @contextmanager
    def running(self) -> Iterator[None]:
        stopping = asyncio.Event()

        def run() -> None:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(stopping.wait())

        thread = threading.Thread(target=run, name="orchestrator", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._loop.call_soon_threadsafe(stopping.set)
            thread.join()


def read_model(config: ClusterConfig, cleanup: ExitStack) -> "ModelFiles":
    """Reads the model's files, and refuses a model that cannot be served. It needs no Ray."""
    log.info("Reading %s", config.model)
    source = ModelSource(config)
    cleanup.enter_context(reduce_gc_pauses())
    reading: Future[ModelFiles] = Future()
    threading.Thread(
        target=_import_and_read, args=(source, reading), name="imports", daemon=True
    ).start()
    model = reading.result()
    if model.grammar_checker:
        cleanup.callback(model.grammar_checker.close)
    return model


def prepare(
    model: "ModelFiles", ray_address: str | None, cleanup: ExitStack
) -> tuple["WorkerSettingsBuilder", list["WorkerSettings"]]:
    """Starts or joins Ray, and works out each worker's settings."""
    config = model.config
    sources = [model.source, *model.draft_sources.values()]
    # a cluster's nodes have caches of their own
    if config.load_format != "dummy" and would_start_ray(ray_address):
        for each in sources:
            each.require_cached_if_offline()
    log.info("Connecting to Ray")
    cleanup.enter_context(ray_session.use(ray_address))

    # Only now, because Ray reads its environment as it is imported.
    from orchestrator.supervision.worker_settings_builder import WorkerSettingsBuilder

    settings_builder = WorkerSettingsBuilder(
        config, model, {each.folder: each.snapshot() for each in sources}, ray_session.is_embedded
    )
    settings = settings_builder.settings_for(config.workers())
    # here, where the user sees the progress
    if config.load_format != "dummy" and ray_session.is_embedded:
        for each in sources:
            each.fetch_weights()
    log.info(
        "Starting %s on %s",
        ", ".join(each.name for each in settings),
        settings_builder.hardware.device,
    )
    return settings_builder, settings


def launch(
    config: ClusterConfig, ray_address: str | None, cleanup: ExitStack
) -> tuple[Service, LoopThread]:
    """All that it starts is added to `cleanup`."""
    trace = _start_tracing(config, cleanup)
    require_listening(ray_address)  # first, because reading the model takes seconds
    model = read_model(config, cleanup)
    settings_builder, settings = prepare(model, ray_address, cleanup)
    config = model.config

    from orchestrator.service.builder import build_service, log_serving_summary
    from orchestrator.supervision.autoscaler import autoscale
    from orchestrator.supervision.scaler import Scaler
    from orchestrator.supervision.supervisor import Supervisor

    loop = LoopThread()
    cleanup.enter_context(loop.running())
    supervisor = Supervisor(settings_builder.new_worker)
    cleanup.callback(lambda: loop.run(supervisor.stop()))
    started = loop.run(supervisor.start(settings))
    service = build_service(config, model, started, supervisor.send, trace)
    service.model_fingerprint = model.fingerprint
    scaler = Scaler(config, settings_builder.settings_for, supervisor, service)
    service.scale = scaler.scale
    cleanup.callback(lambda: loop.run(scaler.stop()))
    cleanup.enter_context(reduce_gc_pauses())  # again, for all that has been made since
    loop.run(supervisor.supervise(service, settings, started))
    if config.autoscale:
        cleanup.callback(loop.start(autoscale(config, service, scaler)).cancel)
    log_serving_summary(settings, service)
    return service, loop


def _start_tracing(config: ClusterConfig, cleanup: ExitStack) -> Trace | None:
    if config.otlp_traces_endpoint is None:
        return None
    try:
        from orchestrator.monitoring.traces import Tracer
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"otlp_traces_endpoint needs the extra baton-serve[otel]: {error}"
        ) from error
    tracer = Tracer(config.otlp_traces_endpoint, config.served_names[0])
    cleanup.callback(tracer.close)
    return tracer.trace


def _import_and_read(source: ModelSource, reading: "Future[ModelFiles]") -> None:
    """Runs on its own thread, because a Ctrl-C inside the import of torch can be swallowed or crash Python."""
    try:
        reading.set_result(import_module("orchestrator.model.check").read_servable_model(source))
    except Exception as error:
        reading.set_exception(error)
