"""Compares Baton's speed with a peer's and with the machine's limits. All take turns, since timings drift."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from baton import ConfigError, load_config
from benchmarks import machine
from benchmarks.contenders import (
    Contender,
    comparison_parser,
    in_turn,
    of_side,
    seeds_from,
    started,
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


def decode_rate(timelines: list[RequestTiming]) -> float:
    [only] = timelines
    if only.token_times[-1] == only.token_times[0]:
        raise BenchmarkError("the whole answer came at once, so its decoding cannot be timed")
    return (only.output_tokens - only.first_chunk_tokens) / (
        only.token_times[-1] - only.token_times[0]
    )


def prefill_rate(timelines: list[RequestTiming]) -> float:
    [only] = timelines
    return only.shape.input_tokens / only.ttft_s


def output_rate(timelines: list[RequestTiming]) -> float:
    seconds = max(each.token_times[-1] for each in timelines) - min(
        each.sent_at for each in timelines
    )
    return sum(each.output_tokens for each in timelines) / seconds


@dataclass(frozen=True)
class Bound:
    """A resource that limits a workload: how fast the machine supplies it, and how much one token takes."""

    unit: str
    supply_per_s: Callable[[], float]
    need_per_token: Callable[[ModelSpec, RequestShape], float]


MEMORY = Bound(
    "GB/s read",
    machine.read_bytes_per_s,
    lambda spec, shape: machine.decode_bytes(
        spec, shape.input_tokens + shape.output_tokens / 2, BYTES_PER_NUMBER
    ),
)
ARITHMETIC = Bound(
    "GFLOP/s",
    machine.matrix_flops_per_s,
    lambda spec, shape: machine.prefill_flops_per_token(spec, shape.input_tokens),
)


@dataclass(frozen=True)
class Workload:
    name: str
    figure: Callable[[list[RequestTiming]], float]
    shape: RequestShape
    streams: int = 1
    bound: Bound | None = None


WORKLOADS = {
    "one": Workload(
        "One stream, tokens/s after the first", decode_rate, RequestShape(32, 128), bound=MEMORY
    ),
    "512": Workload(
        "Prefill 512, prompt tokens/s", prefill_rate, RequestShape(512, 1), bound=ARITHMETIC
    ),
    "2048": Workload(
        "Prefill 2,048, prompt tokens/s", prefill_rate, RequestShape(2048, 1), bound=ARITHMETIC
    ),
    "16": Workload("16 streams, output tokens/s", output_rate, RequestShape(128, 64), streams=16),
}


@dataclass(frozen=True)
class Row:
    """One value for each repeat."""

    figures: dict[Contender, list[float]]
    supplies: list[float]

    def best(self, side: str) -> float | None:
        medians = [
            statistics.median(self.figures[each]) for each in of_side(list(self.figures), side)
        ]
        return max(medians, default=None)

    def ratio(self) -> str:
        baton = self.best("baton")
        peer = self.best("peer")
        return f"{baton / peer:.2f}" if baton and peer else ""


def measure(
    workload: Workload, contenders: Sequence[Contender], repeats: int, seeds: Iterator[int]
) -> Row:
    row = Row({contender: [] for contender in contenders}, [])
    for repeat in range(repeats):
        warm_up_seed = next(seeds)
        seed = next(seeds)
        for contender in in_turn(contenders, repeat):
            with contender.turn() as url:
                if repeat == 0:
                    send_together(
                        url,
                        [workload.shape.shrink(WARM_UP_DIVISOR)] * workload.streams,
                        warm_up_seed,
                    )
                timelines = send_together(url, [workload.shape] * workload.streams, seed)
            row.figures[contender].append(workload.figure(timelines))
        if workload.bound:
            row.supplies.append(workload.bound.supply_per_s())
    return row


def limit_cells(workload: Workload, row: Row, spec: ModelSpec | None) -> tuple[str, str]:
    """The machine's limit, and the share of it that Baton reaches."""
    if not workload.bound:
        return "", ""
    supply = f"{median_and_range([each / 1e9 for each in row.supplies])} {workload.bound.unit}"
    baton = row.best("baton")
    if not (spec and baton):
        return supply, ""
    limit = statistics.median(row.supplies) / workload.bound.need_per_token(spec, workload.shape)
    return supply, f"{baton / limit:.0%} of {limit:,.1f}"


def _served_spec(baton: Contender) -> ModelSpec | None:
    """None if the server gives the model another name."""
    from orchestrator.hub.model_source import ModelSource
    from orchestrator.model.files import ModelFiles  # transformers takes seconds to load

    with baton.turn() as url:
        name = get_json(f"{url}/v1/models")["data"][0]["id"]
    try:
        return ModelFiles(ModelSource(load_config({"model": name}))).spec
    except ConfigError:
        return None


def main() -> None:
    parser = comparison_parser("speed", __doc__)
    parser.add_argument(
        "--rows", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="default: all"
    )
    arguments = parser.parse_args()
    seeds = seeds_from(arguments.seed)
    with clean_exit(), started(arguments, next(seeds)) as contenders:
        spec = next(map(_served_spec, of_side(contenders, "baton")), None)
        print(
            f"Median of {arguments.repeats}, with the range. The ratio is of each side's best candidate in that row."
        )
        print("The limits are those of a model in 16 bits.")
        print_header(
            "Workload",
            *(each.name for each in contenders),
            "Ratio",
            "Machine",
            "Baton's share of the limit",
        )
        for workload in (WORKLOADS[key] for key in arguments.rows):
            row = measure(workload, contenders, arguments.repeats, seeds)
            figures = map(median_and_range, row.figures.values())
            print_row(workload.name, *figures, row.ratio(), *limit_cells(workload, row, spec))


if __name__ == "__main__":
    main()
