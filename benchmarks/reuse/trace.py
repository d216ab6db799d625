"""Measures each router's prefix-cache hit rate on a Mooncake trace.

The trace is replayed through real workers with a tiny random model, with ample KV pools and with
pools a tenth of that size.
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from baton import AsyncClient, Request, Result, SamplingConfig
from benchmarks.contenders import positive
from benchmarks.errors import BenchmarkError, clean_exit
from benchmarks.tables import print_header, print_row
from orchestrator import Cluster
from orchestrator.cli.bench.traces import MOONCAKE_TOKENS_PER_ID, read_trace
from orchestrator.cli.bench.workload import (
    TOKEN_IDS,
    RandomPrompts,
    RequestShape,
    count_reusable_tokens,
)

TOKENS_PER_BLOCK = 16
CONTEXT_WORKERS = 4
GENERATION_WORKERS = 4
MODEL = {
    "model_type": "llama",
    "vocab_size": TOKEN_IDS.stop,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 8192,
    "dtype": "bfloat16",
}


@dataclass(frozen=True)
class TraceResult:
    """What one replay of the trace gave."""

    outputs: list[list[int]]
    cached_tokens: int
    computed_tokens: list[int]  # by each context worker
    first_token_ms: list[float]
    moved_bytes: int


async def send_all(
    address: str, requests: Sequence[Request], due_s: Sequence[float]
) -> list[Result]:
    """Sends each request at its time in `due_s`, and returns the results in order."""

    async def send(request: Request) -> Result:
        [response] = [response async for response in client.generate(request)]
        assert response.result
        return response.result

    began = time.monotonic()
    tasks = []
    async with AsyncClient(address) as client:
        for request, due in zip(requests, due_s, strict=True):
            await asyncio.sleep(began + due - time.monotonic())
            tasks.append(asyncio.create_task(send(request)))
        return await asyncio.gather(*tasks)


def replay_trace(
    model: str, router: str, pool_tokens: int, requests: Sequence[Request], due_s: Sequence[float]
) -> TraceResult:
    """Runs the requests on a new cluster, and checks `cached_tokens` against workers' counts."""
    settings = {
        "model": model,
        "load_format": "dummy",
        "port": 0,
        "grpc_port": 0,
        "router": {"type": router},
    }
    pools = {
        "kv_cache_config": {"max_tokens": pool_tokens},
        "context_servers": {"num_instances": CONTEXT_WORKERS},
        "generation_servers": {"num_instances": GENERATION_WORKERS},
    }
    with Cluster(settings | pools) as cluster, cluster.client() as client:
        results = asyncio.run(send_all(cluster.grpc_address, requests, due_s))
        workers = client.status()["workers"]
    usages = [result.usage for result in results if result.usage]
    missed = sum(usage.prompt_tokens - usage.cached_tokens for usage in usages)
    computed = sum(worker["prefill_tokens"] for worker in workers)
    if missed != computed:
        raise BenchmarkError(
            f"cached_tokens leave {missed} tokens to compute, and the workers computed {computed}"
        )
    return TraceResult(
        outputs=[result.output_token_ids[0] for result in results],
        cached_tokens=sum(usage.cached_tokens for usage in usages),
        computed_tokens=[
            worker["prefill_tokens"] for worker in workers if worker["role"] == "context"
        ],
        first_token_ms=[result.timings.first_token_ms or 0 for result in results if result.timings],
        moved_bytes=sum(usage.kv_bytes_moved for usage in usages),
    )


def build_requests(shapes: Sequence[RequestShape]) -> list[Request]:
    prompts = RandomPrompts(seed=0)
    sampling = SamplingConfig(temperature=1, seed=0)
    return [
        Request(
            input_token_ids=prompts.generate(shape),
            max_tokens=shape.output_tokens,
            sampling=sampling,
            return_timings=True,
        )
        for shape in shapes
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reuse.trace", description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument(
        "--limit", type=positive, help="the number of requests to replay, from the first"
    )
    parser.add_argument(
        "--speed-up",
        type=positive,
        default=30,
        help="how much faster than the trace's clock; default: %(default)s",
    )
    parser.add_argument("--routers", nargs="+", default=["kv_cache_aware", "round_robin"])
    arguments = parser.parse_args()
    with clean_exit(), tempfile.TemporaryDirectory() as model:
        Path(model, "config.json").write_text(json.dumps(MODEL))
        trace = read_trace(arguments.trace, timed=True, limit=arguments.limit)
        shapes = [shape.shrink(MOONCAKE_TOKENS_PER_ID / TOKENS_PER_BLOCK) for shape in trace]
        total = sum(shape.input_tokens for shape in shapes)
        reusable = count_reusable_tokens(shapes)
        if not reusable:
            raise BenchmarkError(f"no two prompts of {arguments.trace} have hash_ids in common")
        requests = build_requests(shapes)
        due_s = [shape.arrival_s / arguments.speed_up for shape in shapes]
        longest = (
            max(shape.input_tokens + shape.output_tokens for shape in shapes) + TOKENS_PER_BLOCK
        )
        # An ample pool has a context worker's share of the distinct tokens, and a third more.
        ample = (total - reusable) * 4 // 3 // CONTEXT_WORKERS
        print(
            f"{len(shapes):,} requests with {total:,} prompt tokens, "
            f"of which {reusable / total:.1%} are reusable."
        )
        print_header(
            "Pool, tokens",
            "Router",
            "Hits, of reusable",
            "Busiest / mean",
            "KV moved, MB",
            "First token, ms",
        )
        first = None
        pool_sizes = (max(ample, longest), max(ample // 10, longest))
        for pool_tokens, router in product(pool_sizes, arguments.routers):
            run = replay_trace(model, router, pool_tokens, requests, due_s)
            first = first or run
            if run.outputs != first.outputs:
                raise BenchmarkError(
                    f"the outputs differ with {router} and {pool_tokens} tokens a pool"
                )
            print_row(
                f"{pool_tokens:,}",
                f"`{router}`",
                f"{run.cached_tokens / reusable:.1%}",
                f"{max(run.computed_tokens) / statistics.mean(run.computed_tokens):.2f}",
                f"{run.moved_bytes / 1e6:.0f}",
                f"{statistics.median(run.first_token_ms):.0f}",
            )
        print(
            "\nThe outputs were identical, and cached_tokens agreed with what the workers computed."
        )


if __name__ == "__main__":
    main()
