"""Turns the flags of `baton bench` into its settings, and into the requests that it will send."""

import math
import secrets
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

from baton.errors import ConfigError
from orchestrator.cli.bench.traces import MAX_TOKENS, read_trace
from orchestrator.cli.bench.workload import RequestShape, with_poisson_arrivals

DEFAULT_SHAPE = RequestShape(input_tokens=128, output_tokens=64)
DEFAULT_SECONDS_AT_A_RATE = 60
DEFAULT_REQUESTS_PER_STREAM = 4
MIN_DEFAULT_REQUESTS = 16
MAX_REQUESTS = 10_000_000


@dataclass(frozen=True, kw_only=True)
class BenchSettings:
    """A run's flags with their defaults filled in. The field names are in the JSON report.

    A setting that does not apply is None. With neither `concurrency` nor `rate`, a trace keeps its
    own arrival times.
    """

    trace: str | None
    shrink: float | None
    input_tokens: int | None
    output_tokens: int | None
    requests: int
    concurrency: int | None
    rate: float | None
    seed: int

    def describe(self) -> str:
        if self.trace:
            lengths = f"from {Path(self.trace).name}"
            if self.shrink:
                lengths += f", lengths divided by {self.shrink:g}"
        else:
            lengths = f"of {self.input_tokens} tokens in and {self.output_tokens} out"
        if self.rate:
            pace = f"Poisson arrivals at {self.rate:g} a second"
        elif self.concurrency:
            pace = f"{self.concurrency} at a time"
        else:
            pace = "at the trace's times"
        return f"{self.requests:,} requests {lengths}, {pace}, seed {self.seed}"


def build_workload(arguments: Namespace) -> tuple[BenchSettings, list[RequestShape]]:
    """Checks the flags, and returns the run's settings and its requests in order of sending."""
    # The default seed is fresh, or a second run would find its prompts in the server's cache.
    seed = secrets.randbelow(10**9) if arguments.seed is None else arguments.seed
    shapes = _read_trace_shapes(arguments) if arguments.trace else _build_fixed_shapes(arguments)
    concurrency = arguments.concurrency
    if concurrency and concurrency > len(shapes):
        raise ConfigError(
            f"--concurrency {concurrency} needs as many requests, but there are {len(shapes)}"
        )
    if not (concurrency or arguments.rate or arguments.trace):
        concurrency = 1
    if arguments.rate:
        shapes = with_poisson_arrivals(shapes, arguments.rate, seed)
    settings = BenchSettings(
        trace=str(arguments.trace) if arguments.trace else None,
        shrink=arguments.shrink,
        input_tokens=None if arguments.trace else shapes[0].input_tokens,
        output_tokens=None if arguments.trace else shapes[0].output_tokens,
        requests=len(shapes),
        concurrency=concurrency,
        rate=arguments.rate,
        seed=seed,
    )
    return settings, shapes


def _build_fixed_shapes(arguments: Namespace) -> list[RequestShape]:
    if arguments.shrink:
        raise ConfigError("--shrink divides a trace's lengths, so it needs --trace")
    shape = RequestShape(
        arguments.input_tokens or DEFAULT_SHAPE.input_tokens,
        arguments.output_tokens or DEFAULT_SHAPE.output_tokens,
    )
    if shape.input_tokens > MAX_TOKENS:
        raise ConfigError(f"--input-tokens must be at most {MAX_TOKENS:,}")
    by_rate = (arguments.rate or 0) * DEFAULT_SECONDS_AT_A_RATE
    by_streams = (arguments.concurrency or 0) * DEFAULT_REQUESTS_PER_STREAM
    num_requests = arguments.requests or max(by_rate, by_streams, MIN_DEFAULT_REQUESTS)
    if num_requests > MAX_REQUESTS:
        raise ConfigError(
            f"a run has at most {MAX_REQUESTS:,} requests; give fewer with --requests"
        )
    return [shape] * math.ceil(num_requests)


def _read_trace_shapes(arguments: Namespace) -> list[RequestShape]:
    if arguments.input_tokens or arguments.output_tokens:
        raise ConfigError(
            "--trace gives the lengths, so leave out --input-tokens and --output-tokens"
        )
    if arguments.shrink and arguments.shrink < 1:
        raise ConfigError(
            f"--shrink divides lengths, so it must be at least 1, not {arguments.shrink:g}"
        )
    timed = not (arguments.rate or arguments.concurrency)
    shapes = read_trace(arguments.trace, timed=timed, limit=arguments.requests)
    if len(shapes) < (arguments.requests or 0):
        raise ConfigError(
            f"--requests is {arguments.requests}, but {arguments.trace} holds only {len(shapes)}"
        )
    return [shape.shrink(arguments.shrink or 1) for shape in shapes]
