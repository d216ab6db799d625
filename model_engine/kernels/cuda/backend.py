"""The CUDA back end."""

from collections.abc import Sequence

import torch
from torch import Tensor

from model_engine.kernels.cuda.attention import attend
from model_engine.kernels.cuda.kv_write import write_kv
from model_engine.kernels.cuda.matmul import fixed_order_linear
from model_engine.kernels.cuda.norm import rms_norm
from model_engine.kernels.cuda.paging import Paging, plan_paging
from model_engine.kernels.interface import Span
from model_engine.kernels.reference import DenseMatrix, ReferenceKernels


class CudaKernels(ReferenceKernels):
    """Triton for whatever sums. The inherited operations are element-wise, so they are batch-invariant already.

    Triton launches on the calling thread's current device, not on its arguments', so each launch selects the device.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device, deterministic: bool) -> None:
        super().__init__(dtype, device)
        self.batch_invariant = deterministic

    def plan_paging(self, spans: Sequence[Span], tokens_per_block: int) -> Paging:
        return plan_paging(spans, tokens_per_block, self.device)

    def linear(self, x: Tensor, matrix: DenseMatrix, residual: Tensor | None = None) -> Tensor:
        if not self.batch_invariant:
            return super().linear(x, matrix, residual)
        with torch.cuda.device_of(x):
            return fixed_order_linear(x, matrix.weight, matrix.bias, residual)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        with torch.cuda.device_of(x):
            return rms_norm(x, weight, epsilon)

    def write_kv(self, qkv: Tensor, cache: Tensor, paging: Paging) -> None:
        with torch.cuda.device_of(qkv):
            write_kv(qkv, cache, paging)

    def attend(self, qkv: Tensor, cache: Tensor, paging: Paging) -> Tensor:
        with torch.cuda.device_of(qkv):
            return attend(qkv, cache, paging)
