"""Measures what LoRA costs in throughput, when every stream has an adapter of its own.

The baseline is the same number of streams on the base model.
"""

import argparse
import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from baton import Adapter, Client, Request, SamplingConfig, load_config
from baton.config import DEFAULT_MODEL
from benchmarks.contenders import add_repeats, positive
from benchmarks.errors import BenchmarkError, clean_exit
from benchmarks.random_lora import random_lora, save_lora_files
from benchmarks.tables import median_and_range, print_header, print_row
from orchestrator import Cluster
from orchestrator.hub.model_source import ModelSource
from orchestrator.model.files import ModelFiles

LENGTHS = [(16, 128), (128, 64), (512, 1)]  # prompt tokens and output tokens
_GREEDY = Request(sampling=SamplingConfig(temperature=0), ignore_eos=True)


def measure_throughput(client: Client, requests: list[Request]) -> float:
    """Runs the requests together, and returns their prompt and output tokens a second."""
    began = time.perf_counter()
    usages = [
        response.result.usage
        for [response] in client.run(requests).values()
        if response.result and response.result.usage
    ]
    seconds = time.perf_counter() - began
    reported = [(usage.cached_tokens, usage.output_tokens) for usage in usages]
    expected = [(0, request.max_tokens) for request in requests]
    if reported != expected:
        raise BenchmarkError("a prompt was cached, or an output ended early")
    return sum(usage.prompt_tokens + usage.output_tokens for usage in usages) / seconds


def compare(client: Client, num_streams: int, repeats: int) -> None:
    """Prints a row for each of LENGTHS, with the throughput without adapters and with them."""
    rng = random.Random(0)
    sides = ([None] * num_streams, [Adapter(task_id=index) for index in range(num_streams)])
    print_header("Tokens in, out", "Base, tokens/s", "Adapters, tokens/s", "Ratio")
    for length, max_tokens in LENGTHS:
        rates: list[list[float]] = [[], []]
        for repeat in range(1 + repeats):
            for side in (repeat % 2, 1 - repeat % 2):  # the sides take turns to go first
                prompts = {
                    index: rng.choices(range(100, 1000), k=length) for index in range(num_streams)
                }
                requests = [
                    replace(
                        _GREEDY,
                        input_token_ids=prompts[index],
                        max_tokens=max_tokens,
                        adapter=adapter,
                    )
                    for index, adapter in enumerate(sides[side])
                ]
                rates[side].append(measure_throughput(client, requests))
        base, adapted = (side_rates[1:] for side_rates in rates)  # the first round warms up
        ratios = [with_lora / without for without, with_lora in zip(base, adapted, strict=True)]
        print_row(
            f"{length}, {max_tokens}",
            median_and_range(base),
            median_and_range(adapted),
            median_and_range(ratios, 2),
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.adapters", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument(
        "--adapters", type=positive, default=8, metavar="N", help="default: %(default)s"
    )
    parser.add_argument(
        "--rank", type=positive, default=16, metavar="R", help="default: %(default)s"
    )
    parser.add_argument(
        "--split", action="store_true", help="a context and a generation worker, not a mixed one"
    )
    add_repeats(parser)
    arguments = parser.parse_args()
    settings: dict[str, object] = {"model": arguments.model, "port": 0, "grpc_port": 0}
    if not arguments.split:
        settings["mixed_servers"] = {}
    settings["lora_config"] = {"max_loras": arguments.adapters, "max_lora_rank": arguments.rank}
    with clean_exit(), Cluster(settings) as cluster, cluster.client() as client:
        spec = ModelFiles(ModelSource(load_config(settings))).spec
        for index in range(arguments.adapters):
            with tempfile.TemporaryDirectory() as folder:
                config, weights = random_lora(spec, arguments.rank, seed=index)
                client.load_adapter(index, save_lora_files(Path(folder), config, weights))
        compare(client, arguments.adapters, arguments.repeats)


if __name__ == "__main__":
    main()
