"""Measures how one very long prompt and many short requests delay each other, on a slow link.

The model is tiny, so that the link or the prefill can be made the bottleneck.
"""

import argparse
import asyncio
import queue
import random
import statistics
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from typing import ParamSpec, TypeVar

from torch import Tensor

from baton import ClusterConfig, Request
from baton.config import KvCacheConfig, SectionConfig, WorkerConfig
from baton.messages import TokenizedRequest, WorkerReport
from benchmarks.contenders import positive
from benchmarks.errors import BenchmarkError, clean_exit
from benchmarks.model_specs import make_llama_spec
from benchmarks.tables import print_header, print_row
from kv_transfer.gloo import GlooTransport
from kv_transfer.transport import Channel
from model_engine.config.model_spec import ModelSpec
from orchestrator.dispatch.dispatcher import Dispatcher
from orchestrator.dispatch.routing.worker_record import WorkerRecord
from orchestrator.model.worker_settings import DeviceInfo, build_worker_settings
from orchestrator.monitoring.recorder import Recorder
from orchestrator.outputs.factory import build_new_request
from orchestrator.supervision.cpu_setup import CpuRegistry
from orchestrator.supervision.startup import start_workers
from worker_process.worker import Worker, WorkerMethod

P = ParamSpec("P")
T = TypeVar("T")

HOST = "127.0.0.1"
SHORT_TOKENS = 32
OUTPUT_TOKENS = 8
NUM_SHORT = 16  # short requests in flight, under the heavier load
SPARE_POOL_TOKENS = 4096


def tiny_model(num_layers: int, max_positions: int) -> ModelSpec:
    return make_llama_spec(
        vocab_size=512,
        hidden_size=64,
        intermediate_size=64,
        num_layers=num_layers,
        num_heads=1,
        num_kv_heads=1,
        head_dim=64,
        max_positions=max_positions,
    )


class SlowChannel:
    """A channel that sleeps before each send, to imitate a link of a given speed."""

    def __init__(self, channel: Channel, bytes_per_s: float) -> None:
        self._channel = channel
        self._bytes_per_s = bytes_per_s

    def send(self, data: Tensor, timeout_s: float) -> None:
        time.sleep(len(data) / self._bytes_per_s)
        self._channel.send(data, timeout_s)

    def receive(self, data: Tensor, timeout_s: float) -> None:
        self._channel.receive(data, timeout_s)

    def copy(self, operation: Callable[[], None], timeout_s: float) -> None:
        self._channel.copy(operation, timeout_s)

    def abort(self) -> None:
        self._channel.abort()


class SlowTransport(GlooTransport):
    """A gloo transport whose channels are SlowChannels."""

    def __init__(self, bytes_per_s: float) -> None:
        super().__init__(HOST)
        self._bytes_per_s = bytes_per_s

    def connect(self, address: bytes, rank: int) -> Channel:
        return SlowChannel(super().connect(address, rank), self._bytes_per_s)


@dataclass
class LongPromptTrial:
    """What one run measured: the requests' latencies, and the tokens sent and prefilled."""

    long_s: float | None = None
    short_s: list[float] = field(default_factory=list)
    prompt_tokens: int = 0
    # The context worker's count is first, and the generation worker's second.
    prefill_tokens: list[int] = field(default_factory=list)


class LongPromptRig:
    """A context worker, a generation worker and the dispatcher, all in this process."""

    def __init__(self, num_layers: int, long_tokens: int, link_bytes_per_s: float) -> None:
        self._spec = tiny_model(num_layers, long_tokens + SPARE_POOL_TOKENS)
        self._rng = random.Random(0)
        worker = WorkerConfig(kv_cache_config=KvCacheConfig(max_tokens=self._spec.max_positions))
        section = SectionConfig(num_instances=1, instances=[worker])
        config = ClusterConfig(
            load_format="dummy",
            context_servers=section,
            generation_servers=section,
            mixed_servers=SectionConfig(),
        )
        all_settings = build_worker_settings(config, self._spec, Path(), DeviceInfo("cpu", cpus=1))
        new_transport = partial(SlowTransport, link_bytes_per_s)
        self._workers = {
            settings.name: Worker(settings, HOST, new_transport) for settings in all_settings
        }
        infos = asyncio.run(start_workers(all_settings, self._call, CpuRegistry()))
        records = [
            WorkerRecord(settings.name, settings.role, info)
            for settings, info in zip(all_settings, infos, strict=True)
        ]
        self._dispatcher = Dispatcher(config, records, count(1), time.monotonic, Recorder(config))
        self._reports: queue.SimpleQueue[tuple[str, WorkerReport | Exception]] = queue.SimpleQueue()
        for name in self._workers:
            threading.Thread(target=self._queue_reports, args=(name,), daemon=True).start()

    def close(self) -> None:
        for worker in self._workers.values():
            worker.stop()
        for thread in threading.enumerate():
            # A thread that is still inside gloo as the interpreter exits aborts the process.
            if thread.name == "link":
                thread.join(timeout=5)

    def run(self, long_tokens: int, num_short_at_once: int, seconds: float = 0) -> LongPromptTrial:
        """Sends short requests until the long one ends, or for `seconds` if there is none."""
        trial = LongPromptTrial()
        before = self._prefill_tokens()
        started_at = time.monotonic()
        long_id = self._submit(long_tokens, trial) if long_tokens else None
        sent_at: dict[int, float] = {}
        while True:
            if long_id:
                keeps_sending = trial.long_s is None
            else:
                keeps_sending = time.monotonic() < started_at + seconds
            if not keeps_sending and not sent_at:
                break
            while keeps_sending and len(sent_at) < num_short_at_once:
                sent_at[self._submit(SHORT_TOKENS, trial)] = time.monotonic()
            for global_id in self._advance():
                if global_id == long_id:
                    trial.long_s = time.monotonic() - started_at
                else:
                    trial.short_s.append(time.monotonic() - sent_at.pop(global_id))
        trial.prefill_tokens = [
            now - then for now, then in zip(self._prefill_tokens(), before, strict=True)
        ]
        return trial

    def _submit(self, length: int, trial: LongPromptTrial) -> int:
        trial.prompt_tokens += length
        tokenized = TokenizedRequest(
            self._rng.choices(range(self._spec.vocab_size), k=length), OUTPUT_TOKENS
        )
        request = Request(input_token_ids=tokenized.prompt_token_ids, max_tokens=OUTPUT_TOKENS)
        [submitted] = self._dispatcher.submit([build_new_request(request, tokenized)])
        return submitted.global_id

    def _advance(self) -> list[int]:
        """Passes on the dispatcher's commands, and returns the IDs of the requests that ended.

        If none did, it first waits for a report and gives that to the dispatcher.
        """
        commands, responses = self._dispatcher.take_decisions()
        for name, batch in commands.items():
            self._workers[name].submit(batch)
        for response in responses:
            if not response.result or len(response.result.output_token_ids[0]) != OUTPUT_TOKENS:
                raise BenchmarkError(
                    f"a request did not get its {OUTPUT_TOKENS} tokens: {response}"
                )
        if not responses:
            self._dispatcher.check_deadlines()
            name, report = self._reports.get()
            if isinstance(report, Exception):
                raise BenchmarkError(f"{name} stopped: {report}")
            self._dispatcher.on_report(name, report)
        return [response.global_id for response in responses]

    def _prefill_tokens(self) -> list[int]:
        return [worker.stats.prefill_tokens for worker in self._dispatcher.workers.values()]

    def _call(
        self, name: str, method: WorkerMethod[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Awaitable[T]:
        return asyncio.to_thread(method, self._workers[name], *args, **kwargs)

    def _queue_reports(self, name: str) -> None:
        try:
            self._workers[name].report_to(lambda report: self._reports.put((name, report)))
        except Exception as error:
            self._reports.put((name, error))


def print_trial(name: str, trial: LongPromptTrial) -> None:
    long = "" if trial.long_s is None else f"{trial.long_s:.1f}"
    shorts = trial.short_s
    latency = ""
    if shorts:
        latency = f"{1000 * statistics.median(shorts):,.0f}, {1000 * max(shorts):,.0f}"
    counts = (f"{tokens:,}" for tokens in (trial.prompt_tokens, *trial.prefill_tokens))
    print_row(name, long, f"{len(shorts):,}", latency, *counts)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long_prompt", description=__doc__)
    parser.add_argument("--tokens", type=positive, default=128_000, help="of the long prompt")
    parser.add_argument("--link-mb-per-s", type=positive, default=2)
    parser.add_argument(
        "--layers",
        type=positive,
        default=1,
        help="from 2 on, the prefill takes longer than the link",
    )
    arguments = parser.parse_args()
    link_bytes_per_s = 1e6 * arguments.link_mb_per_s
    with (
        clean_exit(),
        closing(LongPromptRig(arguments.layers, arguments.tokens, link_bytes_per_s)) as rig,
    ):
        rig.run(0, NUM_SHORT, seconds=0.2)  # warms up
        print_header(
            "Load",
            "Long one, s",
            "Short ones",
            "Their median and worst, ms",
            "Prompt tokens sent",
            "Prefilled on context",
            "On generation",
        )
        print_trial("Short, one at a time", rig.run(0, 1, seconds=2))
        print_trial(f"Short, {NUM_SHORT} at a time", rig.run(0, NUM_SHORT, seconds=2))
        print_trial("Long", rig.run(arguments.tokens, 0))
        print_trial("Long, and short one at a time", rig.run(arguments.tokens, 1))
        print_trial(f"Long, and short {NUM_SHORT} at a time", rig.run(arguments.tokens, NUM_SHORT))


if __name__ == "__main__":
    main()
