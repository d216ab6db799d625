"""Matmuls by cuBLAS, padded to so few row counts that a warm-up can load all their kernels.

cuBLAS picks a kernel by the shape of a matmul and loads it on first use. That load waits for the
whole device, so during serving it would stall behind a posted NCCL receive.
"""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor
from torch.nn import functional

from model_engine.kernels.reference import DenseMatrix

_MIN_FP8_ROWS = 16  # so that each group's scales start at an aligned address


def padded_rows(rows: int) -> int:
    """Rounds up to 1, 2, 4, 8, then 16 to 112 by 16, 128 to 1,024 by 64, and from there by 128."""
    if rows <= 8:
        return 1 << (rows - 1).bit_length() if rows else 0
    if rows <= 128:
        step = 16
    elif rows <= 1024:
        step = 64
    else:
        step = 128
    return -(-rows // step) * step


class Cublas:
    """A wrapper of PyTorch's cuBLAS matmuls that pads each input to `padded_rows`.

    When a matrix shape first meets a larger row count, it also runs every smaller one. So one step
    of the largest size loads all the kernels that any step needs.
    """

    def __init__(self) -> None:
        self._max_loaded_rows: dict[Hashable, int] = {}  # by the weight's shape and type

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        key = weight.shape, weight.dtype, bias is None
        return self._run(key, lambda rows: functional.linear(rows, weight, bias), x, min_rows=1)

    def scaled_linear(self, x: Tensor, matrix: DenseMatrix) -> Tensor:
        """Returns the FP8 matmul plus the bias, before any activation or gate.

        `x` is quantised in the weight's groups: whole rows, or 128 inputs. Which of the two
        `torch._scaled_mm` accepts depends on the card and on PyTorch's build.
        """
        # The import is here because the users of `padded_rows` must not need Triton.
        from model_engine.kernels.cuda.fp8 import quantize_rows

        weight_scales = matrix.scales
        assert weight_scales is not None

        def multiply(rows: Tensor) -> Tensor:
            numbers, scales = quantize_rows(rows, min(matrix.group, rows.shape[1]))
            # PyTorch wants [rows, groups]: contiguous for one group, and otherwise column-major.
            row_scales = scales.view(-1, 1) if len(scales) == 1 else scales.T
            return torch._scaled_mm(
                numbers, matrix.weight.T, row_scales, weight_scales, out_dtype=x.dtype
            )

        key = matrix.weight.shape, matrix.weight.dtype, matrix.group
        output = self._run(key, multiply, x, _MIN_FP8_ROWS)
        return output if matrix.bias is None else output.add_(matrix.bias)

    def _run(
        self, key: Hashable, multiply: Callable[[Tensor], Tensor], x: Tensor, min_rows: int
    ) -> Tensor:
        """Multiplies `x`, padded, after running any smaller sizes that `key` has not met."""
        padded = _pad(x, padded_rows(max(len(x), min_rows)))
        max_loaded = self._max_loaded_rows.get(key, min_rows - 1)
        # A CUDA graph would replay the extra matmuls at every step.
        if len(padded) > max_loaded and not _is_capturing(x):
            for rows in range(max_loaded + 1, len(padded)):
                if rows == padded_rows(rows):
                    multiply(padded[:rows])
            self._max_loaded_rows[key] = len(padded)
        return multiply(padded)[: len(x)]


def _pad(x: Tensor, rows: int) -> Tensor:
    """Extends `x` to `rows` rows, uninitialised, since no output row depends on another."""
    if rows == len(x):
        return x
    padded = x.new_empty(rows, x.shape[1])
    padded[: len(x)] = x
    return padded


def _is_capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()
