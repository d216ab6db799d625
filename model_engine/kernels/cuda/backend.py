"""The CUDA back end."""

from collections.abc import Sequence

import torch
from torch import Tensor

from model_engine.kernels.cuda.attention import attend
from model_engine.kernels.cuda.gate import pair_up, silu_gate
from model_engine.kernels.cuda.matmul import fixed_order_linear
from model_engine.kernels.cuda.norm import rms_norm
from model_engine.kernels.cuda.paging import Paging, PagingShape, pack_paging
from model_engine.kernels.cuda.rotary import rotate_and_store
from model_engine.kernels.interface import Span
from model_engine.kernels.reference import DenseMatrix, ReferenceKernels
from model_engine.kernels.upload import upload


class CudaKernels(ReferenceKernels):
    """Triton kernels, and cuBLAS for the products unless `deterministic`.

    Triton launches on the calling thread's current device, which must be `device`. A worker sees only its own GPU.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device, deterministic: bool) -> None:
        super().__init__(dtype, device)
        self.batch_invariant = deterministic

    def pack(self, weight: Tensor, bias: Tensor | None = None, gated: bool = False) -> DenseMatrix:
        weight, bias, _ = matrix = super().pack(weight, bias, gated)
        return DenseMatrix(pair_up(weight), None if bias is None else pair_up(bias), gated) if gated else matrix

    def plan_paging(self, spans: Sequence[Span], tokens_per_block: int) -> Paging:
        shape = PagingShape.of(spans)
        return Paging.within(upload(pack_paging(spans, shape), self.device), shape)

    def linear(self, x: Tensor, matrix: DenseMatrix, residual: Tensor | None = None) -> Tensor:
        if self.batch_invariant:
            return fixed_order_linear(x, matrix, residual)
        product = torch.nn.functional.linear(x, matrix.weight, matrix.bias)
        product = silu_gate(product) if matrix.gated else product
        return product if residual is None else product.add_(residual)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return rms_norm(x, weight, epsilon)

    def rotate_and_store(self, qkv: Tensor, cos_sin: Tensor, cache: Tensor, paging: Paging) -> None:
        rotate_and_store(qkv, cos_sin, cache, paging)

    def attend(self, qkv: Tensor, cache: Tensor, paging: Paging) -> Tensor:
        return attend(qkv, cache, paging)
