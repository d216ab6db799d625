"""Measures what int8 weights and an FP8 KV cache cost in perplexity, and what they save.

The savings are in a worker's resident memory and in the KV bytes transferred, on a cluster with a
context and a generation worker.
"""

import argparse
import math
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import psutil

from baton import OutputConfig, Request, load_config
from baton.config import DEFAULT_MODEL
from benchmarks.contenders import positive
from benchmarks.errors import BenchmarkError, clean_exit
from benchmarks.parallel.memory import save_empty_model
from benchmarks.tables import print_header, print_row
from orchestrator import Cluster
from orchestrator.hub.model_source import ModelSource
from orchestrator.model.files import ModelFiles

_VARIANTS: dict[str, dict[str, Any]] = {
    "As published": {},
    "int8 weights": {"quantization": "int8"},
    "FP8 KV": {"kv_cache_config": {"dtype": "fp8"}},
    "Both": {"quantization": "int8", "kv_cache_config": {"dtype": "fp8"}},
}


class VariantResult(NamedTuple):
    """What was measured with one choice of quantisation."""

    perplexity: float
    resident_bytes: int  # of a worker that has not yet served
    kv_bytes_moved: int


def measure(settings: dict[str, Any], passages: list[list[int]]) -> VariantResult:
    """Starts a cluster with the settings, and scores the passages on it one at a time."""
    output = OutputConfig(prompt_log_probs=0)
    requests = [
        Request(input_token_ids=passage, max_tokens=2, ignore_eos=True, output=output)
        for passage in passages
    ]
    with (
        Cluster({"port": 0, "grpc_port": 0, "device": "cpu"} | settings) as cluster,
        cluster.client() as client,
    ):
        resident = psutil.Process(client.status()["workers"][0]["pid"]).memory_info().rss
        results = [
            response.result
            for request in requests
            for response in client.generate(request)
            if response.result
        ]
    log_probs = [token.log_prob for result in results for token in result.prompt_log_probs]
    moved = sum(result.usage.kv_bytes_moved for result in results if result.usage)
    return VariantResult(math.exp(-fmean(log_probs)), resident, moved)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.eight_bits", description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument(
        "--passages", type=positive, default=16, help="default: %(default)s, spread over the text"
    )
    parser.add_argument(
        "--tokens", type=positive, default=512, help="in each passage; default: %(default)s"
    )
    arguments = parser.parse_args()
    with clean_exit(), tempfile.TemporaryDirectory() as empty_folder:
        model = ModelFiles(ModelSource(load_config({"model": arguments.model})))
        assert model.tokenizer
        text = arguments.text.read_text(encoding="utf-8-sig")
        token_ids = model.tokenizer.backend.encode(text).ids
        stride = len(token_ids) // arguments.passages
        if stride < arguments.tokens:
            raise BenchmarkError(f"{arguments.text} has only {len(token_ids)} tokens")
        passages = [
            token_ids[index * stride :][: arguments.tokens] for index in range(arguments.passages)
        ]
        save_empty_model(model.folder, Path(empty_folder), num_layers=1)
        print_header(
            "Variant",
            "Perplexity",
            "Rise",
            "Memory over an empty worker",
            "Share",
            "KV moved",
            "Share",
        )
        baseline = None
        for name, settings in _VARIANTS.items():
            empty_settings = {"model": empty_folder, "load_format": "dummy"} | settings
            # The first start may compile kernels, which takes memory, so it is not counted.
            measure(empty_settings, [[0, 1]])
            empty_worker = measure(empty_settings, [[0, 1]])
            result = measure({"model": arguments.model} | settings, passages)
            result = result._replace(
                resident_bytes=result.resident_bytes - empty_worker.resident_bytes
            )
            baseline = baseline or result
            quality = (
                f"{result.perplexity:.3f}",
                f"{result.perplexity / baseline.perplexity - 1:+.2%}",
            )
            memory = (
                f"{result.resident_bytes / 1e6:.0f} MB",
                f"{result.resident_bytes / baseline.resident_bytes:.1%}",
            )
            moved = (
                f"{result.kv_bytes_moved / 1e6:.0f} MB",
                f"{result.kv_bytes_moved / baseline.kv_bytes_moved:.1%}",
            )
            print_row(name, *quality, *memory, *moved)


if __name__ == "__main__":
    main()
