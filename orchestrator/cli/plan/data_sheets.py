"""Estimates a profile from a GPU's data sheet with a roofline model, for `baton plan --gpu`."""

import math
import sys
from typing import NamedTuple

import torch

from baton.config import KvCacheConfig
from baton.errors import ConfigError
from model_engine.config.cache_spec import KvSpec, LatentSpec
from model_engine.config.model_spec import ModelSpec
from model_engine.distributed.sharding import Shard
from model_engine.kv_cache.pool_sizes import build_cache_policies, fit_pool_sizes
from model_engine.kv_cache.state_policy import MIN_STATE_BLOCKS
from model_engine.kv_cache.tensors import KvLayout
from orchestrator.cli.plan.layout import MAX_BATCH_SIZE
from orchestrator.cli.plan.model_shape import (
    build_model_shape,
    count_kv_copies,
    count_state_tokens,
    dtype_bytes,
    list_tp_sizes,
)
from orchestrator.cli.plan.profile import Profile, WorkerCosts


class DataSheet(NamedTuple):
    """The peak figures that a GPU's maker publishes."""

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

# These are assumptions, which docs/how-to/planning.md repeats.
# An efficiency is a share of the peak.
_MATMUL_EFFICIENCY = 0.65
_ATTENTION_EFFICIENCY = 0.4
_BANDWIDTH_EFFICIENCY = 0.8
_LAYER_OVERHEAD_S = 30e-6  # a layer's small kernels
_ALL_REDUCE_LATENCY_S = 10e-6
_RESERVED_BYTES = 4 << 30  # for graphs, activations and links
_LINK_BYTES_PER_S = 25e9
_REQUEST_OVERHEAD_S = 0.003
_FLOAT32_SLOWDOWN = 16  # it gets no tensor cores
_OPERATIONS_PER_STATE_VALUE = 6  # for each token: to decay it, to update it and to read it out

_STEP_SIZES = tuple(1 << power for power in range(14))  # in tokens
_MIN_POOL_TOKENS = 4096


def estimate_profile(gpu: str, model: str, spec: ModelSpec) -> Profile:
    """Estimates a worker's costs for each tensor-parallel size at which the model fits the GPU."""
    name = gpu.strip().upper()
    if name not in DATA_SHEETS:
        raise ConfigError(
            f"there is no data sheet for the GPU {gpu!r}, only for {', '.join(DATA_SHEETS)}"
        )
    tp_sizes = list_tp_sizes(spec)
    estimates = [_estimate_costs(DATA_SHEETS[name], spec, Shard(size)) for size in tp_sizes]
    workers = tuple(costs for costs in estimates if costs is not None)
    if not workers:
        raise ConfigError(
            f"{model} does not fit {tp_sizes[-1]} {name}, and pipelines are not planned"
        )
    return Profile(
        model=model,
        shape=build_model_shape(spec),
        device="cuda",
        hardware=name,
        is_measured=False,
        request_s=_REQUEST_OVERHEAD_S,
        link_bytes_per_s=_LINK_BYTES_PER_S,
        workers=workers,
    )


def _estimate_costs(sheet: DataSheet, spec: ModelSpec, shard: Shard) -> WorkerCosts | None:
    """Estimates a worker's costs from one rank's shard, or returns None if that does not fit."""
    local = shard.local_spec(spec)
    tp_size = shard.tp_size
    item_bytes = dtype_bytes(spec)
    kv_bytes_per_token = build_model_shape(local).kv_bytes_per_token
    memory_bytes = sheet.memory_gib * (1 << 30)
    free_bytes = memory_bytes - shard.weight_bytes(spec, item_bytes) - _RESERVED_BYTES
    pool_tokens = _count_pool_tokens(
        local, int(free_bytes * KvCacheConfig.free_gpu_memory_fraction)
    )
    state_tokens = count_state_tokens(spec, tp_size)
    if pool_tokens < _MIN_POOL_TOKENS + 2 * MIN_STATE_BLOCKS * state_tokens:
        return None

    is_16_bit = item_bytes == 2
    float32_flops = sheet.teraflops * 1e12 / _FLOAT32_SLOWDOWN
    flops = sheet.teraflops * 1e12 if is_16_bit else float32_flops
    layer_flops = flops * (sheet.fp8_speedup if spec.quantization and is_16_bit else 1)
    memory_bandwidth = sheet.memory_gb_per_s * 1e9 * _BANDWIDTH_EFFICIENCY
    peer_bandwidth = sheet.peer_gb_per_s * 1e9 * _BANDWIDTH_EFFICIENCY
    bytes_per_weight = 1 if spec.quantization else item_bytes
    active_parameters = local.count_layer_parameters(rows=1)
    lm_head_parameters = spec.vocab_size * spec.hidden_size / tp_size

    state_bytes = local.cache.state_bytes
    scan_s = _OPERATIONS_PER_STATE_VALUE * state_bytes / 4 / float32_flops / _ATTENTION_EFFICIENCY

    def estimate_rows_s(num_tokens: int) -> float:
        layer_bytes = local.count_layer_parameters(num_tokens) * bytes_per_weight
        memory_s = (layer_bytes + lm_head_parameters * item_bytes) / memory_bandwidth
        compute_s = 2 * active_parameters * num_tokens / layer_flops / _MATMUL_EFFICIENCY
        # Reading and arithmetic overlap, but not perfectly where they are about equal.
        matmul_s = math.hypot(memory_s, compute_s)
        per_layer_s = _LAYER_OVERHEAD_S
        if tp_size > 1:
            # A layer has two all-reduces. In a ring, each rank sends this much for one.
            sent_bytes = 2 * (tp_size - 1) / tp_size * num_tokens * spec.hidden_size * item_bytes
            per_layer_s += 2 * (_ALL_REDUCE_LATENCY_S + sent_bytes / peer_bandwidth)
        return matmul_s + spec.num_layers * per_layer_s + num_tokens * scan_s

    lm_head_s = 2 * lm_head_parameters / flops / _MATMUL_EFFICIENCY
    operations_per_pair = 4 * local.num_heads * _sum_key_sizes(local)
    return WorkerCosts(
        devices=tp_size,
        pool_tokens=pool_tokens,
        rows=_STEP_SIZES,
        rows_s=tuple(map(estimate_rows_s, _STEP_SIZES)),
        # A decode reads and writes its state.
        draw_s=lm_head_s + 2 * state_bytes / memory_bandwidth,
        read_s=kv_bytes_per_token / memory_bandwidth,
        pair_s=operations_per_pair / flops / _ATTENTION_EFFICIENCY,
        state_tokens=state_tokens,
        kv_copies=count_kv_copies(spec, tp_size),
    )


def _count_pool_tokens(local: ModelSpec, max_bytes: int) -> int:
    """Returns the tokens that a rank's pools would hold, as a worker sizes them, with no states.

    A larger batch or step gives the windows' pools more, so this is for the largest of any plan.
    """
    cache = local.cache
    block_size = cache.choose_block_size(None)
    policies = build_cache_policies(cache, block_size, MAX_BATCH_SIZE, _STEP_SIZES[-1])
    block_bytes = KvLayout(local, getattr(torch, local.dtype), block_size).block_bytes
    groups = slice(cache.num_token_groups)
    pool_sizes = fit_pool_sizes(policies[groups], block_bytes[groups], max_bytes, sys.maxsize)
    return pool_sizes[0] * block_size


def _sum_key_sizes(spec: ModelSpec) -> float:
    """Returns the numbers that a query head is multiplied with for each token, over all layers."""
    cache = spec.cache
    total = 0.0
    for layers in cache.by_model_layer:
        sizes: list[float] = [layer.head_dim for layer in layers if isinstance(layer, KvSpec)]
        sizes += [
            layer.size / layer.tokens_per_entry
            for layer in layers
            if isinstance(layer, LatentSpec) and not layer.is_float32
        ]
        if not layers and cache.state_group is None:
            sizes = [spec.head_dim]  # it attends to an earlier layer's KV
        total += max(sizes, default=0)
    return total
