"""Times a mixed worker from outside: commands go in and reports come out, as with an orchestrator."""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from queue import SimpleQueue
from typing import Literal

from baton.config import KvCacheConfig, Role
from baton.messages import (
    Generate,
    ProgressEvent,
    RequestKey,
    RequestReceived,
    SamplingParams,
    Token,
    TokenizedRequest,
    WorkerReport,
)
from benchmarks.gpu.workloads import Timing, Workload
from model_engine.config.engine_settings import EngineSettings
from model_engine.config.model_spec import ModelSpec
from worker_process.settings import WorkerSettings
from worker_process.worker import Worker

GREEDY = SamplingParams()
_SILENCE_S = 10  # a live worker sends heartbeats


@dataclass(frozen=True, kw_only=True)
class Variant:
    """What differs between the workers that are compared."""

    spec: ModelSpec
    max_batch_size: int
    max_num_tokens: int
    pool_tokens: int
    deterministic: bool = True
    kv_dtype: Literal["auto", "fp8"] = "auto"


class TimedWorker:
    """A mixed worker in this process. It keeps its GPU memory until its process ends."""

    def __init__(self, variant: Variant) -> None:
        self._spec = variant.spec
        self._global_ids = count()
        self._worker = Worker(_settings_of(variant), "127.0.0.1")
        self._worker.load()
        started = self._worker.start(tuple(room.free_bytes for room in self._worker.rooms()))
        self.pool_tokens = started.num_blocks * started.kv_format.tokens_per_block
        self._reports: SimpleQueue[tuple[WorkerReport, float]] = SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def run(self, workload: Workload, seed: int, sampling: SamplingParams = GREEDY) -> Timing:
        commands = []
        for prompt in workload.prompts(self._spec, seed):
            key = RequestKey(next(self._global_ids), 0)
            commands.append(
                Generate(key, TokenizedRequest(prompt, workload.output_tokens, sampling), [[]])
            )
        token_times: dict[RequestKey, list[float]] = {command.key: [] for command in commands}
        tokens_left = workload.batch * workload.output_tokens
        started = time.perf_counter()
        self._worker.submit(list(commands))
        while tokens_left:
            report, now = self._reports.get(timeout=_SILENCE_S)
            for event in report.events:
                if isinstance(event, Token):
                    token_times[event.key].append(now)
                    tokens_left -= 1
                elif not isinstance(event, RequestReceived | ProgressEvent):
                    raise RuntimeError(f"the worker reported {event}")
        return Timing(started, list(token_times.values()))

    def _listen(self) -> None:
        # a failure is logged, and ends the heartbeats that `run` waits for
        with suppress(RuntimeError):
            self._worker.report_to(lambda report: self._reports.put((report, time.perf_counter())))


def _settings_of(variant: Variant) -> WorkerSettings:
    kv_cache = KvCacheConfig(
        max_tokens=variant.pool_tokens,
        dtype=variant.kv_dtype,
        free_gpu_memory_fraction=0.97,
    )
    engine = EngineSettings(
        spec=variant.spec,
        checkpoint=None,
        device="cuda:0",
        dtype=variant.spec.dtype,
        deterministic=variant.deterministic,
        threads=1,
        max_batch_size=variant.max_batch_size,
        max_num_tokens=variant.max_num_tokens,
        kv_cache=kv_cache,
    )
    return WorkerSettings(
        name="mixed-0",
        role=Role.MIXED,
        engine=engine,
        max_seq_len=variant.spec.max_positions,
        shares_gpu=False,
        staging_bytes=0,
        lease_s=60,
        transfer_timeout_s=60,
        step_timeout_s=600,
    )
