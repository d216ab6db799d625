"""The entry point of the `baton` command: its list of commands, its signals and exit statuses.

Every command's module is imported to build the parser, even for `baton --help`. So those modules
import torch, Ray, numpy and fsspec only inside the functions that need them.
"""

import argparse
import logging
import os
import re
import signal
import sys
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NoReturn

from baton.credentials import redact_key
from baton.errors import AccessError, BatonError, ConfigError, InvalidRequestError
from baton.version import VERSION
from orchestrator.cli import admin, check, generate, serve
from orchestrator.cli.batch import command as batch
from orchestrator.cli.bench import command as bench
from orchestrator.cli.plan import command as plan
from orchestrator.cli.verify import command as verify

# Each module's `add_commands` adds its subparsers, whose default `run` is the function to call.
# `baton --help` lists the commands in this order.
_COMMAND_MODULES = (serve, generate, batch, check, verify, admin, bench, plan)

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SECRET_FLAG = re.compile(r"--?[\w-]*(key|token|secret|password)", re.IGNORECASE)
_FLAG_NAME = re.compile(r"--[A-Za-z][\w-]*|-[A-Za-z]")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status.

    The status is 2 for a wrong call or file, 1 for a failure, and 130 after a stop signal. A signal
    is the usual way to end `baton serve`, so there it gives 0.
    """
    arguments = _parse_arguments(argv)
    _set_up_logging()
    for number in _STOP_SIGNALS:
        is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not is_under_nohup:
            signal.signal(number, _interrupt)
    try:
        arguments.run(arguments)
    except KeyboardInterrupt:
        # The cluster has been stopped by now. A normal exit would still wait for the thread of an
        # abandoned download or connection.
        sys.stdout.flush()
        os._exit(0 if arguments.run is serve.run else 130)
    except BrokenPipeError:
        # Python flushes stdout at exit, which would fail too unless it leads somewhere else.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (BatonError, TimeoutError) as error:
        print(f"baton: {error}", file=sys.stderr)
        return 2 if isinstance(error, AccessError | ConfigError | InvalidRequestError) else 1
    return 0


def new_parser(version: str) -> argparse.ArgumentParser:
    parser = _SecretHidingParser(
        prog="baton",
        description="Serves a language model with prefill and decode on different workers.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMAND_MODULES:
        module.add_commands(subparsers)
    return parser


class _SecretHidingParser(argparse.ArgumentParser):
    """A parser whose errors take one line, and hide the value of a misplaced `--api-key`.

    Any flag whose name ends as a secret's does is treated alike, so misspellings are covered too.
    """

    _words: Sequence[str] = ()

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self._words = sys.argv[1:] if args is None else list(args)
        return super().parse_known_args(self._words, namespace)

    def error(self, message: str) -> NoReturn:
        for word, next_word in pairwise([*self._words, ""]):
            flag, _, attached_value = word.partition("=")
            value = attached_value or next_word
            if _SECRET_FLAG.fullmatch(flag) and not value.startswith("--"):
                message = redact_key(message, value)
        self.exit(2, f"{self.prog}: {message} (see `{self.prog} --help`)\n")


def _parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parses as `parse_args` does, but names unknown flags without their values.

    The value of a misspelt flag, such as `--apikey`, may be a secret.
    """
    parser = new_parser(VERSION)
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        names = [match[0] if match else "(a value)" for match in map(_FLAG_NAME.match, unknown)]
        parser.error(f"unrecognized arguments: {' '.join(names)}")
    return arguments


def _set_up_logging() -> None:
    """Sends Baton's log to stderr, and turns off the libraries' own noise and telemetry."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if not sys.stderr.isatty():  # a log file would keep every redraw of a bar
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    log = logging.getLogger("baton")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False


def _interrupt(number: int, frame: object) -> None:
    """Raises KeyboardInterrupt, and ignores later signals, which would cut the clean-up short."""
    for stop_signal in _STOP_SIGNALS:
        # SIG_IGN will not do, because processes that Ray starts later would inherit it.
        signal.signal(stop_signal, lambda *_: None)
    raise KeyboardInterrupt
