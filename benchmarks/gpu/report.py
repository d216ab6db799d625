"""Prints the GPU figures as Markdown tables: `make bench-gpu`."""

import argparse
import multiprocessing
import statistics
import sys
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import count
from typing import Any

import torch

from baton.messages import Sampling
from benchmarks.gpu import limits, transfer
from benchmarks.gpu.engine import TimedWorker
from benchmarks.gpu.workloads import DECODE_CONTEXT, LLAMA_3_8B, QWEN3_30B_A3B, REPEATS, WORKLOADS, dense_twin
from benchmarks.machine import decode_bytes, prefill_flops_per_token
from benchmarks.tables import print_header, print_row
from model_engine.models.quantization import BLOCK_FP8

_SAMPLED = Sampling(temperature=0.8, top_p=0.95)


def engine() -> dict[str, float]:
    exact, cublas = TimedWorker(LLAMA_3_8B, deterministic=True), TimedWorker(LLAMA_3_8B, deterministic=False)
    contenders = {"exact": (exact, Sampling()), "cublas": (cublas, Sampling()), "sampled": (exact, _SAMPLED)}
    runs: dict[tuple[str, str], list[float]] = defaultdict(list)
    turns, prompt_seeds = deque(contenders.items()), count()
    for _ in range(1 + REPEATS):
        runs["limit", "bytes"].append(limits.memory_bandwidth())
        runs["limit", "operations"].append(limits.matrix_rate())
        turns.rotate()  # a card that has just drawn full power is slower
        for workload in WORKLOADS:
            for name, (worker, sampling) in turns:
                runs[workload.name, name].append(worker.seconds(workload, next(prompt_seeds), sampling))
    exact.stop()
    cublas.stop()

    median = {key: statistics.median(values[1:]) for key, values in runs.items()}
    bandwidth, rate = median["limit", "bytes"], median["limit", "operations"]
    print(f"Memory bandwidth {bandwidth / 1e12:.2f} TB/s, bfloat16 matrix rate {rate / 1e12:.0f} TFLOP/s")
    print_header(
        "Workload", "Deterministic", "Of the limit", "With cuBLAS", "Of the limit", "Cost", "Deterministic, top-p"
    )
    for workload in WORKLOADS:
        floor = workload.prompt_tokens * prefill_flops_per_token(LLAMA_3_8B, workload.prompt_tokens) / rate
        if workload.decodes:
            floor = decode_bytes(LLAMA_3_8B, workload.batch * DECODE_CONTEXT, bytes_per_number=2) / bandwidth
        ours, theirs, sampled = (median[workload.name, name] for name in contenders)
        times_and_shares = [cell for each in (ours, theirs) for cell in (f"{each * 1e3:.2f} ms", f"{floor / each:.1%}")]
        print_row(workload.name, *times_and_shares, f"{ours / theirs - 1:+.1%}", f"{sampled * 1e3:.2f} ms")
    return {workload.name: median[workload.name, "exact"] for workload in WORKLOADS}


def experts() -> None:
    """A third of the model's layers, so that all three fit one card."""
    spec = replace(QWEN3_30B_A3B, num_layers=16)
    specs = {"Dense, as many active weights": dense_twin(spec), "Qwen3-30B-A3B, 16 layers": spec}
    specs["The same in FP8"] = replace(spec, quantization=BLOCK_FP8)
    _compare({name: TimedWorker(each, deterministic=True) for name, each in specs.items()})


def fp8() -> None:
    in_fp8 = replace(LLAMA_3_8B, quantization=BLOCK_FP8)
    workers = {"bfloat16": TimedWorker(LLAMA_3_8B, True), "FP8 weights": TimedWorker(in_fp8, True)}
    _compare(workers | {"FP8 weights and KV": TimedWorker(in_fp8, True, kv_dtype="fp8")})


def _compare(workers: dict[str, TimedWorker]) -> None:
    """Each one's time, and its ratio to the first one's."""
    print_header("Workload", *workers)
    for workload in WORKLOADS:
        rounds = [
            [each.seconds(workload, seed, Sampling()) for each in workers.values()] for seed in range(1 + REPEATS)
        ]
        medians = list(map(statistics.median, zip(*rounds[1:], strict=True)))
        print_row(workload.name, *(f"{each * 1e3:.2f} ms, {each / medians[0]:.2f}" for each in medians))
    for worker in workers.values():
        worker.stop()


def links() -> None:
    for name, share in transfer.copy_shares(LLAMA_3_8B).items():
        print(f"{name}: {share:.0%} of a plain copy's speed")
    link, plain = transfer.link_rates(LLAMA_3_8B)
    route = "between two GPUs" if torch.cuda.device_count() > 1 else "through sockets on one GPU"
    print(f"Link, {route}: {link / 1e9:.2f} GB/s, {link / plain:.0%} of one plain NCCL send's {plain / 1e9:.2f} GB/s")


def peer(baton_seconds: dict[str, float] | None) -> None:
    from benchmarks.gpu.peer import time_transformers  # slow to import

    timings = time_transformers(LLAMA_3_8B, WORKLOADS)
    print_header("Workload", "transformers", "Baton's speed, deterministic")
    for name, seconds in timings.items():
        ratio = f"{seconds / baton_seconds[name]:.2f} times" if baton_seconds else "not measured"
        print_row(name, f"{seconds * 1e3:.2f} ms", ratio)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.report", description=__doc__)
    parser.add_argument(
        "--only", choices=["engine", "experts", "fp8", "links", "peer"], action="append", help="may be repeated"
    )
    only, started, failed = parser.parse_args().only, time.monotonic(), []
    if not torch.cuda.is_available():
        sys.exit("the GPU benchmark needs a CUDA device, and torch sees none")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; Llama-3-8B's shape, random bfloat16 weights")

    def run(part: Callable[..., Any], *arguments: Any) -> Any:
        """In a process of its own, so that it gives all its memory back and its failure spares the others."""
        if only and part.__name__ not in only:
            return None
        print(flush=True)
        with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
            try:
                return process.submit(part, *arguments).result()
            except Exception:
                traceback.print_exc()
                failed.append(part.__name__)

    baton_seconds = run(engine)
    run(experts)
    run(fp8)
    run(links)
    run(peer, baton_seconds)
    print(f"\nThis took {time.monotonic() - started:.0f} s.")
    if failed:
        sys.exit(f"these parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
