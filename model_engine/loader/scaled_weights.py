"""Reads a checkpoint's FP8 weight together with its scales."""

import torch

from baton.errors import ConfigError
from model_engine.loader.checkpoint import Checkpoint
from model_engine.quantization.methods import Quantization, ScaleBlock
from model_engine.quantization.scaled_weight import FP8, ScaledWeight


def read_scaled_weight(
    checkpoint: Checkpoint, module: str, shape: tuple[int, int], fp8: Quantization
) -> ScaledWeight | None:
    """Returns a module's FP8 weight, or None if the checkpoint has left it unquantised."""
    numbers = checkpoint.read_raw(f"{module}.weight", shape)
    name = f"{module}.{fp8.scale_name}"
    if numbers.dtype != FP8:
        if name in checkpoint:
            raise ConfigError(
                f"the checkpoint has {name}, but {module}.weight is {numbers.dtype} and not {FP8}"
            )
        return None
    scales = checkpoint.read_raw(name)
    if not _are_valid_scales(scales):
        raise ConfigError(f"{name} must hold finite floats that are not negative")
    grids = {_scale_shape(block, shape): block for block in fp8.blocks}
    grid = tuple(scales.shape)
    if scales.numel() == 1:
        grid = (1, 1)
    elif scales.ndim == 1:
        grid = (len(scales), 1)
    if grid not in grids:
        implied = " or ".join(map(str, grids))
        raise ConfigError(
            f"{name} has the shape {tuple(scales.shape)}, but quantization_config implies {implied}"
        )
    block_outputs, block_inputs = _resolve_block(grids[grid], shape)
    row_scales = scales.float().view(grid)[torch.arange(shape[0]) // block_outputs]
    return ScaledWeight(numbers, row_scales, block_inputs)


def _are_valid_scales(scales: torch.Tensor) -> bool:
    if not scales.is_floating_point():
        return False
    floats = scales.float()
    return bool((floats.isfinite() & (floats >= 0)).all())


def _resolve_block(block: ScaleBlock, shape: tuple[int, int]) -> ScaleBlock:
    """Returns the block's real size in a weight of this shape, where it may say ALL."""
    return min(block[0] or shape[0], shape[0]), min(block[1] or shape[1], shape[1])


def _scale_shape(block: ScaleBlock, shape: tuple[int, int]) -> tuple[int, ...]:
    """Returns the shape of the tensor of scales, which has one for each block."""
    return tuple(
        -(-length // size) for length, size in zip(shape, _resolve_block(block, shape), strict=True)
    )
