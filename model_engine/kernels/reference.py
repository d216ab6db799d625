"""The kernels in plain PyTorch, which the CPU and CUDA back ends are tested against.

`interface.py` specifies each method. The CUDA back end shares `DenseKernels` and `DenseMatrix`.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from model_engine.kernels.activation import Activation, Gate
from model_engine.kernels.dense_loras import DenseLoraBank
from model_engine.kernels.interface import INPUTS_EMBEDS_ID, LoraCapacity, MoeRouterConfig
from model_engine.kernels.reference_attention import ReferenceAttention, ReferenceAttentionMetadata
from model_engine.kernels.reference_latent import ReferenceLatent
from model_engine.kernels.scaled_weight import ScaledWeight, Weight

_GATES: dict[Gate, Callable[[Tensor], Tensor]] = {
    Gate.SILU: functional.silu,
    Gate.GELU: partial(functional.gelu, approximate="tanh"),
}
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.RELU: functional.relu,
    Activation.GELU: functional.gelu,
}


class DenseMatrix(NamedTuple):
    """A packed weight that is a plain tensor, with what `linear` applies after the matmul."""

    weight: Tensor  # [outputs, inputs], or [experts, outputs, inputs]
    bias: Tensor | None
    gate: Gate
    activation: Activation
    scales: Tensor | None = None  # [groups, outputs], if the back end keeps 8 bits
    group: int = 0  # how many inputs share a scale

    def activate(self, x: Tensor) -> Tensor:
        return _ACTIVATIONS[self.activation](x) if self.activation else x


class DenseKernels:
    """The operations that the reference and CUDA back ends share, in plain PyTorch."""

    batch_invariant = False

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.weight_dtype = dtype
        self.activation_dtype = dtype
        self.matmul_dtype = dtype
        self.device = device

    def pack(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        gate: Gate = Gate.NONE,
        activation: Activation = Activation.NONE,
    ) -> DenseMatrix:
        floats = weight.dequantize() if isinstance(weight, ScaledWeight) else weight
        floats = floats.to(self.device, self.activation_dtype)
        if bias is not None:
            bias = bias.to(self.device, self.activation_dtype)
        return DenseMatrix(floats, bias, gate, activation)

    def pack_experts(self, weights: Iterable[Weight], gate: Gate = Gate.NONE) -> DenseMatrix:
        matrices = [self.pack(weight, gate=gate) for weight in weights]
        scales = [matrix.scales for matrix in matrices if matrix.scales is not None]
        stacked = torch.stack([matrix.weight for matrix in matrices])
        return matrices[0]._replace(weight=stacked, scales=torch.stack(scales) if scales else None)

    def embed(self, token_ids: Tensor, table: DenseMatrix) -> Tensor:
        return table.weight[token_ids]

    def merge_inputs_embeds(
        self, x: Tensor, scale: float, token_ids: Tensor, inputs_embeds: Tensor
    ) -> Tensor:
        has_embeds = (token_ids == INPUTS_EMBEDS_ID)[:, None]
        return torch.where(has_embeds, inputs_embeds, x if scale == 1 else x * scale)

    def new_lora_bank(
        self, capacity: LoraCapacity, inputs: int, outputs: Sequence[int]
    ) -> DenseLoraBank:
        return DenseLoraBank(capacity, inputs, outputs, self.activation_dtype, self.device)

    def add(self, x: Tensor, y: Tensor, y_scale: float = 1.0) -> Tensor:
        return torch.add(x, y, alpha=y_scale)

    def run_eager(self, function: Callable[[Tensor], Tensor], x: Tensor, width: int) -> Tensor:
        return function(x)


class ReferenceKernels(DenseKernels):
    """The reference back end. It runs on any device, and is written for clarity, not speed."""

    attention = ReferenceAttention()

    @property
    def latent(self) -> ReferenceLatent:
        return ReferenceLatent(self.activation_dtype)

    def linear(
        self,
        x: Tensor,
        matrix: DenseMatrix,
        residual: Tensor | None = None,
        loras: tuple[DenseLoraBank, ReferenceAttentionMetadata] | None = None,
    ) -> Tensor:
        out = matrix.activate(functional.linear(x, matrix.weight, matrix.bias))
        if loras:
            bank, attn_metadata = loras
            out += bank.compute_deltas(x, attn_metadata.spans)
        if matrix.gate:
            gate, up = out.chunk(2, dim=-1)
            out = _GATES[matrix.gate](gate) * up
        return out if residual is None else out + residual

    def fused_moe(
        self,
        x: Tensor,
        logits: Tensor,
        router_config: MoeRouterConfig,
        inner: DenseMatrix,
        outer: DenseMatrix,
        residual: Tensor | None,
    ) -> Tensor:
        top_ids = logits.argsort(dim=1, descending=True, stable=True)[:, : router_config.top_k]
        top_weights = logits.float().softmax(1).gather(1, top_ids)
        if router_config.renormalize:
            top_weights /= top_weights.sum(1, keepdim=True)
        if residual is None:
            total = torch.zeros_like(x, dtype=torch.float32)
        else:
            total = residual.to(torch.float32, copy=True)
        for expert in top_ids.unique().tolist():
            rows, ranks = (top_ids == expert).nonzero(as_tuple=True)
            hidden = self.linear(x[rows], inner._replace(weight=inner.weight[expert]))
            out = self.linear(hidden, outer._replace(weight=outer.weight[expert]))
            total[rows] += top_weights[rows, ranks, None] * out
        return total.to(x.dtype)

    def rms_norm(
        self, x: Tensor, weight: Tensor, epsilon: float, residual: Tensor | None = None
    ) -> Tensor:
        normed = functional.rms_norm(x.float(), weight.shape, weight, epsilon)
        return (normed if residual is None else normed + residual).to(x.dtype)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        return functional.layer_norm(x.float(), weight.shape, weight, bias, epsilon).to(x.dtype)
