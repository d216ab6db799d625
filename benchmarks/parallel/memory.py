"""Measures each rank's peak resident memory, less that of a worker with almost no weights."""

import argparse
import json
import re
import shutil
import tempfile
from pathlib import Path

from baton import Request, load_config
from baton.config import DEFAULT_MODEL
from benchmarks.errors import clean_exit
from benchmarks.tables import print_header, print_row
from orchestrator import Cluster
from orchestrator.hub.model_source import ModelSource
from orchestrator.model.files import ModelFiles
from orchestrator.model.worker_settings import (
    DeviceInfo,
    build_worker_settings,
    weight_bytes_per_rank,
)

_EMPTY_MODEL_CONFIG = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "head_dim": 2,
    "layer_types": None,
}
_SETTINGS = {
    "port": 0,
    "grpc_port": 0,
    "device": "cpu",
    "kv_cache_config": {"max_tokens": 64},
    "mixed_servers": {},
}


def measure_peak_bytes(settings: dict[str, object]) -> list[int]:
    """Starts a worker, serves one request, and returns each rank's peak resident memory."""
    with Cluster(_SETTINGS | settings) as cluster, cluster.client() as client:
        list(client.generate(Request(input_token_ids=list(range(32)), max_tokens=16)))
        [worker] = client.status()["workers"]
        statuses = [Path(f"/proc/{rank['pid']}/status").read_text() for rank in worker["ranks"]]
    return [int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) << 10 for status in statuses]


def count_shard_bytes(model: ModelFiles, layout: dict[str, object]) -> list[int]:
    """Returns the bytes of weights that each rank holds under that layout."""
    all_settings = build_worker_settings(
        load_config(layout), model.spec, model.folder, DeviceInfo("cpu", cpus=1)
    )
    return weight_bytes_per_rank(all_settings[0])


def save_empty_model(like: Path, folder: Path, num_layers: int) -> None:
    """Saves the files of a model like the one in `like`, with no weights and tiny sizes.

    It keeps the tokenizer, which takes a leader tens of megabytes.
    """
    shutil.copytree(
        like, folder, ignore=shutil.ignore_patterns("model*.safetensors*"), dirs_exist_ok=True
    )
    config = json.loads((like / "config.json").read_bytes())
    config |= _EMPTY_MODEL_CONFIG
    config["num_hidden_layers"] = num_layers
    config["hidden_size"] = config["num_attention_heads"]
    (folder / "config.json").write_text(json.dumps(config))


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.parallel.memory", description=__doc__
    )
    parser.add_argument(
        "sizes", nargs="+", metavar="TxP", help="tensor and pipeline sizes, such as 3x1"
    )
    parser.add_argument("--model", default=DEFAULT_MODEL)
    arguments = parser.parse_args()
    print_header(
        "Tensor x pipeline",
        "Weights, MB",
        "Largest shard, MB",
        "Peak over empty, MB",
        "Beyond the shard",
    )
    with clean_exit(), tempfile.TemporaryDirectory() as empty:
        model = ModelFiles(ModelSource(load_config({"model": arguments.model})))
        [weights] = count_shard_bytes(model, {})
        for sizes in arguments.sizes:
            tensor_size, num_stages = map(int, sizes.split("x"))
            layout: dict[str, object] = {
                "tensor_parallel_size": tensor_size,
                "pipeline_parallel_size": num_stages,
            }
            save_empty_model(model.folder, Path(empty), num_stages)
            bases = measure_peak_bytes(layout | {"model": empty, "load_format": "dummy"})
            peaks = measure_peak_bytes(layout | {"model": arguments.model})
            growths = [peak - base for peak, base in zip(peaks, bases, strict=True)]
            shards = count_shard_bytes(model, layout)
            beyond = max(growth - shard for growth, shard in zip(growths, shards, strict=True))
            megabytes = (f"{size / 1e6:,.0f}" for size in (weights, max(shards), max(growths)))
            print_row(sizes, *megabytes, f"{beyond / weights:.0%} of the weights")


if __name__ == "__main__":
    main()
