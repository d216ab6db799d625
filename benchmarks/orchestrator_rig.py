"""The orchestrator in one process, and in another a worker whose steps compute nothing."""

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
    port: int
    orchestrator: psutil.Process
    _step_seconds: Any

    def pace(self, step_seconds: float) -> None:
        self._step_seconds.value = step_seconds


class _NoOpRunner:
    """Draws random tokens, at a set pace."""

    steps_ahead = 0

    def __init__(self, step_seconds: Any) -> None:
        self._step_seconds = step_seconds
        self._rng = random.Random(0)
        self._due_at = 0.0

    def launch(self, plan: StepPlan) -> None:
        self._num_draws = sum(chunk.sampling_metadata is not None for chunk in plan.chunks)

    def collect(self) -> list[Outcome]:
        now = time.monotonic()
        self._due_at = max(now, self._due_at + self._step_seconds.value)
        time.sleep(self._due_at - now)
        return list(self._rng.choices(_ORDINARY_TOKEN_IDS, k=self._num_draws))


@contextmanager
def running_rig(model: str) -> Iterator[Rig]:
    context = multiprocessing.get_context("spawn")
    step_seconds = context.RawValue("d", 0.0)
    invitation_in, invitation_out = context.Pipe(duplex=False)
    port_in, port_out = context.Pipe(duplex=False)
    worker = context.Process(target=_run_worker, args=(step_seconds, invitation_out), daemon=True)
    orchestrator = context.Process(
        target=_run_orchestrator, args=(model, invitation_in, port_out), daemon=True
    )
    for process in (worker, orchestrator):
        process.start()
    for pipe in (invitation_out, port_out):  # so that a process that dies ends the wait for it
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


def _run_worker(step_seconds: Any, invitation_out: Connection) -> None:
    cache = KvCacheManager(
        _MAX_STREAMS * _MAX_SEQ_LEN // _TOKENS_PER_BLOCK,
        _TOKENS_PER_BLOCK,
        enable_block_reuse=False,
    )
    scheduler = Scheduler(cache, _MAX_STREAMS, _MAX_STREAMS * _MAX_SEQ_LEN)
    core = WorkerCore(_WORKER, scheduler, time.monotonic, 60, 60)
    end = WorkerServer(HOST)
    invitation_out.send(end.invitation)
    with suppress(ConnectionError, KeyboardInterrupt), reduce_gc_pauses():
        end.serve(
            WorkerLoop(core, _NoOpRunner(step_seconds), cast(LinkMaker, None), step_timeout_s=60)
        )


def _run_orchestrator(model: str, invitation_in: Connection, port_out: Connection) -> None:
    with suppress(KeyboardInterrupt):
        asyncio.run(_serve(model, invitation_in.recv(), port_out))


async def _serve(model: str, invitation: ListenerAddress, port_out: Connection) -> None:
    config = load_config(
        {"model": model, "max_queue_size": _MAX_STREAMS, "mixed_servers": {"num_instances": 1}}
    )
    model_files = ModelFiles(ModelSource(config))
    process = WorkerInfo(max_seq_len=_MAX_SEQ_LEN)
    service = build_service(
        config, model_files, [process], lambda worker, commands: end.send(commands)
    )
    end = WorkerConnection(partial(service.on_report, _WORKER))
    await end.connect(invitation)
    port_out.send((await start_http_server(service, HOST, 0)).port)
    with reduce_gc_pauses():
        await asyncio.gather(end.wait_closed(), service.run_deadline_checks())
