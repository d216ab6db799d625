"""Measures Baton on a GPU, the most important rows first: `make bench-gpu`.

A missed target is shown, but only a row that does not finish makes the exit status non-zero.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from benchmarks.gpu import cluster, engine, kernels, transfer, transformers_baseline
from benchmarks.gpu.figures import Figure, print_figures
from benchmarks.gpu.rows import Row, argument_parser, exit_if_any_failed, run_rows
from benchmarks.gpu.workloads import SIZES, Size

Measurement = Callable[[Size], Iterator[Figure]]

_MEASUREMENTS: dict[str, Measurement] = {
    "steps": engine.measure_steps,
    "fp8-throughput": engine.measure_throughput,
    "http-mixed": partial(cluster.measure_http, "mixed"),
    "transformers": transformers_baseline.measure_transformers,
    # These two need NCCL, which is the likeliest to hang and so to spend the budget.
    "http-split": partial(cluster.measure_http, "split"),
    "links": transfer.measure_links,
    "fp8": engine.measure_fp8,
    "experts": engine.measure_experts,
    "kernels-attention": kernels.measure_attention,
    "kernels-bfloat16": partial(kernels.measure_matmuls, "bfloat16"),
    "kernels-fp8-channel": partial(kernels.measure_matmuls, "fp8-channel"),
    "kernels-fp8-block": partial(kernels.measure_matmuls, "fp8-block"),
}
_LIMIT_S = 180  # of a row, which may have to compile its own kernels

# Contenders that different rows measure, and what each is compared with.
_COMPARISONS = [
    ("default", "transformers"),
    ("split, through HTTP", "transformers"),
    ("mixed, through HTTP", "transformers"),
    ("split, through HTTP", "mixed, through HTTP"),
    ("fp8-weights", "deterministic"),
    ("fp8-weights-and-kv", "deterministic"),
]


def rows_for(size: Size) -> list[Row]:
    """The benchmark's rows. Timed rows run alone, so all their kernels are compiled first, on many cores."""
    rows = [
        Row(f"compile-{name}", partial(engine.compile_kernels, variant), _LIMIT_S, parallel=True)
        for name, variant in engine.variants_of(size).items()
    ]
    for name, measurement in _MEASUREMENTS.items():
        row = Row(name, partial(_take_figures, measurement, size), _LIMIT_S)
        if name.startswith("kernels-"):  # for tuning, and with them a run would pass six minutes
            row = replace(row, process="kernels", optional=True)
        rows.append(row)
    return rows


def speed_ratios(figures: Sequence[Figure]) -> Iterator[Figure]:
    """The ratio of speeds on each workload that both contenders of a comparison have run."""
    speeds = {each.measure: 1 / each.value for each in figures if each.unit == "ms"}
    speeds |= {each.measure: each.value for each in figures if each.unit == "output tokens/s"}
    for measure, speed in speeds.items():
        workload, _, contender = measure.partition(": ")
        for ours, theirs in _COMPARISONS:
            if contender == ours and (their_speed := speeds.get(f"{workload}: {theirs}")):
                yield Figure(measure, speed / their_speed, f"times as fast as {theirs}")


def _take_figures(measurement: Measurement, size: Size) -> list[dict[str, Any]]:
    """Prints each figure as it comes, so that the log has it even if the row fails later."""
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    figures = []
    for figure in measurement(size):
        print(" | ".join(filter(None, figure.cells())))
        figures.append(figure._asdict())
    return figures


def main() -> None:
    parser = argument_parser("benchmarks.gpu.report", __doc__)
    parser.add_argument(
        "--size", choices=SIZES, default="full", help="tiny is for the stand-in GPU"
    )
    arguments = parser.parse_args()
    if not (arguments.list or torch.cuda.is_available()):
        sys.exit("the GPU benchmark needs a CUDA device, and torch sees none")
    started = time.monotonic()
    results = run_rows(
        "bench", rows_for(SIZES[arguments.size]), arguments, jobs=os.cpu_count() or 1
    )
    measured = [result for result in results if result.name in _MEASUREMENTS]
    figures = [Figure(**fields) for result in measured for fields in result.value or []]
    print_figures([*figures, *speed_ratios(figures)])
    print(f"\nThis took {time.monotonic() - started:.0f} s.")
    exit_if_any_failed(results)


if __name__ == "__main__":
    main()
