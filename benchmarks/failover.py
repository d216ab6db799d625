"""Measures recovery from killed and frozen workers, with 2 context and 2 generation workers.

The first part times the pause in one stream whose worker fails. The second injects many faults
under load, and counts failed requests and changed outputs. Every output is compared with that of
one mixed worker.
"""

import argparse
import asyncio
import random
import sys
import time
from collections import Counter
from dataclasses import replace
from itertools import count

from baton import AsyncClient, BatonError, Request, SamplingConfig
from baton.config import DEFAULT_MODEL
from benchmarks.contenders import add_repeats, natural, positive
from benchmarks.errors import BenchmarkError, clean_exit
from benchmarks.fault_rig import (
    FAULTS,
    RecordedStream,
    WorkerStatuses,
    inject_fault,
    serve_with_grpc,
    wait_for_workers,
    wait_until_idle,
)
from benchmarks.tables import median_and_range, print_header, print_row

LAYOUT = "--context 2 --generation 2 --set max_num_tokens=64"
TOKEN_IDS = range(10, 290)  # in every vocabulary
PAUSE_PROMPT_TOKENS = 256
PAUSE_AFTER_TOKENS = 16
MAX_WORKERS_DOWN = 2  # enough for a whole role to be gone

Case = tuple[Request, RecordedStream]  # a request, and its reference output from one mixed worker


def random_request(rng: random.Random, prompt_tokens: int) -> Request:
    """Returns a streamed request that is greedy or seeded, so that its output is repeatable."""
    sampled = SamplingConfig(
        temperature=0.9, seed=rng.randrange(1000), repetition_penalty=1.2, frequency_penalty=0.3
    )
    return Request(
        input_token_ids=rng.choices(TOKEN_IDS, k=prompt_tokens),
        max_tokens=48,
        sampling=rng.choice([SamplingConfig(temperature=0), sampled]),
        stop=rng.choice([[], ["the end", ", and"]]),
        ignore_eos=True,
        streaming=True,
    )


async def record_references(address: str, requests: list[Request]) -> list[Case]:
    """Runs the requests one at a time, and pairs each with its output."""
    async with AsyncClient(address) as client:
        return [(request, await RecordedStream().run(client, request)) for request in requests]


def has_same_output(stream: RecordedStream, reference: RecordedStream) -> bool:
    return (stream.token_ids, stream.text) == (reference.token_ids, reference.text)


async def time_pause(client: AsyncClient, case: Case, fault: str, salt: str) -> tuple[float, float]:
    """Injects a fault into the worker of a running stream, and returns two times in seconds.

    The first is the stream's longest pause. The second is the time to prefill the same tokens as a
    new prompt, which recovery has to do too.
    """
    request, reference = case
    known_token_ids = (request.input_token_ids or []) + reference.token_ids[:PAUSE_AFTER_TOKENS]
    await wait_until_idle(client)
    cold = await RecordedStream().run(
        client, Request(input_token_ids=known_token_ids, max_tokens=1, cache_salt=f"{salt} cold")
    )
    stream = RecordedStream()
    streaming = asyncio.create_task(stream.run(client, replace(request, cache_salt=salt)))
    workers = await wait_for_workers(
        client, lambda _: len(stream.times) >= PAUSE_AFTER_TOKENS, "the stream has begun"
    )
    busy = [worker for worker in workers if worker["requests"]]
    if len(busy) != 1:
        raise BenchmarkError("the stream ended before the fault was injected: use a slower model")
    inject_fault(busy[0], fault)
    if not has_same_output(await streaming, reference):
        raise BenchmarkError(f"a {fault} changed the output")
    return stream.longest_gap_s, cold.times[0] - cold.sent_at


async def measure_pauses(address: str, case: Case, repeats: int) -> None:
    async with AsyncClient(address) as client:
        print_header("Fault", "Pause, s", "Recompute, s")
        for fault in FAULTS:
            runs = [
                await time_pause(client, case, fault, f"{fault} {repeat}")
                for repeat in range(repeats)
            ]
            columns = zip(*runs, strict=True)
            print_row(fault, *(median_and_range(column, digits=2) for column in columns))


async def inject_faults(
    client: AsyncClient, num_faults: int, rng: random.Random, counts: Counter[str]
) -> None:
    """Kills or freezes random workers, adds to `counts`, and waits until all are back."""
    failed_pids: set[int] = set()

    def healthy(workers: WorkerStatuses) -> WorkerStatuses:
        return [
            worker
            for worker in workers
            if worker["state"] == "ready" and worker["pid"] not in failed_pids
        ]

    def can_lose_another(workers: WorkerStatuses) -> bool:
        return len(workers) - len(healthy(workers)) < MAX_WORKERS_DOWN

    for number in range(num_faults):
        await wait_for_workers(client, can_lose_another, "a worker is back")
        await asyncio.sleep(rng.uniform(0, 2))
        workers = (await client.status())["workers"]
        victim = rng.choice(healthy(workers))
        fault = rng.choice(["kill", "kill", "freeze"])
        inject_fault(victim, fault)
        failed_pids.add(victim["pid"])
        counts[f"{fault}s"] += 1
        counts["requests on failed workers"] += victim["requests"]
        counts["times a role was gone"] += all(
            worker["role"] != victim["role"] for worker in healthy(workers)
        )
        print(
            f"{number + 1}: {fault} {victim['name']}, with {victim['requests']} requests",
            file=sys.stderr,
        )
    await wait_for_workers(
        client, lambda workers: healthy(workers) == workers, "every worker is back"
    )


async def measure_under_load(
    address: str, cases: list[Case], arguments: argparse.Namespace
) -> bool:
    """Injects faults while streams run, prints the counts, and returns whether the cluster passed.

    It passes if no request failed, no output changed, and each fault led to exactly one
    replacement.
    """
    rng = random.Random(arguments.seed)
    salts = count()
    began_at = time.monotonic()
    counts = Counter({"failed requests": 0, "changed outputs": 0})

    async def send_until_done(client: AsyncClient) -> None:
        while not injecting.done():
            request, reference = rng.choice(cases)
            counts["requests"] += 1
            # Each request has its own salt, so that its prompt is computed and its KV transferred.
            request = replace(request, cache_salt=str(next(salts)))
            try:
                stream = await RecordedStream().run(client, request)
                counts["changed outputs"] += not has_same_output(stream, reference)
            except BatonError as error:
                counts["failed requests"] += 1
                print(error, file=sys.stderr)

    async with AsyncClient(address) as client:
        restarts_before = sum(worker["restarts"] for worker in await wait_until_idle(client))
        injecting = asyncio.create_task(inject_faults(client, arguments.faults, rng, counts))
        await asyncio.gather(
            injecting, *(send_until_done(client) for _ in range(arguments.streams))
        )
        ended_at = time.monotonic()
        workers = await wait_until_idle(client)
    counts["replacements"] = sum(worker["restarts"] for worker in workers) - restarts_before
    print_header("Under load", "Count")
    for name, number in counts.items():
        print_row(name, f"{number:,}")
    print(
        f"\nThat took {ended_at - began_at:.0f} s. "
        f"No block was in use {time.monotonic() - ended_at:.1f} s later."
    )
    return (
        not (counts["failed requests"] or counts["changed outputs"])
        and counts["replacements"] == arguments.faults
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.failover", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--only", choices=["pauses", "load"])
    parser.add_argument(
        "--faults", type=positive, default=50, metavar="N", help="under load (default: %(default)s)"
    )
    parser.add_argument(
        "--streams", type=positive, default=6, metavar="N", help="of load (default: %(default)s)"
    )
    parser.add_argument("--seed", type=natural, default=0)
    add_repeats(parser)
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    requests = [replace(random_request(rng, PAUSE_PROMPT_TOKENS), stop=[])]
    requests += [random_request(rng, rng.randint(1, 200)) for _ in range(11)]
    with clean_exit():
        with serve_with_grpc(arguments.model, "--mixed 1") as (_, address):
            cases = asyncio.run(record_references(address, requests))
        with serve_with_grpc(arguments.model, LAYOUT) as (_, address):
            if arguments.only != "load":
                asyncio.run(measure_pauses(address, cases[0], arguments.repeats))
            if arguments.only != "pauses":
                passed = asyncio.run(measure_under_load(address, cases, arguments))
                if not passed:
                    raise BenchmarkError(
                        "a request failed, an output changed, or a worker died with no fault"
                    )


if __name__ == "__main__":
    main()
