"""Reads a checkpoint's FP8 weight together with its scales."""

import torch

from baton.errors import ConfigError
from model_engine.loader.checkpoint import Checkpoint
from model_engine.quantization.methods import Block, Quantization
from model_engine.quantization.scaled_weight import FP8, ScaledWeight


def read_scaled(
    checkpoint: Checkpoint, module: str, shape: tuple[int, int], fp8: Quantization
) -> ScaledWeight | None:
    """None for a module that the checkpoint has left in its own dtype."""
    numbers = checkpoint.stored(f"{module}.weight", shape)
    name = f"{module}.{fp8.scale_name}"
    if numbers.dtype != FP8:
        if name in checkpoint:
            raise ConfigError(
                f"the checkpoint has {name}, but {module}.weight is {numbers.dtype} and not {FP8}"
            )
        return None
    scales = checkpoint.stored(name)
    if (
        not scales.is_floating_point()
        or not (scales.float().isfinite() & (scales.float() >= 0)).all()
    ):
        raise ConfigError(f"{name} must hold finite floats that are not negative")
    grids = {_grid(block, shape): block for block in fp8.blocks}
    grid = (
        (1, 1)
        if scales.numel() == 1
        else (len(scales), 1)
        if scales.ndim == 1
        else tuple(scales.shape)
    )
    if grid not in grids:
        implied = " or ".join(map(str, grids))
        raise ConfigError(
            f"{name} has the shape {tuple(scales.shape)}, but quantization_config implies {implied}"
        )
    outputs, inputs = _sizes(grids[grid], shape)
    return ScaledWeight(
        numbers, scales.float().view(grid)[torch.arange(shape[0]) // outputs], inputs
    )


def _sizes(block: Block, shape: tuple[int, int]) -> Block:
    return min(block[0] or shape[0], shape[0]), min(block[1] or shape[1], shape[1])


def _grid(block: Block, shape: tuple[int, int]) -> tuple[int, ...]:
    return tuple(-(-whole // size) for whole, size in zip(shape, _sizes(block, shape), strict=True))
