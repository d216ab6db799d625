"""Times a mixed worker from outside: commands go in and reports come out, as with an orchestrator."""

import threading
import time
from contextlib import suppress
from itertools import count
from queue import SimpleQueue
from typing import Literal

from baton.config import KvCacheConfig, Role
from baton.messages import Generate, Report, RequestKey, Sampling, Task, Token
from benchmarks.gpu.workloads import POOL_TOKENS, Workload, seconds_per_step
from model_engine.models.spec import ModelSpec
from model_engine.settings import EngineSettings
from worker_process.settings import WorkerSettings
from worker_process.worker import Worker


class TimedWorker:
    def __init__(self, spec: ModelSpec, deterministic: bool, kv_dtype: Literal["auto", "fp8"] = "auto") -> None:
        self._spec, self._global_ids = spec, count()
        engine = EngineSettings(
            spec=spec,
            checkpoint=None,
            device="cuda:0",
            dtype=spec.dtype,
            deterministic=deterministic,
            threads=1,
            max_batch_size=64,
            max_num_tokens=8192,
            kv_cache=KvCacheConfig(max_tokens=POOL_TOKENS, dtype=kv_dtype),
        )
        settings = WorkerSettings(
            name="mixed-0",
            role=Role.MIXED,
            engine=engine,
            max_seq_len=spec.max_positions,
            shares_gpu=False,
            staging_bytes=0,
            lease_s=60,
            transfer_timeout_s=60,
            step_timeout_s=600,
        )
        self._worker = Worker(settings, "127.0.0.1")
        self._worker.load()
        self._worker.start(tuple(room.free_bytes for room in self._worker.rooms()))
        self._reports: SimpleQueue[tuple[Report, float]] = SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def seconds(self, workload: Workload, repeat: int, sampling: Sampling) -> float:
        tasks = [Task(prompt, workload.output_tokens, sampling) for prompt in workload.prompts(self._spec, repeat)]
        token_times: dict[RequestKey, list[float]] = {RequestKey(next(self._global_ids), 0): [] for _ in tasks}
        started = time.perf_counter()
        self._worker.submit([Generate(key, task, [[]]) for key, task in zip(token_times, tasks, strict=True)])
        while any(len(times) < workload.output_tokens for times in token_times.values()):
            report, now = self._reports.get(timeout=10)
            for event in report.events:
                if not isinstance(event, Token):
                    raise RuntimeError(f"the worker reported {event}")
                token_times[event.key].append(now)
        return seconds_per_step(list(token_times.values())) if workload.decodes else now - started

    def stop(self) -> None:
        self._worker.stop()

    def _listen(self) -> None:
        with suppress(RuntimeError):  # a stop; a failure is logged, and ends the heartbeats that `seconds` waits for
            self._worker.report_to(lambda report: self._reports.put((report, time.perf_counter())))
