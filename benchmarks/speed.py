"""Measures decode and prefill speed, against a peer server's and against the machine's limits.

The servers take turns in every repeat, since a machine's speed drifts.
"""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from baton import ConfigError, load_config
from benchmarks import machine
from benchmarks.contenders import (
    Contender,
    build_comparison_parser,
    filter_by_side,
    seeds_from,
    start_contenders,
    turn_order,
)
from benchmarks.errors import BenchmarkError, clean_exit
from benchmarks.exact import send_together
from benchmarks.server import get_json
from benchmarks.tables import median_and_range, print_header, print_row
from model_engine.config.model_spec import ModelSpec
from orchestrator.cli.bench.timing import RequestTiming
from orchestrator.cli.bench.workload import RequestShape

WARM_UP_DIVISOR = 4  # a full-length warm-up would take a quarter of the run
BYTES_PER_NUMBER = 2  # the limits are those of 16-bit weights and KV


def decode_rate(timings: list[RequestTiming]) -> float:
    """Returns a single stream's output tokens a second, after its first chunk."""
    [timing] = timings
    seconds = timing.token_times[-1] - timing.token_times[0]
    if seconds == 0:
        raise BenchmarkError("the whole output came at once, so its decoding cannot be timed")
    return (timing.output_tokens - timing.first_chunk_tokens) / seconds


def prefill_rate(timings: list[RequestTiming]) -> float:
    """Returns a single request's prompt tokens, divided by its time to the first token."""
    [timing] = timings
    return timing.shape.input_tokens / timing.ttft_s


def output_rate(timings: list[RequestTiming]) -> float:
    """Returns all streams' output tokens a second, from the first request to the last token."""
    began_at = min(timing.sent_at for timing in timings)
    ended_at = max(timing.token_times[-1] for timing in timings)
    return sum(timing.output_tokens for timing in timings) / (ended_at - began_at)


@dataclass(frozen=True)
class ResourceBound:
    """A resource that limits a workload: the machine's supply of it, and one token's need."""

    unit: str
    supply_per_s: Callable[[], float]
    need_per_token: Callable[[ModelSpec, RequestShape], float]


MEMORY = ResourceBound(
    "GB/s read",
    machine.measure_read_bytes_per_s,
    lambda spec, shape: machine.decode_bytes(
        spec, shape.input_tokens + shape.output_tokens / 2, BYTES_PER_NUMBER
    ),
)
ARITHMETIC = ResourceBound(
    "GFLOP/s",
    machine.measure_matmul_flops_per_s,
    lambda spec, shape: machine.prefill_flops_per_token(spec, shape.input_tokens),
)


@dataclass(frozen=True)
class SpeedWorkload:
    """The requests of one row of the table, and how their timings become tokens a second."""

    name: str
    compute_rate: Callable[[list[RequestTiming]], float]
    shape: RequestShape
    num_streams: int = 1
    bound: ResourceBound | None = None


WORKLOADS = {
    "one": SpeedWorkload(
        "One stream, tokens/s after the first", decode_rate, RequestShape(32, 128), bound=MEMORY
    ),
    "512": SpeedWorkload(
        "Prefill 512, prompt tokens/s", prefill_rate, RequestShape(512, 1), bound=ARITHMETIC
    ),
    "2048": SpeedWorkload(
        "Prefill 2,048, prompt tokens/s", prefill_rate, RequestShape(2048, 1), bound=ARITHMETIC
    ),
    "16": SpeedWorkload(
        "16 streams, output tokens/s", output_rate, RequestShape(128, 64), num_streams=16
    ),
}


@dataclass(frozen=True)
class SpeedRow:
    """One workload's measurements. Each list has a value for each repeat."""

    rates: dict[Contender, list[float]]
    supplies: list[float]  # of the workload's bound, a second; empty if it has none

    def best(self, side: str) -> float | None:
        """Returns the highest median among a side's candidates, or None if it has none."""
        medians = [
            statistics.median(self.rates[contender])
            for contender in filter_by_side(list(self.rates), side)
        ]
        return max(medians, default=None)

    def ratio(self) -> str:
        """Formats Baton's best rate over the peer's, or returns "" if a side is missing."""
        baton = self.best("baton")
        peer = self.best("peer")
        return f"{baton / peer:.2f}" if baton and peer else ""


def measure(
    workload: SpeedWorkload, contenders: Sequence[Contender], repeats: int, seeds: Iterator[int]
) -> SpeedRow:
    """Runs the workload on each server in turn, with the same new prompts in each repeat."""
    row = SpeedRow({contender: [] for contender in contenders}, [])
    for repeat in range(repeats):
        warm_up_seed = next(seeds)
        seed = next(seeds)
        for contender in turn_order(contenders, repeat):
            with contender.turn() as url:
                if repeat == 0:
                    warm_up_shape = workload.shape.shrink(WARM_UP_DIVISOR)
                    send_together(url, [warm_up_shape] * workload.num_streams, warm_up_seed)
                timings = send_together(url, [workload.shape] * workload.num_streams, seed)
            row.rates[contender].append(workload.compute_rate(timings))
        if workload.bound:
            row.supplies.append(workload.bound.supply_per_s())
    return row


def format_limit_cells(
    workload: SpeedWorkload, row: SpeedRow, spec: ModelSpec | None
) -> tuple[str, str]:
    """Formats the machine's supply, and the share of the resulting limit that Baton reaches."""
    if not workload.bound:
        return "", ""
    billions = [per_s / 1e9 for per_s in row.supplies]
    supply = f"{median_and_range(billions)} {workload.bound.unit}"
    baton = row.best("baton")
    if not (spec and baton):
        return supply, ""
    limit = statistics.median(row.supplies) / workload.bound.need_per_token(spec, workload.shape)
    return supply, f"{baton / limit:.0%} of {limit:,.1f}"


def _fetch_served_spec(baton: Contender) -> ModelSpec | None:
    """Returns the spec of the server's model, or None if it is served under another name."""
    from orchestrator.hub.model_source import ModelSource
    from orchestrator.model.files import ModelFiles  # transformers takes seconds to load

    with baton.turn() as url:
        name = get_json(f"{url}/v1/models")["data"][0]["id"]
    try:
        return ModelFiles(ModelSource(load_config({"model": name}))).spec
    except ConfigError:
        return None


def main() -> None:
    parser = build_comparison_parser("speed", __doc__)
    parser.add_argument(
        "--rows", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="default: all"
    )
    arguments = parser.parse_args()
    seeds = seeds_from(arguments.seed)
    with clean_exit(), start_contenders(arguments, next(seeds)) as contenders:
        spec = next(map(_fetch_served_spec, filter_by_side(contenders, "baton")), None)
        print(
            f"Median of {arguments.repeats}, with the range. "
            "The ratio is of each side's best candidate in that row."
        )
        print("The limits are for reading a model in 16 bits, and for multiplying it in float32.")
        print_header(
            "Workload",
            *(contender.name for contender in contenders),
            "Ratio",
            "Machine",
            "Baton's share of the limit",
        )
        for workload in (WORKLOADS[key] for key in arguments.rows):
            row = measure(workload, contenders, arguments.repeats, seeds)
            rates = map(median_and_range, row.rates.values())
            print_row(workload.name, *rates, row.ratio(), *format_limit_cells(workload, row, spec))


if __name__ == "__main__":
    main()
