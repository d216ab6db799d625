"""Measures the time to the first token of a 2,048-token prompt whose KV is in the host tier.

It is compared with the same prompt when it is computed, and when it is found in the KV pool.
"""

import argparse
import time
from dataclasses import replace

from baton import Client, Request, SamplingConfig
from baton.config import DEFAULT_MODEL
from benchmarks.contenders import add_repeats
from benchmarks.errors import BenchmarkError, clean_exit
from benchmarks.tables import median_and_range, print_header, print_row
from orchestrator import Cluster
from orchestrator.cli.bench.workload import RandomPrompts, RequestShape

SHAPE = RequestShape(input_tokens=2048, output_tokens=8)
POOL_TOKENS = 2048 + 16  # so that each prompt evicts the one before it
HIT_TOKENS = 2048 - 16  # the prompt's last block is always computed


def time_first_token(client: Client, request: Request, cached_tokens: int) -> tuple[float, str]:
    """Returns the milliseconds to the first token, and the whole output as a string to compare.

    It raises unless exactly `cached_tokens` of the prompt were cached.
    """
    began = time.perf_counter()
    timed = [(time.perf_counter(), response.result) for response in client.generate(request)]
    results = [result for _, result in timed if result]
    if not results[-1].usage or results[-1].usage.cached_tokens != cached_tokens:
        raise BenchmarkError(f"{cached_tokens} tokens should have been cached: {results[-1].usage}")
    return 1000 * (timed[0][0] - began), str([result.output_token_ids for result in results])


def measure(client: Client, request: Request) -> list[float]:
    """Returns the first token's milliseconds when computed, from the host, and from the pool."""
    computed = time_first_token(client, request, cached_tokens=0)
    # With another salt this is a new prompt, which evicts the first one to the host tier.
    time_first_token(client, replace(request, cache_salt="evicts"), cached_tokens=0)
    from_host = time_first_token(client, request, cached_tokens=HIT_TOKENS)
    from_pool = time_first_token(client, request, cached_tokens=HIT_TOKENS)
    runs = [computed, from_host, from_pool]
    if len({output for _, output in runs}) > 1:
        raise BenchmarkError("the output depends on the cache")
    return [ms for ms, _ in runs]


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.reuse.host_tier", description=__doc__
    )
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument(
        "--host-mb", type=int, default=512, help="for at least two prompts; default: %(default)s"
    )
    add_repeats(parser)
    arguments = parser.parse_args()
    cache = {"max_tokens": POOL_TOKENS, "host_cache_size": arguments.host_mb << 20}
    settings = {
        "model": arguments.model,
        "port": 0,
        "grpc_port": 0,
        "context_servers": {"kv_cache_config": cache},
    }
    prompts = RandomPrompts(seed=0)
    greedy = SamplingConfig(temperature=0)
    template = Request(
        max_tokens=SHAPE.output_tokens, sampling=greedy, ignore_eos=True, streaming=True
    )
    with clean_exit(), Cluster(settings) as cluster, cluster.client() as client:
        requests = [
            replace(template, input_token_ids=prompts.generate(SHAPE))
            for _ in range(1 + arguments.repeats)
        ]
        _warm_up, *rows = (measure(client, request) for request in requests)
    print_header(
        "Computed, ms", "From the host, ms", "From the pool, ms", "Computed / from the host"
    )
    print_row(
        *map(median_and_range, zip(*rows, strict=True)),
        median_and_range([row[0] / row[1] for row in rows]),
    )


if __name__ == "__main__":
    main()
