"""Measures the hand-off from the context worker to the generation worker, for 2,048 prompt tokens.

The figure is the gap between the first two output tokens, in decode steps. A hand-off that cost
nothing would make it one step.
"""

import argparse
import statistics
from dataclasses import dataclass

from benchmarks.contenders import add_repeats
from benchmarks.errors import BenchmarkError, clean_exit
from benchmarks.exact import send_together
from benchmarks.server import BATON_COMMAND, fetch_workers, running_server
from benchmarks.tables import median_and_range, print_header, print_row
from orchestrator.cli.bench.timing import RequestTiming
from orchestrator.cli.bench.workload import RequestShape

SHAPE = RequestShape(input_tokens=2048, output_tokens=32)


@dataclass(frozen=True)
class HandOff:
    """The timing of one request around its hand-off."""

    ttft_ms: float
    gap_ms: float  # from the first token to the second
    step_ms: float  # the median of the later gaps

    @property
    def steps(self) -> float:
        """The gap between the first two tokens, in decode steps."""
        return self.gap_ms / self.step_ms


def compute_hand_off(timing: RequestTiming) -> HandOff:
    if len(timing.token_times) != timing.output_tokens:
        raise BenchmarkError("some tokens shared a chunk, so their gaps are not decode steps")
    first_gap, *later_gaps = timing.gaps_s.tolist()
    return HandOff(1000 * timing.ttft_s, 1000 * first_gap, 1000 * statistics.median(later_gaps))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.handoff", description=__doc__)
    parser.add_argument(
        "--command", default=BATON_COMMAND, help="starts the cluster; `--port N` is appended"
    )
    add_repeats(parser)
    arguments = parser.parse_args()
    with clean_exit(), running_server(arguments.command) as server:
        _warm_up, *timings = (
            send_together(server.url, [SHAPE], seed)[0] for seed in range(1 + arguments.repeats)
        )
        if not any(worker["kv_bytes_received"] for worker in fetch_workers(server.url)):
            raise BenchmarkError("no KV was moved, so there was no hand-off to measure")
        hand_offs = [compute_hand_off(timing) for timing in timings]
    print_header(
        "First token, ms",
        "Token 1 to token 2, ms",
        "Decode step, ms",
        "Token 1 to token 2, in steps",
    )
    figures = ("ttft_ms", "gap_ms", "step_ms", "steps")
    print_row(
        *(
            median_and_range([getattr(hand_off, figure) for hand_off in hand_offs])
            for figure in figures
        )
    )


if __name__ == "__main__":
    main()
