"""Starts `baton serve` on the GPU with random weights, and times it through HTTP."""

import json
import shlex
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

from benchmarks.errors import BenchmarkError
from benchmarks.exact import send_together
from benchmarks.gpu.figures import Figure, serving_figures, step_figure
from benchmarks.gpu.model_folder import write_model_folder
from benchmarks.gpu.workloads import BatchWorkload, BenchmarkSize, Timing
from benchmarks.server import BATON_COMMAND, fetch_workers, free_port, running_server
from orchestrator.cli.bench.workload import RequestShape

Layout = Literal["split", "mixed"]

_WORKER_FLAGS = {"split": "--context 1 --generation 1", "mixed": "--mixed 1"}


class ServerAddresses(NamedTuple):
    """Where a running `baton serve` listens."""

    http_url: str
    grpc_address: str


@contextmanager
def serving(size: BenchmarkSize, layout: Layout, **settings: Any) -> Iterator[ServerAddresses]:
    """Runs `baton serve` for as long as the context lasts.

    `settings` are further keys of the cluster's YAML.
    """
    grpc_port = free_port()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model_folder(folder, size.spec)
        config = {
            "model": name,
            "served_model_name": "random",
            "load_format": "dummy",
            "device": "cuda",
            "max_batch_size": size.max_batch_size,
            "max_num_tokens": size.max_num_tokens,
            "kv_cache_config": {"max_tokens": size.pool_tokens},
        }
        config_path = folder / "cluster.yaml"
        config_path.write_text(json.dumps(config | settings))
        flags = f"--config {shlex.quote(str(config_path))} --grpc-port {grpc_port}"
        with running_server(
            f"{BATON_COMMAND} {flags} {_WORKER_FLAGS[layout]}", shows_output=True
        ) as server:
            yield ServerAddresses(server.url, f"127.0.0.1:{grpc_port}")


def measure_http(layout: Layout, size: BenchmarkSize) -> Iterator[Figure]:
    """Times start-up, one stream and a full batch, with the load generator of `baton bench`."""
    contender = f"{layout}, through HTTP"
    started = time.monotonic()
    with serving(size, layout) as (url, _):
        yield Figure(f"Start-up: {layout}", time.monotonic() - started, "s")
        _send(url, size.lone_decode, seed=0)  # This warm-up also makes the link.
        lone = _send(url, size.lone_decode, seed=1)
        yield step_figure(size.lone_decode, contender, lone.step_seconds)
        timings = [_send(url, size.serving, seed) for seed in (2, 3)]
        yield from serving_figures(size.serving, contender, timings)
        for worker in fetch_workers(url):
            if worker["restarts"]:
                raise BenchmarkError(f"{worker['name']} died: {worker['last_death']}")
            if worker["role"] == "generation" and worker["prefill_tokens"]:
                raise BenchmarkError(
                    f"{worker['name']} computed prompts whose KV it should have received"
                )


def _send(url: str, workload: BatchWorkload, seed: int) -> Timing:
    shapes = [RequestShape(workload.prompt_tokens, workload.output_tokens)] * workload.batch
    timings = send_together(url, shapes, seed)
    started = min(timing.sent_at for timing in timings)
    return Timing(started, [timing.token_times for timing in timings])
