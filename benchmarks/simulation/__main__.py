"""Runs the real dispatcher, roles, scheduler and block pool through seeded faults, and checks what they do."""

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
_FAILURES_SHOWN = 20


def print_coverage(seen: Counter[str]) -> None:
    faults = sorted(
        {key.partition(":")[0] for key in seen if key.partition(": ")[2] in list(Stage)}
    )
    print_header("Fault", "Injected", *(f"Hit a request {stage}" for stage in Stage))
    rest = seen.copy()
    for fault in faults:
        print_row(
            fault,
            *(
                f"{rest.pop(key, 0):,}"
                for key in (fault, *(f"{fault}: {stage}" for stage in Stage))
            ),
        )
    print_header("Event", "Count")
    for key in sorted(rest):
        print_row(key, f"{rest[key]:,}")


def run_many(seeds: range, jobs: int) -> None:
    began = time.monotonic()
    seen: Counter[str] = Counter()
    num_failed = 0
    with ProcessPoolExecutor(jobs, initializer=logging.disable) as pool:
        for outcome in pool.map(simulate, seeds, chunksize=25):
            seen.update(outcome.seen)
            num_failed += outcome.failure is not None
            if outcome.failure and num_failed <= _FAILURES_SHOWN:
                print(
                    f"seed {outcome.seed}: {outcome.failure.strip().splitlines()[-1]}", flush=True
                )
    print_coverage(seen)
    print(f"\n{len(seeds):,} runs in {time.monotonic() - began:.0f} s; {num_failed:,} failed")
    if num_failed:
        sys.exit(f"Replay one with: {_PROGRAM} --seed N --trace")


def replay(seed: int, is_traced: bool) -> None:
    logging.disable()
    if failure := simulate(seed, print if is_traced else None).failure:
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
            run_many(
                range(arguments.first_seed, arguments.first_seed + arguments.runs), arguments.jobs
            )
        else:
            replay(arguments.seed, arguments.trace)


if __name__ == "__main__":
    main()
