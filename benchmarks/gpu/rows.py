"""Runs *rows*, which are named jobs, in child processes, so that a crash or hang loses only one.

A command builds its rows and hands them over:

    arguments = argument_parser("benchmarks.gpu.tune", __doc__).parse_args()
    results = run_rows("tune", [RowSpec("matmul", partial(sweep, 4096), limit_s=60)], arguments)
    exit_if_any_failed(results)

Each result is appended to `tune.jsonl` in the results folder as it comes. What the rows print
goes to the terminal and to `tune.log`.
"""

import argparse
import faulthandler
import json
import multiprocessing
import os
import secrets
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import groupby
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

import psutil

Status = Literal["ok", "failed", "crashed", "timed out", "skipped"]

_BUDGET_S = 345  # with the imports before and the report after, under six minutes
_MARK_VARIABLE = "BATON_ROW_PROCESS"  # a child's descendants inherit it, so they can be found
_POLL_S = 0.1
_STACK_DUMP_S = 0.3
_EXIT_S = 10
_END_OF_ROW = "\0\n"  # the child prints it, so that a row's lines are logged before its result


@dataclass(frozen=True)
class RowSpec:
    """A row: one named job, with its time limit.

    `run` is pickled, so it is a module's function or a `partial` of one. It returns something that
    JSON can hold, and raises to fail. `limit_s` includes the start of a process, if it needs one.

    Neighbouring rows with the same `process` share one, and so whatever they cache, until one of
    them fails: a CUDA error spoils its process for good. Neighbouring `parallel` rows may run at
    the same time. An `optional` row runs only when the command line names it.
    """

    name: str
    run: Callable[[], Any]
    limit_s: float
    process: str | None = None
    parallel: bool = False
    optional: bool = False


@dataclass(frozen=True)
class RowResult:
    """A line of the results file. `value` is what the row returned."""

    name: str
    status: Status
    seconds: float
    value: Any = None
    error: str | None = None


def argument_parser(module: str, description: str | None) -> argparse.ArgumentParser:
    """Returns a parser of the options that `run_rows` reads. A command may add its own."""
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=description)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="a name, or a pattern with *")
    parser.add_argument("--list", action="store_true", help="prints the rows' names, and runs none")
    parser.add_argument(
        "--results",
        type=Path,
        default=Path("build/gpu"),
        metavar="FOLDER",
        help="default: %(default)s",
    )
    parser.add_argument(
        "--budget",
        type=float,
        default=_BUDGET_S,
        metavar="SECONDS",
        help="after so long a running row is ended, and the rest are skipped; default: %(default)s",
    )
    return parser


def select_rows(rows: Sequence[RowSpec], arguments: argparse.Namespace) -> list[RowSpec]:
    """Returns the rows that the command line names, in their own order. A `--list` exits."""
    for pattern in arguments.rows:
        if not any(fnmatchcase(row.name, pattern) for row in rows):
            sys.exit(f"no row matches {pattern}. The rows: {' '.join(row.name for row in rows)}")
    patterns = arguments.rows or ["*"]
    selected = [row for row in rows if any(fnmatchcase(row.name, pattern) for pattern in patterns)]
    if arguments.list:
        for row in selected:
            print(f"{row.name} (only when named)" if row.optional else row.name)
        sys.exit(0)
    return [row for row in selected if arguments.rows or not row.optional]


def run_rows(
    command: str, rows: Sequence[RowSpec], arguments: argparse.Namespace, jobs: int = 1
) -> list[RowResult]:
    """Runs the selected rows in order, up to `jobs` of the parallel ones at a time."""
    selected = select_rows(rows, arguments)
    output = _ResultWriter(arguments.results, command)
    stopping = threading.Event()
    run_group = partial(
        _run_group, output=output, stopping=stopping, deadline=time.monotonic() + arguments.budget
    )
    results: list[RowResult] = []
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for parallel, stage in groupby(selected, key=lambda row: row.parallel):
            groups = [list(group) for _, group in groupby(stage, lambda row: row.process or row)]
            with ThreadPoolExecutor(jobs if parallel else 1) as pool:
                try:
                    for done in pool.map(run_group, groups):
                        results += done
                except BaseException:
                    stopping.set()
                    raise
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    return results


def exit_if_any_failed(results: Sequence[RowResult]) -> None:
    failed = [f"{result.name} ({result.status})" for result in results if result.status != "ok"]
    if failed:
        sys.exit(f"{len(failed)} of {len(results)} rows did not finish well: {', '.join(failed)}")


class _ResultWriter:
    """The writer of the results file and the log. It appends, so earlier runs are kept."""

    def __init__(self, folder: Path, command: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._results_path = folder / f"{command}.jsonl"
        self._log_path = folder / f"{command}.log"
        self._lock = threading.Lock()

    def log(self, row_name: str, text: str) -> None:
        line = f"[{row_name}] {text}"
        with self._lock, self._log_path.open("a") as log:
            print(line, file=log)
            print(line, flush=True)

    def record(self, result: RowResult) -> None:
        with self._lock, self._results_path.open("a") as results:
            print(json.dumps(asdict(result)), file=results)
        summary = f"{result.status} after {result.seconds:.0f} s"
        self.log(result.name, f"{summary}: {result.error}" if result.error else summary)


def _run_group(
    rows: list[RowSpec], output: _ResultWriter, stopping: threading.Event, deadline: float
) -> list[RowResult]:
    """Runs rows that share a process, and starts a new process after a row fails."""
    results: list[RowResult] = []
    while len(results) < len(rows) and not stopping.is_set():
        if time.monotonic() > deadline:
            skipped = RowResult(rows[len(results)].name, "skipped", 0, error="the budget is spent")
            results.append(skipped)
            output.record(skipped)
            continue
        process = _RowProcess(rows[len(results)].name, output)
        try:
            for row in rows[len(results) :]:
                limit_s = min(row.limit_s, deadline - time.monotonic())
                result = process.run(replace(row, limit_s=limit_s), stopping)
                output.record(result)
                results.append(result)
                if result.status != "ok":
                    break
        finally:
            process.kill()
    return results


class _RowProcess:
    """A child process that runs the rows it is sent, one at a time."""

    def __init__(self, first_row_name: str, output: _ResultWriter) -> None:
        context = multiprocessing.get_context("spawn")
        self._row_name = first_row_name
        self._mark = secrets.token_hex(8)
        self._connection, child_connection = context.Pipe()
        printed, child_printed = context.Pipe(duplex=False)
        self._process = context.Process(
            target=_serve_rows, args=(child_connection, child_printed, self._mark)
        )
        self._process.start()
        child_connection.close()
        child_printed.close()
        self._row_is_logged = threading.Event()
        self._logger = threading.Thread(target=self._log, args=(printed, output), daemon=True)
        self._logger.start()

    def run(self, row: RowSpec, stopping: threading.Event) -> RowResult:
        """Runs a row until it returns, its process dies, its time is up or `stopping` is set."""
        self._row_name = row.name
        self._row_is_logged.clear()
        started = time.monotonic()

        def result(status: Status, value: Any = None, error: str | None = None) -> RowResult:
            return RowResult(row.name, status, round(time.monotonic() - started, 1), value, error)

        with suppress(EOFError, OSError):
            self._connection.send(row.run)
            # A forked descendant can hold the pipe open after the process has died.
            while self._process.is_alive():
                if self._connection.poll(_POLL_S):
                    reply = json.loads(self._connection.recv())
                    self._row_is_logged.wait(_EXIT_S)
                    return result(*reply)
                if stopping.is_set():
                    return result("failed", error="interrupted")
                if time.monotonic() - started > row.limit_s:
                    self._dump_stacks()
                    return result("timed out", error=f"its limit is {row.limit_s:.0f} s")
        self._process.join(_EXIT_S)
        return result("crashed", error=f"its process ended with status {self._process.exitcode}")

    def kill(self) -> None:
        """Kills the process group, and the descendants that left it, as a server and Ray do."""
        assert self._process.pid
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()  # in case it has not made its group yet
        self._process.join(_EXIT_S)
        deadline = time.monotonic() + _EXIT_S
        while (descendants := self._marked_processes()) and time.monotonic() < deadline:
            for descendant in descendants:
                with suppress(psutil.NoSuchProcess):
                    descendant.kill()
            time.sleep(_POLL_S)
        self._logger.join(_EXIT_S)
        self._connection.close()

    def _marked_processes(self) -> list[psutil.Process]:
        """Returns the child's descendants, by the mark in their environment."""
        marked = []
        for pid in psutil.pids():
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                if process.environ().get(_MARK_VARIABLE) == self._mark:
                    marked.append(process)
        return marked

    def _dump_stacks(self) -> None:
        """Makes the child's faulthandler print its stacks to the log."""
        assert self._process.pid
        os.kill(self._process.pid, signal.SIGUSR1)
        time.sleep(_STACK_DUMP_S)

    def _log(self, printed: Connection, output: _ResultWriter) -> None:
        """Copies what the child prints to the log, under the current row's name."""
        with printed, open(printed.fileno(), errors="replace", closefd=False) as lines:
            for line in lines:
                if text := line.removesuffix(_END_OF_ROW):
                    output.log(self._row_name, text.rstrip("\n"))
                if text != line:
                    self._row_is_logged.set()


def _serve_rows(connection: Connection, printed: Connection, mark: str) -> None:
    """Runs each row that arrives, and sends its result back. This is the child's main loop."""
    os.setsid()
    # Ray's processes overwrite their environment with their titles, unless SPT_NOENV is set.
    os.environ.update({_MARK_VARIABLE: mark, "SPT_NOENV": "1", "PYTHONUNBUFFERED": "1"})
    for descriptor in (1, 2):
        os.dup2(printed.fileno(), descriptor)
    sys.stdout = open(1, "w", buffering=1, closefd=False)  # noqa: SIM115
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    while connection.poll(None):
        try:
            reply = json.dumps(["ok", connection.recv()()])
        except Exception as error:
            traceback.print_exc()
            reply = json.dumps(["failed", None, f"{type(error).__name__}: {error}"])
        print(end=_END_OF_ROW, flush=True)
        connection.send(reply)
