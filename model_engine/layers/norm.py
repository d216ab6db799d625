"""The normalisation layers."""

import torch
from torch import Tensor

from model_engine.kernels.attention_backend import HeadNorms
from model_engine.layers.linear import head_rows
from model_engine.loader.weight_loader import WeightLoader


class RMSNorm:
    """RMS normalisation of hidden states. It multiplies by `(weight + offset) * scale`.

    `size` is the hidden size by default.
    """

    def __init__(
        self,
        loader: WeightLoader,
        name: str,
        epsilon: float,
        offset: float = 0,
        scale: float = 1,
        size: int | None = None,
    ) -> None:
        self._kernels = loader.kernels
        self._epsilon = float(epsilon)
        self._weight = (
            _load_weight(loader, name, size or loader.spec.hidden_size) + offset
        ) * scale

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._kernels.rms_norm(x, self._weight, self._epsilon, residual)


class GroupedRMSNorm:
    """RMS normalisation of each group of a row on its own, such as each head.

    `weight` is [groups, size].
    """

    def __init__(self, loader: WeightLoader, weight: Tensor, epsilon: float) -> None:
        self._kernels = loader.kernels
        self._epsilon = float(epsilon)
        self._weight = weight.to(loader.kernels.device, torch.float32, copy=True).contiguous()

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, self._weight, self._epsilon)


class LayerNorm:
    """Layer normalisation. Older checkpoints call its weight and bias `gamma` and `beta`."""

    def __init__(
        self, loader: WeightLoader, name: str, epsilon: float, size: int | None = None
    ) -> None:
        self._kernels = loader.kernels
        self._epsilon = float(epsilon)
        size = size or loader.spec.hidden_size
        weight_name = loader.find_name(f"{name}.gamma", f"{name}.weight")
        bias_name = loader.find_name(f"{name}.beta", f"{name}.bias")
        self._weight = loader.load_tensor(weight_name, size, dtype=torch.float32)
        self._bias = loader.load_tensor(bias_name, size, dtype=torch.float32)

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.layer_norm(x, self._weight, self._bias, self._epsilon)


class QKNormAcrossHeads:
    """One RMS norm over all of a token's query heads, and one over all its key heads.

    It takes and returns the output of QKVParallelLinear. Tensor ranks must gather the heads first.
    """

    def __init__(self, loader: WeightLoader, prefix: str, epsilon: float) -> None:
        spec = loader.spec
        self._kernels = loader.kernels
        self._communicator = loader.communicator
        self._epsilon = float(epsilon)
        self._q_weight = _load_weight(loader, f"{prefix}.q_norm", spec.q_size)
        k_weight = _load_weight(loader, f"{prefix}.k_norm", spec.num_kv_heads * spec.head_dim)
        # The weight must line up with the gathered keys. With more ranks than KV heads, those have
        # each head several times. All are repeated alike, so their mean square stays the same.
        shards = loader.shard.all_shards()[: loader.shard.tp_size]
        k_rows = [head_rows(shard.kv_heads(spec.num_kv_heads), spec.head_dim) for shard in shards]
        self._k_weight = torch.cat([k_weight[rows.start : rows.stop] for rows in k_rows])
        self._sizes = [spec.q_size // len(shards), len(k_rows[0]), len(k_rows[0])]

    def __call__(self, qkv: Tensor) -> Tensor:
        return self._kernels.run_eager(self._normalize, qkv, sum(self._sizes))

    def _normalize(self, qkv: Tensor) -> Tensor:
        q, k, v = qkv.split(self._sizes, dim=1)
        return torch.cat([self._norm(q, self._q_weight), self._norm(k, self._k_weight), v], dim=1)

    def _norm(self, heads: Tensor, weight: Tensor) -> Tensor:
        communicator = self._communicator
        all_heads = communicator.all_gather(heads, len(weight)) if communicator.tp_group else heads
        normed = self._kernels.rms_norm(all_heads.contiguous(), weight, self._epsilon)
        return normed.chunk(communicator.shard.tp_size, dim=1)[communicator.shard.tp_rank]


def load_head_norms(
    loader: WeightLoader, prefix: str, epsilon: float, offset: float = 0
) -> HeadNorms:
    """Loads `q_norm` and `k_norm`, which Attention applies to each head on its own."""
    q_weight = _load_weight(loader, f"{prefix}.q_norm", loader.spec.head_dim)
    k_weight = _load_weight(loader, f"{prefix}.k_norm", loader.spec.head_dim)
    return HeadNorms(q_weight + offset, k_weight + offset, float(epsilon))


def unit_head_norms(loader: WeightLoader, epsilon: float) -> HeadNorms:
    """Returns head norms that have no weights."""
    ones = torch.ones(loader.spec.head_dim, device=loader.kernels.device)
    return HeadNorms(ones, ones, float(epsilon))


def load_qkv_norm(
    loader: WeightLoader, prefix: str, epsilon: float, head_dim: int, num_kv_heads: int
) -> GroupedRMSNorm:
    """Loads a norm of each head of a row's queries, keys and values. The values' has no weights.

    With no KV heads, a row has only queries.
    """
    num_heads = len(loader.shard.local_range(loader.spec.num_heads))
    weights = [_load_weight(loader, f"{prefix}.q_norm", head_dim)] * num_heads
    if num_kv_heads:
        k_weight = _load_weight(loader, f"{prefix}.k_norm", head_dim)
        num_local = len(loader.shard.kv_heads(num_kv_heads))
        weights += [k_weight] * num_local + [torch.ones_like(k_weight)] * num_local
    return GroupedRMSNorm(loader, torch.stack(weights), epsilon)


def _load_weight(loader: WeightLoader, name: str, size: int) -> Tensor:
    return loader.load_tensor(f"{name}.weight", size, dtype=torch.float32)
