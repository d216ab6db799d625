"""The CUDA back end."""

from collections.abc import Sequence

import torch
from torch import Tensor

from baton.messages import Window
from model_engine.kernels.activation import Activation, Gate
from model_engine.kernels.cuda.attention import attend, attend_encoded
from model_engine.kernels.cuda.gate import apply_gate, pair_up
from model_engine.kernels.cuda.grouped_matmul import grouped_linear
from model_engine.kernels.cuda.lora import apply_loras
from model_engine.kernels.cuda.matmul import fixed_order_linear
from model_engine.kernels.cuda.norm import layer_norm, rms_norm
from model_engine.kernels.cuda.paging import Paging, PagingShape, pack_paging
from model_engine.kernels.cuda.rotary import rotate_and_store, store
from model_engine.kernels.cuda.routing import route, sum_pairs
from model_engine.kernels.dense_loras import DenseLoras
from model_engine.kernels.eight_bits import ScaledWeight, Weight
from model_engine.kernels.interface import ExpertChoice, Span
from model_engine.kernels.reference import DenseMatrix, ReferenceKernels
from model_engine.kernels.upload import upload


class CudaKernels(ReferenceKernels):
    """Triton kernels, and cuBLAS for dense 16-bit products unless `deterministic`.

    Triton launches on the calling thread's current device, which must be `device`. A worker sees only its own GPU.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device, deterministic: bool) -> None:
        super().__init__(dtype, device)
        self.batch_invariant = deterministic

    def pack(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        gate: Gate = Gate.NONE,
        activation: Activation = Activation.NONE,
    ) -> DenseMatrix:
        def place(tensor: Tensor, dtype: torch.dtype) -> Tensor:
            return (pair_up(tensor.to(self.device, dtype)) if gate else tensor.to(self.device, dtype)).contiguous()

        bias = None if bias is None else place(bias, self.activation_dtype)
        if not isinstance(weight, ScaledWeight):
            return DenseMatrix(place(weight, self.activation_dtype), bias, gate, activation)
        numbers = place(weight.numbers.view(torch.int8), torch.int8).view(weight.numbers.dtype)
        return DenseMatrix(numbers, bias, gate, activation, place(weight.scales, torch.float32), weight.group)

    def embed(self, token_ids: Tensor, table: DenseMatrix) -> Tensor:
        if table.scales is None:
            return super().embed(token_ids, table)
        return (
            ScaledWeight(table.weight, table.scales, table.group).rows(token_ids).to_floats().to(self.activation_dtype)
        )

    def plan_paging(self, spans: Sequence[Span], tokens_per_block: int) -> Paging:
        shape = PagingShape.of(spans)
        return Paging.within(upload(pack_paging(spans, shape, tokens_per_block), self.device), shape)

    def linear(
        self,
        x: Tensor,
        matrix: DenseMatrix,
        residual: Tensor | None = None,
        loras: tuple[DenseLoras, Paging] | None = None,
    ) -> Tensor:
        matrix = _on(x.device, matrix)
        if self.batch_invariant or matrix.scales is not None:
            multiply = fixed_order_linear if matrix.scales is None else grouped_linear
            if loras is None:
                return multiply(x, matrix, residual, None, None)
            deltas = x.new_empty(len(x), len(matrix.weight))
            apply_loras(x, *loras, deltas, paired=bool(matrix.gate), adds=False)
            return multiply(x, matrix, residual, deltas, loras[1].lora_slots)
        product = matrix.activate(torch.nn.functional.linear(x, matrix.weight, matrix.bias))
        if loras:
            apply_loras(x, *loras, product, paired=bool(matrix.gate), adds=True)
        product = apply_gate(product, matrix.gate) if matrix.gate else product
        return product if residual is None else product.add_(residual)

    def mix_experts(
        self,
        x: Tensor,
        logits: Tensor,
        choice: ExpertChoice,
        inner: DenseMatrix,
        outer: DenseMatrix,
        residual: Tensor | None,
    ) -> Tensor:
        routing = route(logits, choice)
        for matrix in (inner, outer):
            x = grouped_linear(x, _on(x.device, matrix), routing=routing)
        return sum_pairs(x, routing.shares, residual)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, residual: Tensor | None = None) -> Tensor:
        return rms_norm(x, weight, epsilon, residual)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        return layer_norm(x, weight, bias, epsilon)

    def rotate_and_store(self, qkv: Tensor, cos_sin: Tensor | None, cache: Tensor, paging: Paging) -> None:
        if cos_sin is None:
            store(qkv, cache, paging)
        else:
            rotate_and_store(qkv, cos_sin, cache, paging)

    def attend(
        self, qkv: Tensor, cache: Tensor, paging: Paging, window: Window | None = None, bias: Tensor | None = None
    ) -> Tensor:
        return attend(qkv, cache, paging, window, bias)

    def attend_encoded(
        self, qkv: Tensor, query_heads: int, cache: Tensor, paging: Paging, bias: Tensor | None = None
    ) -> Tensor:
        return attend_encoded(qkv, query_heads, cache, paging, bias)


def _on(device: torch.device, matrix: DenseMatrix) -> DenseMatrix:
    """A streamed weight is copied there."""
    if matrix.weight.device == device:
        return matrix
    return matrix._replace(weight=matrix.weight.to(device, non_blocking=True))
