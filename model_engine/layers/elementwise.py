"""The layers that have no weights."""

from collections.abc import Callable

from torch import Tensor

from model_engine.loader.weight_loader import WeightLoader


class Elementwise:
    """A torch function of each number on its own, such as a scaling.

    To stay batch-invariant on a CPU, it must not use `silu`, `gelu`, `sigmoid` or `softplus`.
    """

    def __init__(self, loader: WeightLoader, function: Callable[[Tensor], Tensor]) -> None:
        self._kernels = loader.kernels
        self._function = function

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.run_eager(self._function, x, x.shape[1])


class ScaledResidual:
    """A residual connection that multiplies a block's output by `scale` before it adds it."""

    def __init__(self, loader: WeightLoader, scale: float) -> None:
        self._kernels = loader.kernels
        self._scale = float(scale)

    def __call__(self, output: Tensor, residual: Tensor) -> Tensor:
        return self._kernels.add(residual, output, self._scale)
