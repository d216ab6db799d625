"""`baton bench`: its flags. settings.py fills in their defaults, and job.py runs the load.

It is the counterpart of `vllm bench serve`.
"""

from argparse import Namespace
from pathlib import Path

from orchestrator.cli.flags import (
    Subparsers,
    add_latency_limit_flags,
    non_negative_int,
    positive_float,
    positive_int,
)


def add_commands(subparsers: Subparsers) -> None:
    summary = "measure any OpenAI-compatible server under load"
    parser = subparsers.add_parser("bench", help=summary, description=summary, allow_abbrev=False)
    parser.set_defaults(run=run)

    server = parser.add_argument_group("the server")
    server.add_argument(
        "url",
        nargs="?",
        default="http://127.0.0.1:8000",
        metavar="URL",
        help="default: %(default)s",
    )
    server.add_argument(
        "--model", metavar="NAME", help="default: the only one that the server lists"
    )
    server.add_argument(
        "--api-key",
        metavar="KEY",
        help="default: BATON_API_KEY for a local server, "
        "and OPENAI_API_KEY for OpenAI or OPENAI_BASE_URL",
    )

    workload = parser.add_argument_group("what is sent")
    workload.add_argument(
        "--input-tokens", type=positive_int, metavar="N", help="of each prompt (default: 128)"
    )
    workload.add_argument(
        "--output-tokens", type=positive_int, metavar="N", help="of each answer (default: 64)"
    )
    workload.add_argument(
        "--trace", type=Path, metavar="FILE", help="lengths and times: Azure CSV or Mooncake JSONL"
    )
    workload.add_argument(
        "--shrink", type=positive_float, metavar="X", help="divides the trace's lengths by X"
    )
    workload.add_argument(
        "--requests",
        type=positive_int,
        metavar="N",
        help="default: the whole trace; else 4 a stream or a minute at --rate, and at least 16",
    )
    workload.add_argument(
        "--seed",
        type=non_negative_int,
        metavar="N",
        help="of prompts and arrivals (default: a fresh one)",
    )

    arrivals = parser.add_argument_group("when (default: at the trace's times, or one at a time)")
    pace = arrivals.add_mutually_exclusive_group()
    pace.add_argument("--concurrency", type=positive_int, metavar="N", help="keeps N requests open")
    pace.add_argument(
        "--rate", type=positive_float, metavar="R", help="Poisson arrivals, R requests a second"
    )

    results = parser.add_argument_group("the results")
    add_latency_limit_flags(results)
    results.add_argument(
        "--json", action="store_true", help="prints JSON; the table then goes to stderr"
    )
    results.add_argument(
        "--plot", type=Path, metavar="FILE", help="draws the run into a .png, .svg or .pdf"
    )


def run(arguments: Namespace) -> None:
    # The other commands should not wait for numpy.
    from orchestrator.cli.bench.job import run_bench

    run_bench(arguments)
