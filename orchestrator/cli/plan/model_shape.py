"""The few facts about a model that the planner needs. They come from its config.json alone."""

import math
from contextlib import suppress

import torch

from baton.errors import ConfigError
from model_engine.config.cache_spec import LatentSpec, count_block_bytes
from model_engine.config.model_spec import ModelSpec
from model_engine.distributed.sharding import Shard, require_divisible
from orchestrator.cli.plan.profile import ModelShape

_GPUS_PER_NODE = 8  # a worker's tensor-parallel ranks share a node


def dtype_bytes(spec: ModelSpec) -> int:
    return getattr(torch, spec.dtype).itemsize


def build_model_shape(spec: ModelSpec) -> ModelShape:
    """Returns the model's sizes.

    The short windows beside a compressed cache are most of what a new token takes, but do not grow
    with the sequence. So they are sent once for each sequence, as a recurrent state is.
    """
    cache = spec.cache
    item_bytes = dtype_bytes(spec)
    block_size = cache.choose_block_size(None)
    growing = []
    window_bytes = 0
    for layer in cache.layers:
        if isinstance(layer, LatentSpec) and layer.window and cache.block_size_step > 1:
            # A window lies across this many blocks, on average over the prompts' lengths.
            num_blocks = 1 + (layer.window.size - 1) / block_size
            window_bytes += round(num_blocks * count_block_bytes(layer, block_size, item_bytes))
        else:
            growing.append(layer)
    return ModelShape(
        parameters=spec.num_parameters,
        kv_bytes_per_token=math.ceil(cache.with_layers(growing).bytes_per_token(item_bytes)),
        has_fp8_weights=spec.quantization is not None,
        state_bytes=cache.state_bytes + window_bytes,
        tokens_per_block=block_size,
    )


def count_state_tokens(spec: ModelSpec, tp_size: int) -> float:
    """Returns how many tokens' KV takes as much of a rank's memory as one sequence's state."""
    cache = Shard(tp_size).local_spec(spec).cache
    return float(cache.state_bytes / cache.bytes_per_token(dtype_bytes(spec)))


def count_kv_copies(spec: ModelSpec, tp_size: int) -> float:
    """Returns how many times the ranks together hold a token's KV. Each has all of a latent."""
    item_bytes = dtype_bytes(spec)
    rank_bytes = Shard(tp_size).local_spec(spec).cache.bytes_per_token(item_bytes)
    return float(tp_size * rank_bytes / spec.cache.bytes_per_token(item_bytes))


def list_tp_sizes(spec: ModelSpec, max_size: int = _GPUS_PER_NODE) -> list[int]:
    """Lists the tensor-parallel sizes, within one node, that the model can be sharded into."""
    sizes = []
    for size in range(1, min(max_size, _GPUS_PER_NODE) + 1):
        with suppress(ConfigError):
            require_divisible(spec, size, pp_size=1)
            sizes.append(size)
    return sizes
