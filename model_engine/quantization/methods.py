"""The ways of keeping weights in 8 bits, and which of them a `quantization_config` means."""

from dataclasses import dataclass
from typing import Any, Literal

from baton.errors import ConfigError

ALL = 0  # of a weight's outputs or inputs

Block = tuple[int, int]  # how many outputs and inputs share a scale


@dataclass(frozen=True)
class Quantization:
    dtype: Literal["int8", "fp8"]
    blocks: tuple[Block, ...]  # a weight has one of them
    scale_name: str = ""  # beside each weight in a checkpoint


INT8 = Quantization("int8", ((1, 64),))
BLOCK_FP8 = Quantization("fp8", ((128, 128),), "weight_scale_inv")


def quantization_of(config: Any) -> Quantization | None:
    """From config.json's `quantization_config`."""
    if not config:
        return None
    method = config.get("quant_method") if isinstance(config, dict) else None
    if method not in ("fp8", "compressed-tensors"):
        raise _unsupported(f"the method {method}")
    return _native(config) if method == "fp8" else _compressed(config)


def _native(config: dict[str, Any]) -> Quantization:
    for key, supported in {"fmt": "e4m3", "expert_dtype": "fp8"}.items():
        if config.get(key, supported) != supported:
            raise _unsupported(f"fp8 with {key} {config[key]}")
    if config.get("weight_block_size") is None:
        return Quantization("fp8", ((ALL, ALL),), "weight_scale")
    return Quantization("fp8", (_block(config, "weight_block_size"),), BLOCK_FP8.scale_name)


def _compressed(config: dict[str, Any]) -> Quantization:
    if config.get("format") not in ("float-quantized", "naive-quantized"):
        raise _unsupported(f"compressed-tensors in the format {config.get('format')}")
    if config.get("transform_config"):
        raise _unsupported("compressed-tensors with a transform_config")
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise _unsupported("compressed-tensors with a sparsity_config")
    groups = (config.get("config_groups") or {}).values()
    schemes = [
        group["weights"] for group in groups if isinstance(group, dict) and group.get("weights")
    ]
    if not schemes:
        raise _unsupported("compressed-tensors with no weights in its config_groups")
    return Quantization("fp8", tuple(map(_compressed_block, schemes)), "weight_scale")


def _compressed_block(scheme: dict[str, Any]) -> Block:
    sign = "" if scheme.get("symmetric", True) else "asymmetric "
    if (kind := f"{sign}{scheme.get('type', 'int')}{scheme.get('num_bits', 8)}") != "float8":
        raise _unsupported(f"compressed-tensors with {kind} weights")
    match scheme.get("strategy"):
        case None | "tensor":
            return ALL, ALL
        case "channel":
            return 1, ALL
        case "block":
            return _block(scheme, "block_structure")
        case other:
            raise _unsupported(f"compressed-tensors with the strategy {other}")


def _block(config: dict[str, Any], key: str) -> Block:
    match config.get(key):
        case [int(outputs), int(inputs)] if outputs > 0 and inputs > 0:
            return outputs, inputs
        case other:
            raise _unsupported(f"no {key}" if other is None else f"the {key} {other}")


def _unsupported(what: str) -> ConfigError:
    return ConfigError(
        f"quantization_config has {what}, which is not supported; "
        "Baton reads FP8 weights, with the method fp8 or compressed-tensors"
    )
