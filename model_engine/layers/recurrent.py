"""The recurrent blocks: the gated delta net of Qwen3-Next and Qwen3.5, and Mamba 2.

`kernels/recurrent_backend.py` has their equations. Tensor ranks shard them by key head.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from model_engine.checkpoint.reader import MatrixShard
from model_engine.config.cache_spec import RecurrentSpec
from model_engine.config.model_config import UnsupportedModelError
from model_engine.kernels.activation import Gate
from model_engine.kernels.recurrent_backend import VALUE_DIM_STEP, RecurrentWeights
from model_engine.layers.forward_context import ForwardContext
from model_engine.layers.linear import (
    LinearBase,
    RowParallelLinear,
    cut_rows,
    head_rows,
    section_by_head,
)
from model_engine.layers.norm import GroupedRMSNorm
from model_engine.loader.weight_loader import WeightLoader


class RecurrentCore:
    """A layer's convolution and recurrence over its cached state, for this rank's heads.

    A checkpoint has the convolution's channels as queries, keys and values. Mamba's has them in the
    reverse order, and has a skip connection too.
    """

    def __init__(
        self, loader: WeightLoader, prefix: str, layer: int, is_mamba: bool, conv_bias: bool = False
    ) -> None:
        [self._cache_index] = loader.spec.cache.indices(layer)
        spec = loader.spec.cache.layers[self._cache_index]
        assert isinstance(spec, RecurrentSpec)
        if spec.value_dim % VALUE_DIM_STEP:
            raise UnsupportedModelError(
                f"a recurrent layer's value heads have the size {spec.value_dim}, "
                f"which is no multiple of {VALUE_DIM_STEP}"
            )
        self._backend = loader.kernels.recurrent
        self.spec = spec
        self.key_heads = loader.shard.local_range(spec.num_key_heads)
        self.value_heads = head_rows(self.key_heads, spec.values_per_key)
        self.num_value_heads = spec.num_key_heads * spec.values_per_key  # of the whole model
        self.value_size = self.num_value_heads * spec.value_dim
        self.num_channels = spec.num_key_heads * spec.conv_channels
        self.channels = self._find_channels(is_mamba)

        def load_sections(name: str, shape: tuple[int, ...], sections: Sequence[range]) -> Tensor:
            whole = loader.load_tensor(f"{prefix}.{name}", *shape, dtype=torch.float32)
            return torch.cat([whole[rows.start : rows.stop] for rows in sections])

        def load_per_head(name: str) -> Tensor:
            return load_sections(name, (self.num_value_heads,), [self.value_heads])

        conv_shape = self.num_channels, 1, spec.conv_width
        conv_weight = load_sections("conv1d.weight", conv_shape, self.channels)[:, 0].T.contiguous()
        bias = torch.zeros_like(conv_weight[0])
        if conv_bias:
            bias = load_sections("conv1d.bias", (self.num_channels,), self.channels)
        self._weights = RecurrentWeights(
            spec=replace(spec, num_key_heads=len(self.key_heads)),
            conv_weight=conv_weight,
            conv_bias=bias,
            dt_bias=load_per_head("dt_bias"),
            # float32's exp may round its last bit differently from one machine to the next.
            decay_rates=load_per_head("A_log").double().exp().float(),
            skip=load_per_head("D") if is_mamba else None,
        )

    def __call__(self, qkv: Tensor, gates: Tensor, context: ForwardContext) -> Tensor:
        states, attn_metadata = context.get_cache(self._cache_index)
        return self._backend.scan(qkv, gates, self._weights, states, attn_metadata)

    def _find_channels(self, is_mamba: bool) -> list[range]:
        """Returns where this rank's queries, keys and values are among the channels."""
        key_size = self.spec.num_key_heads * self.spec.key_dim
        starts = [0, key_size, 2 * key_size]
        if is_mamba:
            starts = [self.value_size + key_size, self.value_size, 0]
        keys = head_rows(self.key_heads, self.spec.key_dim)
        values = head_rows(self.value_heads, self.spec.value_dim)
        return list(map(_shift, [keys, keys, values], starts))


class GatedDeltaNet:
    """A gated delta net block. With `is_fused`, its inputs are stored as in Qwen3-Next."""

    def __init__(self, loader: WeightLoader, prefix: str, layer: int, is_fused: bool) -> None:
        hidden_size = loader.spec.hidden_size
        self._kernels = loader.kernels
        self.core = core = RecurrentCore(loader, prefix, layer, is_mamba=False)
        shard_inputs = _shard_fused_inputs if is_fused else _shard_separate_inputs
        qkv, z, gates = shard_inputs(prefix, core, hidden_size)
        self.qkv_proj = LinearBase(loader, qkv)
        self.z_proj = LinearBase(loader, z)
        self.gates_proj = LinearBase(loader, gates)
        norm_weight = loader.read(f"{prefix}.norm.weight", core.spec.value_dim)
        self.norm = GroupedRMSNorm(
            loader, norm_weight.expand(len(core.value_heads), -1), loader.config.rms_norm_eps
        )
        self.out_proj = RowParallelLinear(
            loader, f"{prefix}.out_proj", core.value_size, hidden_size
        )

    def __call__(
        self, hidden_states: Tensor, context: ForwardContext, residual: Tensor | None = None
    ) -> Tensor:
        qkv = self.qkv_proj(hidden_states, context)
        output = self.norm(self.core(qkv, self.gates_proj(hidden_states, context), context))
        output = self._kernels.multiply(output, self.z_proj(hidden_states, context), Gate.SILU)
        return self.out_proj(output, context, residual)


class Mamba2:
    """A Mamba 2 block. Its `in_proj` has the output's gate z, the channels, and the time steps."""

    def __init__(
        self, loader: WeightLoader, prefix: str, layer: int, epsilon: float, conv_bias: bool
    ) -> None:
        hidden_size = loader.spec.hidden_size
        self._kernels = loader.kernels
        self.core = core = RecurrentCore(loader, prefix, layer, is_mamba=True, conv_bias=conv_bias)
        values = head_rows(core.value_heads, core.spec.value_dim)
        first_time_step = core.value_size + core.num_channels
        shape = first_time_step + core.num_value_heads, hidden_size

        def load_rows(ranges: Sequence[range], start: int) -> LinearBase:
            shifted = [_shift(rows, start) for rows in ranges]
            return LinearBase(loader, cut_rows(f"{prefix}.in_proj", shape, shifted))

        self.z_proj = load_rows([values], 0)
        self.qkv_proj = load_rows(core.channels, core.value_size)
        self.dt_proj = load_rows([core.value_heads], first_time_step)
        norm_weight = loader.read(f"{prefix}.norm.weight", core.value_size)
        by_group = norm_weight.view(core.spec.num_key_heads, -1)
        self.norm = GroupedRMSNorm(
            loader, by_group[core.key_heads.start : core.key_heads.stop], epsilon
        )
        self.out_proj = RowParallelLinear(
            loader, f"{prefix}.out_proj", core.value_size, hidden_size
        )

    def __call__(
        self, hidden_states: Tensor, context: ForwardContext, residual: Tensor | None = None
    ) -> Tensor:
        qkv = self.qkv_proj(hidden_states, context)
        output = self.core(qkv, self.dt_proj(hidden_states, context), context)
        output = self._kernels.multiply(output, self.z_proj(hidden_states, context), Gate.SILU)
        return self.out_proj(self.norm(output), context, residual)


# These two return the shards of a gated delta net's queries, keys and values, of its output's gate
# z, and of the inputs of its time steps (`a`) and betas (`b`).


def _shard_separate_inputs(
    prefix: str, core: RecurrentCore, hidden_size: int
) -> list[list[MatrixShard]]:
    values = head_rows(core.value_heads, core.spec.value_dim)
    gate_shape = core.num_value_heads, hidden_size
    return [
        cut_rows(f"{prefix}.in_proj_qkv", (core.num_channels, hidden_size), core.channels),
        cut_rows(f"{prefix}.in_proj_z", (core.value_size, hidden_size), [values]),
        cut_rows(f"{prefix}.in_proj_a", gate_shape, [core.value_heads])
        + cut_rows(f"{prefix}.in_proj_b", gate_shape, [core.value_heads]),
    ]


def _shard_fused_inputs(
    prefix: str, core: RecurrentCore, hidden_size: int
) -> list[list[MatrixShard]]:
    """The two fused modules have all parts of one key head before those of the next."""
    spec = core.spec
    value_size = spec.values_per_key * spec.value_dim

    def split_heads(name: str, sizes: Sequence[int]) -> list[list[MatrixShard]]:
        shape = spec.num_key_heads * sum(sizes), hidden_size
        starts = accumulate(sizes, initial=0)
        return [
            cut_rows(name, shape, section_by_head(core.key_heads, sum(sizes), start, size))
            for start, size in zip(starts, sizes, strict=False)
        ]

    q, k, v, z = split_heads(f"{prefix}.in_proj_qkvz", [spec.key_dim] * 2 + [value_size] * 2)
    b, a = split_heads(f"{prefix}.in_proj_ba", [spec.values_per_key] * 2)
    return [q + k + v, z, a + b]


def _shift(rows: range, distance: int) -> range:
    return range(rows.start + distance, rows.stop + distance)
