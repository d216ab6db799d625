"""Measures the peak memory of `baton batch`, for input files of several sizes.

The server is a stub that computes nothing. Each file is run twice, and the second run finds its
output already complete.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import grpc
import psutil

from baton.v1 import baton_pb2 as pb
from baton.v1.baton_pb2_grpc import BatonServicer, add_BatonServicer_to_server
from benchmarks.errors import BenchmarkError, clean_exit
from benchmarks.tables import print_header, print_row

PROMPT = "word " * 180
SAMPLE_INTERVAL_S = 0.02


class EchoServicer(BatonServicer):
    """A stub of Baton's gRPC service that replies to each OpenAI call with the call's own body."""

    def GetCluster(self, call: pb.GetClusterRequest, context: object) -> pb.ClusterStatus:
        return pb.ClusterStatus(workers=[{"name": "mixed-0"}])

    def CallOpenAi(self, call: pb.OpenAiCall, context: object) -> pb.OpenAiReply:
        return pb.OpenAiReply(status_code=200, body=call.body)


def write_input(path: Path, num_lines: int) -> None:
    with path.open("w") as file:
        for index in range(num_lines):
            call = {
                "custom_id": f"request-{index}",
                "url": "/v1/completions",
                "body": {"prompt": PROMPT},
            }
            print(json.dumps(call), file=file)


def measure_peak_rss(command: list[str]) -> int:
    """Runs the command, and returns its peak resident memory in bytes.

    The memory is polled, because the peak that the kernel reports for a child starts at its
    parent's.
    """
    peak = 0
    with psutil.Popen(command, stdin=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss)
            time.sleep(SAMPLE_INTERVAL_S)
        if process.returncode:
            raise BenchmarkError(f"baton batch exited with {process.returncode}")
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, nargs="+", default=[1000, 1_000_000], metavar="N")
    arguments = parser.parse_args()
    server = grpc.server(ThreadPoolExecutor(1))
    add_BatonServicer_to_server(EchoServicer(), server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    print_header("Lines", "Input, MB", "Peak of the run, MB", "Peak of a rerun, MB")
    for num_lines in arguments.lines:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "in.jsonl")
            write_input(source, num_lines)
            command = [sys.executable, "-m", "orchestrator", "batch", str(source)]
            command += ["-o", f"{folder}/out.jsonl", "--server", address]
            run_peak = measure_peak_rss(command)
            rerun_peak = measure_peak_rss(command)
            sizes = (source.stat().st_size, run_peak, rerun_peak)
            print_row(f"{num_lines:,}", *(f"{size / 1e6:,.0f}" for size in sizes))
    server.stop(None)


if __name__ == "__main__":
    with clean_exit():
        main()
