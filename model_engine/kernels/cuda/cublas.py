"""Matrix products by cuBLAS, at so few row counts that a warm-up can load every kernel that they need.

cuBLAS picks a kernel by the shape of a product and loads it on first use. That load waits for the
whole device, so during serving it would stall behind a posted NCCL receive.
"""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor
from torch.nn import functional

from model_engine.kernels.reference import DenseMatrix

_FEWEST_FP8_ROWS = 16  # so that each group's scales start at an aligned address


def padded_rows(rows: int) -> int:
    """Rounds up to 1, 2, 4, 8, then 16 to 112 by 16, 128 to 1,024 by 64, and from there by 128."""
    if rows <= 8:
        return 1 << (rows - 1).bit_length() if rows else 0
    step = 16 if rows <= 128 else 64 if rows <= 1024 else 128
    return -(-rows // step) * step


class Cublas:
    """Pads each product to `padded_rows`.

    When a matrix shape first meets a larger row count, it also runs every smaller one. So one
    step of the largest size loads all the kernels that any step needs.
    """

    def __init__(self) -> None:
        self._loaded_rows: dict[Hashable, int] = {}

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        kind = weight.shape, weight.dtype, bias is None
        return self._run(kind, lambda rows: functional.linear(rows, weight, bias), x, fewest_rows=1)

    def scaled_linear(self, x: Tensor, matrix: DenseMatrix) -> Tensor:
        """The product in FP8, before any gate. `x` is quantized in the weight's groups: whole rows, or 128 inputs.

        Which of the two `torch._scaled_mm` takes depends on the card and on PyTorch's build.
        """
        # `padded_rows` must not need Triton
        from model_engine.kernels.cuda.fp8 import quantize_rows

        weight_scales = matrix.scales
        assert weight_scales is not None

        def multiply(rows: Tensor) -> Tensor:
            numbers, scales = quantize_rows(rows, min(matrix.group, rows.shape[1]))
            # It wants [rows, groups]: contiguous if there is one group, and otherwise column-major.
            row_scales = scales.view(-1, 1) if len(scales) == 1 else scales.T
            return torch._scaled_mm(
                numbers, matrix.weight.T, row_scales, weight_scales, out_dtype=x.dtype
            )

        kind = matrix.weight.shape, matrix.weight.dtype, matrix.group
        product = self._run(kind, multiply, x, _FEWEST_FP8_ROWS)
        return product if matrix.bias is None else product.add_(matrix.bias)

    def _run(
        self, kind: Hashable, multiply: Callable[[Tensor], Tensor], x: Tensor, fewest_rows: int
    ) -> Tensor:
        padded = _pad(x, padded_rows(max(len(x), fewest_rows)))
        loaded = self._loaded_rows.get(kind, fewest_rows - 1)
        # A graph would replay the extra products at every step.
        if len(padded) > loaded and not _is_capturing(x):
            for rows in range(loaded + 1, len(padded)):
                if rows == padded_rows(rows):
                    multiply(padded[:rows])
            self._loaded_rows[kind] = len(padded)
        return multiply(padded)[: len(x)]


def _pad(x: Tensor, rows: int) -> Tensor:
    """The added rows are not initialised, since no row of a product depends on another."""
    if rows == len(x):
        return x
    padded = x.new_empty(rows, x.shape[1])
    padded[: len(x)] = x
    return padded


def _is_capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()
