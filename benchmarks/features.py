"""Measures what guided decoding costs a token, and how many KV blocks `n=8` and 8 beams take."""

import argparse
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from baton import Client, GuidedDecoding, Request, SamplingConfig
from baton.config import DEFAULT_MODEL
from benchmarks.contenders import add_repeats
from benchmarks.errors import BenchmarkError, clean_exit
from benchmarks.tables import median_and_range, print_header, print_row
from orchestrator import Cluster

GUIDED_TOKENS = 96
ITEM_SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "leg": {"enum": ["first", "last"]},
    },
    "required": ["name", "age", "leg"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": ITEM_SCHEMA, "minItems": 50}  # so no output ends early


def time_per_token(client: Client, request: Request, num_streams: int) -> float:
    """Runs the request in several streams at once, and returns their median seconds a token.

    Each stream is timed from its first token to its last.
    """

    def time_stream(seed: int) -> float:
        responses = client.generate(
            replace(request, sampling=SamplingConfig(temperature=0.7, seed=seed))
        )
        times = [time.perf_counter() for _ in responses]
        if len(times) != GUIDED_TOKENS:
            raise BenchmarkError(f"a stream had {len(times)} responses for {GUIDED_TOKENS} tokens")
        return (times[-1] - times[0]) / (len(times) - 1)

    with ThreadPoolExecutor(num_streams) as pool:
        return statistics.median(pool.map(time_stream, range(num_streams)))


def compare_guided_decoding(client: Client, repeats: int) -> None:
    messages = [
        {
            "role": "user",
            "content": "List the runners of a relay race as JSON, with name, age and leg.",
        }
    ]
    request = Request(messages=messages, max_tokens=GUIDED_TOKENS, streaming=True)
    sides = (
        replace(request, ignore_eos=True),
        replace(request, guided_decoding=GuidedDecoding(json_schema=SCHEMA)),
    )
    print_header("Streams", "Plain, ms a token", "Guided, ms a token", "Ratio")
    for num_streams in (1, 16):
        measure = partial(time_per_token, client, num_streams=num_streams)
        _warm_up, *pairs = ([1000 * measure(side) for side in sides] for _ in range(1 + repeats))
        plain, guided = zip(*pairs, strict=True)
        ratios = [with_grammar / without for without, with_grammar in pairs]
        print_row(
            str(num_streams),
            median_and_range(plain),
            median_and_range(guided),
            median_and_range(ratios, digits=3),
        )


def measure_peak_blocks(client: Client, sampling: SamplingConfig, seed: int) -> tuple[int, int]:
    """Returns the most KV blocks that one request used, and the KV bytes that it transferred.

    The blocks are the generation worker's, read after each response.
    """
    prompt = random.Random(seed).choices(range(100, 1000), k=1024)
    request = Request(
        input_token_ids=prompt, max_tokens=32, sampling=sampling, ignore_eos=True, streaming=True
    )
    peak = 0
    moved = 0
    for response in client.generate(request):
        peak = max(peak, client.status()["workers"][-1]["kv_blocks"]["in_use"])
        if response.result and response.result.usage:
            moved = response.result.usage.kv_bytes_moved
    return peak, moved


def compare_blocks(client: Client) -> None:
    sides = {
        "`n=1`": SamplingConfig(),
        "`n=8`": SamplingConfig(num_return_sequences=8),
        "8 beams": SamplingConfig(beam_width=8),
    }
    figures = {
        name: measure_peak_blocks(client, sampling, seed)
        for seed, (name, sampling) in enumerate(sides.items())
    }
    print_header("1,024 tokens in, 32 out", "Most blocks in use", "Ratio", "KV moved, MB")
    baseline_blocks, _ = figures["`n=1`"]
    for name, (blocks, moved) in figures.items():
        print_row(name, str(blocks), f"{blocks / baseline_blocks:.2f}", f"{moved / 1e6:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    add_repeats(parser)
    arguments = parser.parse_args()
    settings = {"model": arguments.model, "port": 0, "grpc_port": 0}
    with clean_exit(), Cluster(settings) as cluster, cluster.client() as client:
        compare_guided_decoding(client, arguments.repeats)
        compare_blocks(client)


if __name__ == "__main__":
    main()
