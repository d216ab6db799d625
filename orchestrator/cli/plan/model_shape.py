"""What the planner needs of a model. Only its config.json is read."""

from contextlib import suppress

import torch

from baton.errors import ConfigError
from model_engine.config.model_spec import ModelSpec
from model_engine.distributed.sharding import require_divisible
from orchestrator.cli.plan.profile import ModelShape

_GPUS_A_NODE = 8  # tensor ranks share a node


def number_bytes(spec: ModelSpec) -> int:
    return getattr(torch, spec.dtype).itemsize


def shape_of(spec: ModelSpec) -> ModelShape:
    kv_numbers = 2 * spec.num_layers * spec.num_kv_heads * spec.head_size
    return ModelShape(
        spec.num_parameters, kv_numbers * number_bytes(spec), spec.quantization is not None
    )


def tensor_sizes(spec: ModelSpec, most: int = _GPUS_A_NODE) -> list[int]:
    sizes = []
    for size in range(1, min(most, _GPUS_A_NODE) + 1):
        with suppress(ConfigError):
            require_divisible(spec, size, num_stages=1)
            sizes.append(size)
    return sizes
