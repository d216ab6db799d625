"""A profile that is estimated from what a GPU's maker publishes."""

import math
from typing import NamedTuple

from baton.config import KvCacheConfig
from baton.errors import ConfigError
from model_engine.config.model_spec import ModelSpec
from model_engine.distributed.sharding import Shard
from orchestrator.cli.plan.model_shape import number_bytes, shape_of, tensor_sizes
from orchestrator.cli.plan.profile import Profile, WorkerCosts


class DataSheet(NamedTuple):
    teraflops: float  # 16-bit and dense
    memory_gb_per_s: float
    memory_gib: float
    peer_gb_per_s: float  # to another GPU of the node, one way
    fp8_speedup: float = 2


DATA_SHEETS = {
    "A100": DataSheet(312, 2039, 80, 300, fp8_speedup=1),
    "H100": DataSheet(989, 3350, 80, 450),
    "H200": DataSheet(989, 4800, 140, 450),
    "L4": DataSheet(121, 300, 22.5, 32),
    "L40S": DataSheet(362, 864, 45, 32),
}

# Assumptions, which docs/planning.md repeats.
_MATRIX_SHARE = 0.65
_ATTENTION_SHARE = 0.4
_BANDWIDTH_SHARE = 0.8
_LAYER_S = 30e-6  # its small kernels
_ALL_REDUCE_S = 10e-6
_RESERVED_BYTES = 4 << 30  # for graphs, activations and links
_LINK_BYTES_PER_S = 25e9
_REQUEST_S = 0.003

_ROWS = tuple(1 << power for power in range(14))
_LEAST_POOL_TOKENS = 4096


def estimated_profile(gpu: str, model: str, spec: ModelSpec) -> Profile:
    if (sheet := DATA_SHEETS.get(name := gpu.strip().upper())) is None:
        raise ConfigError(
            f"there is no data sheet for the GPU {gpu!r}, only for {', '.join(DATA_SHEETS)}"
        )
    sizes = tensor_sizes(spec)
    if not (workers := tuple(filter(None, (_costs(sheet, spec, Shard(size)) for size in sizes)))):
        raise ConfigError(f"{model} does not fit {sizes[-1]} {name}, and pipelines are not planned")
    return Profile(
        model=model,
        shape=shape_of(spec),
        device="cuda",
        hardware=name,
        is_measured=False,
        request_s=_REQUEST_S,
        link_bytes_per_s=_LINK_BYTES_PER_S,
        workers=workers,
    )


def _costs(sheet: DataSheet, spec: ModelSpec, shard: Shard) -> WorkerCosts | None:
    """None if it does not fit."""
    own = shard.local_spec(spec)
    size = shard.tensor_size
    width = number_bytes(spec)
    flops = sheet.teraflops * 1e12 / (1 if width == 2 else 16)  # float32 gets no tensor cores
    bandwidth = sheet.memory_gb_per_s * 1e9 * _BANDWIDTH_SHARE
    token_bytes = shape_of(own).kv_bytes_per_token
    free_bytes = sheet.memory_gib * (1 << 30) - shard.weight_bytes(spec, width) - _RESERVED_BYTES
    if (
        pool_tokens := int(free_bytes * KvCacheConfig.free_gpu_memory_fraction / token_bytes)
    ) < _LEAST_POOL_TOKENS:
        return None
    active = own.layer_parameters(rows=1)
    in_head = spec.vocab_size * spec.hidden_size / size
    layer_flops = flops * (sheet.fp8_speedup if spec.quantization and width == 2 else 1)

    def rows_s(rows: int) -> float:
        read_bytes = (
            own.layer_parameters(rows) * (1 if spec.quantization else width) + in_head * width
        )
        # Reading and arithmetic overlap, but not perfectly where they are about equal.
        matrices_s = math.hypot(
            read_bytes / bandwidth, 2 * active * rows / layer_flops / _MATRIX_SHARE
        )
        # by each rank, in a ring
        sent_bytes = 2 * (size - 1) / size * rows * spec.hidden_size * width
        sent_s = sent_bytes / (sheet.peer_gb_per_s * 1e9 * _BANDWIDTH_SHARE)
        return matrices_s + spec.num_layers * (
            _LAYER_S + (2 * (_ALL_REDUCE_S + sent_s) if size > 1 else 0)
        )

    return WorkerCosts(
        devices=size,
        pool_tokens=pool_tokens,
        rows=_ROWS,
        rows_s=tuple(map(rows_s, _ROWS)),
        draw_s=2 * in_head / flops / _MATRIX_SHARE,
        read_s=token_bytes / bandwidth,
        pair_s=4 * own.num_layers * own.num_heads * own.head_size / flops / _ATTENTION_SHARE,
    )
