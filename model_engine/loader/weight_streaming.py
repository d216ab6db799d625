"""Weight streaming: some of the layers' matrices stay on the host, and cross the bus in every step."""

from typing import TypeVar

from model_engine.kernels.reference import DenseMatrix

PackedT = TypeVar("PackedT")


class WeightPlacer:
    def __init__(self, device_share: float) -> None:
        self._device_share = device_share
        self._free_bytes = 0.0

    def place(self, matrix: PackedT) -> PackedT:
        """Those so far never take more than their share of the device."""
        if self._device_share == 1:
            return matrix
        assert isinstance(matrix, DenseMatrix), "only a GPU's matrices are streamed"
        size = matrix.weight.nbytes
        self._free_bytes += self._device_share * size
        if size > self._free_bytes:
            return matrix._replace(weight=matrix.weight.cpu().pin_memory())
        self._free_bytes -= size
        return matrix
