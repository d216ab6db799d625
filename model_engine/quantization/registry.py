"""Selects the quantisation method that a checkpoint's `quantization_config` describes."""

from typing import Any

from baton.errors import ConfigError
from model_engine.quantization.fp8 import ALL, BLOCK_FP8, Fp8Method, ScaleBlock
from model_engine.quantization.method import QuantMethod


def parse_quantization_config(config: Any) -> QuantMethod | None:
    """Parses config.json's `quantization_config`. Returns None for an unquantised model."""
    if not config:
        return None
    method = config.get("quant_method") if isinstance(config, dict) else None
    match method:
        case "fp8":
            return _parse_fp8(config)
        case "compressed-tensors":
            return _parse_compressed_tensors(config)
        case "modelopt":
            return _parse_modelopt(config)
        case _:
            raise _unsupported_error(f"the method {method}")


def _parse_fp8(config: dict[str, Any]) -> Fp8Method:
    for key, supported in {"fmt": ("e4m3", "float8_e4m3fn"), "expert_dtype": ("fp8",)}.items():
        if key in config and config[key] not in supported:
            raise _unsupported_error(f"fp8 with {key} {config[key]}")
    if config.get("weight_block_size") is None:
        return Fp8Method(((ALL, ALL),), "weight_scale")
    return Fp8Method((_parse_block(config, "weight_block_size"),), BLOCK_FP8.scale_name)


def _parse_modelopt(config: dict[str, Any]) -> Fp8Method:
    if config.get("quant_algo") != "FP8":
        raise _unsupported_error(f"modelopt with the quant_algo {config.get('quant_algo')}")
    return Fp8Method(((ALL, ALL),), "weight_scale")


def _parse_compressed_tensors(config: dict[str, Any]) -> Fp8Method:
    if config.get("format") not in ("float-quantized", "naive-quantized"):
        raise _unsupported_error(f"compressed-tensors in the format {config.get('format')}")
    if config.get("transform_config"):
        raise _unsupported_error("compressed-tensors with a transform_config")
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise _unsupported_error("compressed-tensors with a sparsity_config")
    groups = (config.get("config_groups") or {}).values()
    schemes = [
        group["weights"] for group in groups if isinstance(group, dict) and group.get("weights")
    ]
    if not schemes:
        raise _unsupported_error("compressed-tensors with no weights in its config_groups")
    return Fp8Method(tuple(map(_parse_scheme, schemes)), "weight_scale")


def _parse_scheme(scheme: dict[str, Any]) -> ScaleBlock:
    """Returns the scale block of the `weights` scheme of a compressed-tensors config group."""
    sign = "" if scheme.get("symmetric", True) else "asymmetric "
    kind = f"{sign}{scheme.get('type', 'int')}{scheme.get('num_bits', 8)}"
    if kind != "float8":
        raise _unsupported_error(f"compressed-tensors with {kind} weights")
    match scheme.get("strategy"):
        case None | "tensor":
            return ALL, ALL
        case "channel":
            return 1, ALL
        case "block":
            return _parse_block(scheme, "block_structure")
        case other:
            raise _unsupported_error(f"compressed-tensors with the strategy {other}")


def _parse_block(config: dict[str, Any], key: str) -> ScaleBlock:
    match config.get(key):
        case [int(outputs), int(inputs)] if outputs > 0 and inputs > 0:
            return outputs, inputs
        case other:
            raise _unsupported_error(f"no {key}" if other is None else f"the {key} {other}")


def _unsupported_error(what: str) -> ConfigError:
    return ConfigError(
        f"quantization_config has {what}, which is not supported; "
        "Baton reads FP8 weights, with the method fp8, compressed-tensors or modelopt"
    )
