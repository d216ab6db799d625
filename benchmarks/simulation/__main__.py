"""Runs the real dispatcher, worker loop and scheduler through seeded faults, and checks them."""

import argparse
import logging
import os
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from benchmarks.errors import clean_exit
from benchmarks.simulation.run import simulate
from benchmarks.simulation.stages import Stage
from benchmarks.tables import print_header, print_row

_PROGRAM = "python -m benchmarks.simulation"
_MAX_FAILURES_SHOWN = 20


def print_coverage(seen: Counter[str]) -> None:
    """Prints how often each fault hit a request in each stage, then all the other counts."""
    # A fault is counted under its name, and under "<name>: <stage>" for each stage that it hit.
    faults = {key.partition(":")[0] for key in seen if key.partition(": ")[2] in list(Stage)}
    print_header("Fault", "Injected", *(f"Hit a request {stage}" for stage in Stage))
    rest = seen.copy()
    for fault in sorted(faults):
        keys = [fault, *(f"{fault}: {stage}" for stage in Stage)]
        print_row(fault, *(f"{rest.pop(key, 0):,}" for key in keys))
    print_header("Event", "Count")
    for key in sorted(rest):
        print_row(key, f"{rest[key]:,}")


def run_many(seeds: range, jobs: int) -> None:
    """Simulates the seeds in `jobs` processes, and exits with an error if any fails."""
    began = time.monotonic()
    seen: Counter[str] = Counter()
    num_failed = 0
    with ProcessPoolExecutor(jobs, initializer=logging.disable) as pool:
        for result in pool.map(simulate, seeds, chunksize=25):
            seen.update(result.seen)
            num_failed += result.failure is not None
            if result.failure and num_failed <= _MAX_FAILURES_SHOWN:
                last_line = result.failure.strip().splitlines()[-1]
                print(f"seed {result.seed}: {last_line}", flush=True)
    print_coverage(seen)
    print(f"\n{len(seeds):,} runs in {time.monotonic() - began:.0f} s; {num_failed:,} failed")
    if num_failed:
        sys.exit(f"Replay one with: {_PROGRAM} --seed N --trace")


def replay_seed(seed: int, is_traced: bool) -> None:
    logging.disable()
    failure = simulate(seed, print if is_traced else None).failure
    if failure:
        sys.exit(f"seed {seed}: {failure}")
    print(f"seed {seed} passed")


def main() -> None:
    parser = argparse.ArgumentParser(prog=_PROGRAM, description=__doc__)
    parser.add_argument(
        "--runs", type=int, default=10_000, help="how many seeds to run (default: %(default)s)"
    )
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument(
        "--jobs", type=int, default=os.cpu_count(), help="processes (default: one for each core)"
    )
    parser.add_argument("--seed", type=int, help="replay this one seed instead")
    parser.add_argument("--trace", action="store_true", help="with --seed: print every event")
    arguments = parser.parse_args()
    if arguments.trace and arguments.seed is None:
        parser.error("--trace needs --seed")
    if min(arguments.runs, arguments.jobs) < 1:
        parser.error("--runs and --jobs must be at least 1")
    with clean_exit():
        if arguments.seed is None:
            seeds = range(arguments.first_seed, arguments.first_seed + arguments.runs)
            run_many(seeds, arguments.jobs)
        else:
            replay_seed(arguments.seed, arguments.trace)


if __name__ == "__main__":
    main()
