"""The `baton` command line: its arguments and exit statuses. The commands themselves are in commands.py."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from baton.client_base import DEFAULT_ADDRESS
from baton.config import DEFAULT_MODEL, Role
from baton.errors import BatonError, ConfigError, InvalidRequestError
from orchestrator import commands

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see `{self.prog} --help`)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="baton", description="Serves a language model with prefill and decode on different workers.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    model_help = f"a Hugging Face name or a folder (default: {DEFAULT_MODEL})"

    serve = subparsers.add_parser("serve", help="run a cluster until it is stopped")
    serve.set_defaults(run=commands.serve)
    serve.add_argument("model", nargs="?", metavar="MODEL", help=model_help)
    serve.add_argument("--config", metavar="FILE", help="a cluster YAML")
    for role in Role:
        serve.add_argument(f"--{role}", type=int, metavar="N", help=f"{role} workers; a count left out is then 0")
    serve.add_argument("--host", metavar="H", help="the address to listen on (default: 127.0.0.1)")
    serve.add_argument("--port", type=int, metavar="P", help="for HTTP (default: 8000)")
    serve.add_argument("--grpc-port", type=int, metavar="P", help="for gRPC (default: 50051)")
    serve.add_argument(
        "--ray-address", metavar="A", help="a Ray cluster to join (default: RAY_ADDRESS, or a private one)"
    )
    serve.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a YAML setting, such as a.b=c")

    generate = subparsers.add_parser("generate", help="stream one chat answer")
    generate.set_defaults(run=commands.generate)
    generate.add_argument("prompt", metavar="PROMPT")
    source = generate.add_mutually_exclusive_group()
    source.add_argument("--model", metavar="M", help=model_help)
    source.add_argument("--config", metavar="FILE", help="a cluster YAML")
    source.add_argument("--server", metavar="HOST:PORT", help="a running cluster's gRPC address")
    generate.add_argument("--max-tokens", type=int, default=512, metavar="N", help="default: 512")
    generate.add_argument("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    generate.add_argument("--seed", type=int, metavar="N", help="makes a sampled answer repeatable")

    check = subparsers.add_parser("check", help="validate a cluster YAML and print its resolved settings")
    check.set_defaults(run=commands.check)
    check.add_argument("file", metavar="FILE")

    status = subparsers.add_parser("status", help="show a running cluster's workers")
    status.set_defaults(run=commands.status)
    status.add_argument("--server", default=DEFAULT_ADDRESS, metavar="HOST:PORT", help="gRPC (default: %(default)s)")
    status.add_argument("--json", action="store_true", help="the body of GET /v1/cluster")
    return parser


def _interrupt(number: int, frame: object) -> None:
    for each in _STOP_SIGNALS:  # a second signal must not cut the clean-up short
        signal.signal(each, signal.SIG_IGN)
    raise KeyboardInterrupt


def main(argv: Sequence[str] | None = None) -> int:
    """Exits 2 for a wrong call or file, 1 for a failure, and 130 if an answer was interrupted."""
    arguments = _parser().parse_args(argv)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    log = logging.getLogger("baton")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respects nohup
            signal.signal(number, _interrupt)
    try:
        arguments.run(arguments)
    except KeyboardInterrupt:
        # The cluster has been stopped. A normal exit would still wait for an abandoned download or connection.
        sys.stdout.flush()
        os._exit(0 if arguments.run is commands.serve else 130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
        return 1
    except (BatonError, TimeoutError) as error:
        print(f"baton: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError | InvalidRequestError) else 1
    return 0
