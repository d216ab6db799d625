"""The `baton` command line: its signals and exit statuses. See also arguments.py and commands.py."""

import logging
import os
import re
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence

from baton.errors import AccessError, BatonError, ConfigError, InvalidRequestError
from baton.version import VERSION
from orchestrator.cli import commands
from orchestrator.cli.arguments import new_parser

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def _interrupt(number: int, frame: object) -> None:
    for each in _STOP_SIGNALS:  # a second signal must not cut the clean-up short
        # not SIG_IGN, which processes that Ray starts later would inherit
        signal.signal(each, lambda *_: None)
    raise KeyboardInterrupt


def _parse_arguments(argv: Sequence[str] | None) -> Namespace:
    """As `parse_args`, but the error has only the names of unknown flags: the value of `--apikey` is a secret."""
    parser = new_parser(VERSION)
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        flags = [re.match(r"--[A-Za-z][\w-]*|-[A-Za-z]", word) for word in unknown]
        parser.error(
            f"unrecognized arguments: {' '.join(flag[0] if flag else '(a value)' for flag in flags)}"
        )
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    """Exits 2 for a wrong call or file, 1 for a failure, and 130 if an answer, batch or measurement was interrupted."""
    arguments = _parse_arguments(argv)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if not sys.stderr.isatty():  # a log would keep every redraw
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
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
        # or the flush at exit fails too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (BatonError, TimeoutError) as error:
        print(f"baton: {error}", file=sys.stderr)
        return 2 if isinstance(error, AccessError | ConfigError | InvalidRequestError) else 1
    return 0
