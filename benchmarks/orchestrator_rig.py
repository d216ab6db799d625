"""Runs the real orchestrator in one process, and in another a worker whose steps compute nothing.

benchmarks/orchestrator.py sends it load, to measure what the orchestrator costs for each token.
"""

import asyncio
import multiprocessing
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, cast

import psutil

from baton import load_config
from baton.messages import WorkerInfo
from benchmarks.errors import BenchmarkError
from model_engine.kv_cache.manager import KvCacheManager
from model_engine.scheduler.scheduler import Scheduler
from model_engine.step_plan import Outcome, StepPlan
from orchestrator.frontends.http.server import start_http_server
from orchestrator.hub.model_source import ModelSource
from orchestrator.ipc.worker_connection import WorkerConnection
from orchestrator.ipc.worker_server import WorkerServer
from orchestrator.model.files import ModelFiles
from orchestrator.service.builder import build_service
from orchestrator.utils.gc_tuning import reduce_gc_pauses
from worker_process.authenticated_listener import ListenerAddress
from worker_process.core import WorkerCore
from worker_process.link_maker import LinkMaker
from worker_process.loop import WorkerLoop

HOST = "127.0.0.1"
_WORKER = "mixed-0"
_MAX_STREAMS = 4096
_MAX_SEQ_LEN = 8192
_TOKENS_PER_BLOCK = 1024
_ORDINARY_TOKEN_IDS = range(1000, 30000)


@dataclass(frozen=True)
class Rig:
    """A running orchestrator with its worker: the HTTP port, and the process to measure."""

    port: int
    orchestrator: psutil.Process
    _step_seconds: Any  # a double in memory that the worker's process shares

    def pace(self, step_seconds: float) -> None:
        """Sets how long each of the worker's steps takes."""
        self._step_seconds.value = step_seconds


class _NoOpRunner:
    """A StepRunner that returns random tokens, at a set pace."""

    steps_ahead = 0

    def __init__(self, step_seconds: Any) -> None:
        self._step_seconds = step_seconds
        self._rng = random.Random(0)
        self._due_at = 0.0

    def launch(self, plan: StepPlan) -> None:
        self._num_sampled = sum(chunk.sampling_metadata is not None for chunk in plan.chunks)

    def collect(self) -> list[Outcome]:
        now = time.monotonic()
        self._due_at = max(now, self._due_at + self._step_seconds.value)
        time.sleep(self._due_at - now)
        return list(self._rng.choices(_ORDINARY_TOKEN_IDS, k=self._num_sampled))


@contextmanager
def running_rig(model: str) -> Iterator[Rig]:
    """Starts the two processes, and kills them on leaving."""
    context = multiprocessing.get_context("spawn")
    step_seconds = context.RawValue("d", 0.0)
    address_in, address_out = context.Pipe(duplex=False)
    port_in, port_out = context.Pipe(duplex=False)
    worker = context.Process(target=_run_worker, args=(step_seconds, address_out), daemon=True)
    orchestrator = context.Process(
        target=_run_orchestrator, args=(model, address_in, port_out), daemon=True
    )
    for process in (worker, orchestrator):
        process.start()
    # These ends are closed here, so that a process that dies ends the wait for it.
    for pipe in (address_out, port_out):
        pipe.close()
    try:
        try:
            port = port_in.recv()
        except EOFError:
            raise BenchmarkError("the orchestrator did not start") from None
        yield Rig(port, psutil.Process(orchestrator.pid), step_seconds)
    finally:
        for process in (worker, orchestrator):
            process.kill()
            process.join()


def _run_worker(step_seconds: Any, address_out: Connection) -> None:
    cache = KvCacheManager(
        _MAX_STREAMS * _MAX_SEQ_LEN // _TOKENS_PER_BLOCK,
        _TOKENS_PER_BLOCK,
        enable_block_reuse=False,
    )
    scheduler = Scheduler(cache, _MAX_STREAMS, _MAX_STREAMS * _MAX_SEQ_LEN)
    core = WorkerCore(_WORKER, scheduler, time.monotonic, 60, 60)
    server = WorkerServer(HOST)
    address_out.send(server.address)
    with suppress(ConnectionError, KeyboardInterrupt), reduce_gc_pauses():
        no_links = cast(LinkMaker, None)
        server.serve(WorkerLoop(core, _NoOpRunner(step_seconds), no_links, step_timeout_s=60))


def _run_orchestrator(model: str, address_in: Connection, port_out: Connection) -> None:
    with suppress(KeyboardInterrupt):
        asyncio.run(_serve(model, address_in.recv(), port_out))


async def _serve(model: str, address: ListenerAddress, port_out: Connection) -> None:
    config = load_config(
        {"model": model, "max_queue_size": _MAX_STREAMS, "mixed_servers": {"num_instances": 1}}
    )
    model_files = ModelFiles(ModelSource(config))
    info = WorkerInfo(max_seq_len=_MAX_SEQ_LEN)
    service = build_service(
        config, model_files, [info], lambda worker, commands: connection.send(commands)
    )
    connection = WorkerConnection(partial(service.on_report, _WORKER))
    await connection.connect(address)
    http_server = await start_http_server(service, HOST, 0)
    port_out.send(http_server.port)
    with reduce_gc_pauses():
        await asyncio.gather(connection.wait_closed(), service.run_deadline_checks())
