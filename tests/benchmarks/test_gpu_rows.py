"""The row runner behind the GPU commands, on rows that raise, crash and hang."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.clusters import wait_for
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow


COMMAND = """
import ctypes, os, subprocess, sys, time
from functools import partial
from pathlib import Path
from benchmarks.gpu.rows import RowSpec, argument_parser, exit_if_any_failed, run_rows

def leave_a_server(name):
    server = subprocess.Popen(["sleep", "600"], start_new_session=True)
    Path(name).write_text(str(server.pid))

def crash():
    leave_a_server("crash.pid")
    ctypes.string_at(0)

def hang():
    leave_a_server("hang.pid")
    ctypes.PyDLL(None).sleep(600)  # with the GIL held, so no Python signal handler could run

def stall():
    leave_a_server("stall.pid")
    time.sleep(600)

def meet(own, other):
    Path(own).touch()
    while not Path(other).exists():
        time.sleep(0.01)

if __name__ == "__main__":
    rows = [
        RowSpec("first", os.getpid, 60, "shared"),
        RowSpec("second", os.getpid, 60, "shared"),
        RowSpec("hang", hang, 1, "shared"),
        RowSpec("third", os.getpid, 60, "shared"),
        RowSpec("raise", partial(int, "x"), 60, "shared"),
        RowSpec("fourth", os.getpid, 60, "shared"),
        RowSpec("crash", crash, 60),
        RowSpec("meet-a", partial(meet, "a", "b"), 60, parallel=True),
        RowSpec("meet-b", partial(meet, "b", "a"), 60, parallel=True),
        RowSpec("stall", stall, 600, optional=True),
    ]
    arguments = argument_parser("command", None).parse_args()
    exit_if_any_failed(run_rows("command", rows, arguments, jobs=2))
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "command.py").write_text(COMMAND)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}

    def start(*arguments):
        command = [sys.executable, "command.py", "--results", "out", *arguments]
        return subprocess.Popen(command, cwd=tmp_path, env=environment, **pipes)

    return start


def results_in(folder):
    lines = (folder / "out/command.jsonl").read_text().splitlines()
    return {result["name"]: result for result in map(json.loads, lines)}


def is_running(pid_file):
    try:
        return psutil.Process(int(pid_file.read_text())).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_row_that_raises_crashes_or_hangs_loses_only_itself(start, tmp_path):
    command = start()
    printed, _ = command.communicate()
    results = results_in(tmp_path)
    assert command.returncode == 1
    assert "3 of 9 rows" in printed
    failures = {name: row["status"] for name, row in results.items() if row["status"] != "ok"}
    assert failures == {"hang": "timed out", "raise": "failed", "crash": "crashed"}
    assert results["raise"]["error"].startswith("ValueError")

    pids = [results[name]["value"] for name in ("first", "second", "third", "fourth")]
    assert pids[0] == pids[1]
    assert len(set(pids)) == 3
    assert not is_running(tmp_path / "hang.pid")
    assert not is_running(tmp_path / "crash.pid")
    log = (tmp_path / "out/command.log").read_text()
    assert " in hang\n" in log
    assert " in crash\n" in log
    assert log.index("[raise] ValueError") < log.index("[raise] failed")


def test_results_are_written_as_they_come_and_a_stop_leaves_no_process(start, tmp_path):
    command = start("first", "stall")
    pid_file = tmp_path / "stall.pid"
    wait_for(lambda: pid_file.exists() and pid_file.read_text())
    assert list(results_in(tmp_path)) == ["first"]
    command.send_signal(signal.SIGTERM)
    command.communicate()
    assert command.returncode != 0
    assert not is_running(pid_file)


def test_rows_are_listed_and_chosen_by_name(start, tmp_path):
    assert start("--list", "f*").communicate()[0].split() == ["first", "fourth"]
    assert "no row matches fifth" in start("first", "fifth").communicate()[0]
    assert not (tmp_path / "out").exists()
    command = start("third")
    command.communicate()
    assert command.returncode == 0
    assert list(results_in(tmp_path)) == ["third"]


def test_the_budget_ends_the_running_row_and_skips_the_rest(start, tmp_path):
    process = start("--budget", "1", "meet-a", "stall")  # the first waits for a row that is not run
    printed, _ = process.communicate(timeout=60)
    results = results_in(tmp_path)
    assert results["meet-a"]["status"] == "timed out"
    assert results["stall"]["status"] == "skipped"
    assert (process.returncode, "stall (skipped)" in printed) == (1, True)
