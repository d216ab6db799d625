"""The arguments of each `baton` command."""

import argparse
import math
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

from baton.client_base import DEFAULT_ADDRESS
from baton.config import DEFAULT_MODEL, Role, SloConfig
from baton.credentials import without_key
from orchestrator.cli import commands

_SECRET_FLAG = re.compile(r"--?[\w-]*(key|token|secret|password)", re.IGNORECASE)


class _Parser(argparse.ArgumentParser):
    """Reports a wrong call in one line, which does not quote the value of a misspelt or misplaced `--api-key`."""

    _words: Sequence[str] = ()

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self._words = sys.argv[1:] if args is None else list(args)
        return super().parse_known_args(self._words, namespace)

    def error(self, message: str) -> NoReturn:
        for word, next_word in pairwise([*self._words, ""]):
            flag, _, value = word.partition("=")
            if _SECRET_FLAG.fullmatch(flag) and not (value or next_word).startswith("--"):
                message = without_key(message, value or next_word)
        self.exit(2, f"{self.prog}: {message} (see `{self.prog} --help`)\n")


def new_parser(version: str) -> argparse.ArgumentParser:
    parser = _Parser(
        prog="baton",
        description="Serves a language model with prefill and decode on different workers.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    model_help = f"a Hugging Face name or a folder (default: {DEFAULT_MODEL})"
    ray_help = "a Ray cluster to join (default: RAY_ADDRESS, or a private one)"
    source_help = "a PEFT adapter, from a folder or a Hugging Face name"

    serve = subparsers.add_parser("serve", help="run a cluster until it is stopped")
    serve.set_defaults(run=commands.serve)
    serve.add_argument("model", nargs="?", metavar="MODEL", help=model_help)
    serve.add_argument("--config", metavar="FILE", help="a cluster YAML")
    for role in Role:
        serve.add_argument(
            f"--{role}", type=int, metavar="N", help=f"{role} workers; a count left out is then 0"
        )
    serve.add_argument(
        "--adapter",
        action="append",
        default=[],
        metavar="NAME=SOURCE",
        help=f"serves {source_help}",
    )
    serve.add_argument("--host", metavar="H", help="the address to listen on (default: 127.0.0.1)")
    serve.add_argument("--port", type=int, metavar="P", help="for HTTP (default: 8000)")
    serve.add_argument("--grpc-port", type=int, metavar="P", help="for gRPC (default: 50051)")
    serve.add_argument(
        "--api-key", metavar="KEY", help="that callers must show (default: BATON_API_KEY, or none)"
    )
    anonymous_help = "lets anyone who can reach --host use the model with no API key"
    serve.add_argument("--allow-anonymous", action="store_true", help=anonymous_help)
    serve.add_argument("--ray-address", metavar="A", help=ray_help)
    serve.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a YAML setting, such as a.b=c",
    )

    generate = subparsers.add_parser("generate", help="stream one chat answer")
    generate.set_defaults(run=commands.generate)
    generate.add_argument("prompt", metavar="PROMPT")
    _add_cluster_arguments(generate, model_help)
    generate.add_argument("--adapter", metavar="NAME", help="one that the cluster has")
    generate.add_argument("--max-tokens", type=int, default=512, metavar="N", help="default: 512")
    generate.add_argument(
        "--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy"
    )
    generate.add_argument("--seed", type=int, metavar="N", help="makes a sampled answer repeatable")
    _add_access_arguments(generate)

    summary = "answer an OpenAI batch file; a rerun resumes"
    _add_batch_arguments(
        subparsers.add_parser("batch", help=summary, description=summary), model_help
    )

    check = subparsers.add_parser(
        "check", help="validate a cluster YAML and print its resolved settings"
    )
    check.set_defaults(run=commands.check)
    check.add_argument("file", metavar="FILE")
    check.add_argument(
        "--model", metavar="M", help="a Hugging Face name or a folder, in place of the file's"
    )

    summary = "test this hardware: versions, every link, and that split answers equal one worker's"
    verify = subparsers.add_parser("verify", help=summary, description=summary)
    verify.set_defaults(run=commands.verify)
    source = verify.add_mutually_exclusive_group()
    source.add_argument("--model", metavar="M", help=model_help)
    source.add_argument("--config", metavar="FILE", help="a cluster YAML")
    verify.add_argument("--ray-address", metavar="A", help=ray_help)

    status = subparsers.add_parser("status", help="show a running cluster's workers")
    status.set_defaults(run=commands.status)
    status.add_argument("--json", action="store_true", help="the body of GET /v1/cluster")

    drain = subparsers.add_parser(
        "drain", help="take a worker, or the whole cluster, out of service"
    )
    drain.set_defaults(run=commands.drain)
    target = drain.add_mutually_exclusive_group(required=True)
    target.add_argument(
        "worker",
        nargs="?",
        metavar="WORKER",
        help="its requests go on from their tokens on other workers",
    )
    target.add_argument(
        "--all", action="store_true", help="running requests finish, and new ones are refused"
    )
    drain.add_argument("--undo", action="store_true", help="puts it back in service")

    summary = "change a running cluster's number of workers"
    scale = subparsers.add_parser(
        "scale", help=summary, description=f"{summary}; a role left out keeps its workers"
    )
    scale.set_defaults(run=commands.scale)
    for role in Role:
        scale.add_argument(
            f"--{role}", type=int, metavar="N", help=f"how many {role} workers there should be"
        )

    adapter = subparsers.add_parser(
        "adapter", help="load or unload an adapter on a running cluster"
    )
    actions = adapter.add_subparsers(required=True, metavar="ACTION")
    load = actions.add_parser(
        "load", help="upload one from this machine; it replaces one of that name"
    )
    unload = actions.add_parser("unload", help="requests that have begun with it still finish")
    for each, run in ((load, commands.load_adapter), (unload, commands.unload_adapter)):
        each.set_defaults(run=run)
        each.add_argument("name", metavar="NAME", help="what requests give as their model")
    load.add_argument("source", metavar="SOURCE", help=source_help)

    for each in (status, drain, scale, load, unload):
        each.add_argument(
            "--server",
            default=DEFAULT_ADDRESS,
            metavar="HOST:PORT",
            help="gRPC (default: %(default)s)",
        )
        _add_access_arguments(each)

    summary = "measure any OpenAI-compatible server under load"
    _add_bench_arguments(
        subparsers.add_parser("bench", help=summary, description=summary, allow_abbrev=False)
    )

    summary = "choose a layout for a workload, and say whether the split helps"
    _add_plan_arguments(
        subparsers.add_parser("plan", help=summary, description=summary), model_help
    )
    return parser


def _add_cluster_arguments(command: argparse.ArgumentParser, model_help: str) -> None:
    source = command.add_mutually_exclusive_group()
    source.add_argument("--model", metavar="M", help=model_help)
    source.add_argument("--config", metavar="FILE", help="a cluster YAML")
    source.add_argument("--server", metavar="HOST:PORT", help="a running cluster's gRPC address")


def _add_access_arguments(command: argparse.ArgumentParser) -> None:
    access = command.add_argument_group("access to --server")
    access.add_argument("--api-key", metavar="KEY", help="default: BATON_API_KEY")
    access.add_argument(
        "--tls", action="store_true", help="trusts the public authorities; the next two imply it"
    )
    access.add_argument("--ca-file", metavar="FILE", help="PEM certificates to trust instead")
    access.add_argument(
        "--server-name", metavar="NAME", help="the name in the certificate, if it is not HOST"
    )


def _add_batch_arguments(batch: argparse.ArgumentParser, model_help: str) -> None:
    batch.set_defaults(run=commands.batch)
    seconds = _number(float, "a number from 0", lambda value: value >= 0)
    batch.add_argument(
        "input", metavar="IN.jsonl", help="a path or an fsspec URL; it may be compressed"
    )
    batch.add_argument(
        "-o", "--output", required=True, metavar="OUT.jsonl", help="a path or an fsspec URL"
    )
    _add_cluster_arguments(batch, model_help)
    batch.add_argument(
        "--concurrency", type=_count, metavar="N", help="lines in progress (default: 128 a worker)"
    )
    wait_help = "seconds to wait for a server that has stopped working (default: 600)"
    batch.add_argument("--wait", type=seconds, default=600.0, metavar="S", help=wait_help)
    _add_access_arguments(batch)


def _add_bench_arguments(bench: argparse.ArgumentParser) -> None:
    bench.set_defaults(run=commands.bench)
    seed = _number(int, "a whole number from 0", lambda value: value >= 0)

    server = bench.add_argument_group("the server")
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
    key_help = "default: BATON_API_KEY for a local server, and OPENAI_API_KEY for OpenAI or OPENAI_BASE_URL"
    server.add_argument("--api-key", metavar="KEY", help=key_help)

    what = bench.add_argument_group("what is sent")
    what.add_argument(
        "--input-tokens", type=_count, metavar="N", help="of each prompt (default: 128)"
    )
    what.add_argument(
        "--output-tokens", type=_count, metavar="N", help="of each answer (default: 64)"
    )
    what.add_argument(
        "--trace", type=Path, metavar="FILE", help="lengths and times: Azure CSV or Mooncake JSONL"
    )
    what.add_argument(
        "--shrink", type=_amount, metavar="X", help="divides the trace's lengths by X"
    )
    requests_help = (
        "default: the whole trace; else 4 a stream or a minute at --rate, and at least 16"
    )
    what.add_argument("--requests", type=_count, metavar="N", help=requests_help)
    what.add_argument(
        "--seed", type=seed, metavar="N", help="of prompts and arrivals (default: a fresh one)"
    )

    when = bench.add_argument_group("when (default: at the trace's times, or one at a time)")
    pace = when.add_mutually_exclusive_group()
    pace.add_argument("--concurrency", type=_count, metavar="N", help="keeps N requests open")
    pace.add_argument(
        "--rate", type=_amount, metavar="R", help="Poisson arrivals, R requests a second"
    )

    results = bench.add_argument_group("the results")
    _add_latency_limits(results)
    results.add_argument(
        "--json", action="store_true", help="prints JSON; the table then goes to stderr"
    )
    results.add_argument(
        "--plot", type=Path, metavar="FILE", help="draws the run into a .png, .svg or .pdf"
    )


def _add_plan_arguments(plan: argparse.ArgumentParser, model_help: str) -> None:
    plan.set_defaults(run=commands.plan)
    machine = plan.add_argument_group(
        "the model and the hardware (default: a short profile of this machine)"
    )
    machine.add_argument("--model", default=DEFAULT_MODEL, metavar="M", help=model_help)
    machine.add_argument(
        "--devices", type=_count, required=True, metavar="N", help="GPUs, or on a CPU its cores"
    )
    costs = machine.add_mutually_exclusive_group()
    costs.add_argument("--profile", type=Path, metavar="FILE", help="reads a saved profile")
    costs.add_argument(
        "--save-profile", type=Path, metavar="FILE", help="keeps the profile that it measures"
    )
    costs.add_argument(
        "--gpu", metavar="NAME", help="estimates from the data sheet of a GPU, such as H100"
    )

    traffic = plan.add_argument_group("the traffic: a trace, or both lengths")
    traffic.add_argument("--trace", type=Path, metavar="FILE", help="Azure CSV or Mooncake JSONL")
    traffic.add_argument(
        "--shrink", type=_amount, metavar="X", help="divides the trace's lengths by X"
    )
    traffic.add_argument("--input-tokens", type=_count, metavar="N", help="of each prompt")
    traffic.add_argument("--output-tokens", type=_count, metavar="N", help="of each answer")
    traffic.add_argument(
        "--rate", type=_amount, metavar="R", help="requests a second (default: the trace's own)"
    )

    results = plan.add_argument_group("the limits and the results")
    _add_latency_limits(results)
    results.add_argument(
        "-o", "--output", type=Path, metavar="OUT.yaml", help="gets the winner, as a cluster YAML"
    )
    results.add_argument(
        "--plot", type=Path, metavar="FILE", help="a .png, .svg or .pdf (default: OUT.png)"
    )


def _add_latency_limits(group: "argparse._ArgumentGroup") -> None:
    ttft_help = "goodput's limit on the time to first token (default: %(default)g)"
    group.add_argument(
        "--ttft-ms", type=_amount, default=SloConfig.ttft_ms, metavar="T", help=ttft_help
    )
    gap_help = "goodput's limit on a request's p95 gap between tokens (default: %(default)g)"
    group.add_argument(
        "--gap-ms", type=_amount, default=SloConfig.gap_ms, metavar="G", help=gap_help
    )


def _number(
    convert: Callable[[str], float], wanted: str, accepts: Callable[[float], bool]
) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with suppress(ValueError):
            if accepts(value := convert(text)):
                return value
        raise argparse.ArgumentTypeError(f"must be {wanted}, not {text!r}")

    return parse


_count = _number(int, "a whole number above 0", lambda value: 0 < value <= sys.maxsize)
_amount = _number(float, "a number above 0", lambda value: 0 < value < math.inf)
