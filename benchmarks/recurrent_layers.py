"""One random recurrent layer, as Baton and transformers compute it, for the CPU and the GPU."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from model_engine.config.cache_spec import RecurrentSpec
from model_engine.kernels.attention_backend import Span
from model_engine.kernels.interface import Kernels
from model_engine.kernels.recurrent_backend import RecurrentWeights
from model_engine.runner.recurrent_self_check import build_random_recurrent_weights

_TOKENS_PER_BLOCK = 16
_CHUNK_TOKENS = 64


class RecurrentShape(NamedTuple):
    """The sizes and the kind of a recurrent layer."""

    spec: RecurrentSpec
    is_mamba: bool


RELEASED_LAYERS = {
    "Qwen3-Next": RecurrentShape(RecurrentSpec(16, 2, 128, 128, 4), is_mamba=False),
    "Nemotron-H 8B": RecurrentShape(RecurrentSpec(8, 16, 128, 64, 4), is_mamba=True),
    "Nemotron-H 56B": RecurrentShape(RecurrentSpec(8, 32, 256, 64, 4), is_mamba=True),
    "Nemotron Nano 9B": RecurrentShape(RecurrentSpec(8, 16, 128, 80, 4), is_mamba=True),
}


class RecurrentCase:
    """A step of `length` random rows for each sequence, which has one block for its state."""

    def __init__(
        self, shape: RecurrentShape, kernels: Kernels, num_sequences: int, length: int
    ) -> None:
        torch.manual_seed(0)
        device = kernels.device
        dtype = kernels.activation_dtype
        self._kernels = kernels
        self._length = length
        self._weights = build_random_recurrent_weights(shape.spec, shape.is_mamba, device)
        rows = num_sequences * length
        self._x = torch.randn(rows, len(self._weights.conv_bias), dtype=dtype, device=device)
        self._gates = torch.randn(rows, self._weights.num_gates, dtype=dtype, device=device)
        block_shape = shape.spec.block_shape(_TOKENS_PER_BLOCK)
        self.states = torch.randn(num_sequences, *block_shape, device=device)

    def operation(self, start: int = 0) -> Callable[[], Tensor]:
        """Returns Baton's scan to time, with every span starting at the position `start`."""
        num_entries = -(-(start + self._length) // _TOKENS_PER_BLOCK)
        spans = [
            Span(start, self._length, [block] * num_entries) for block in range(len(self.states))
        ]
        attn_metadata = self._kernels.attention.build_metadata(spans, _TOKENS_PER_BLOCK)
        scan = self._kernels.recurrent.scan
        return lambda: scan(self._x, self._gates, self._weights, self.states, attn_metadata)

    def scan_with_transformers(self) -> Tensor:
        """Returns what `operation` does from position 0."""
        x = self._x.unflatten(0, (-1, self._length))
        gates = self._gates.unflatten(0, (-1, self._length))
        return scan_with_transformers(x, gates, self._weights).flatten(0, 1)


def scan_with_transformers(
    x: Tensor, gates: Tensor, weights: RecurrentWeights, chunk_tokens: int = _CHUNK_TOKENS
) -> Tensor:
    """Runs transformers' convolution and chunked scan on inputs of [sequences, tokens, width]."""
    # The imports are here because they are slow, and every GPU row's process imports this module.
    from transformers.models.nemotron_h.modeling_nemotron_h import mamba2_chunk_scan
    from transformers.models.qwen3_next.modeling_qwen3_next import (
        causal_conv1d_fn,
        torch_chunk_gated_delta_rule,
    )

    spec = weights.spec
    keys_size = spec.num_key_heads * spec.key_dim
    conv_weight = weights.conv_weight.T.contiguous()
    convolved = causal_conv1d_fn(x.mT, conv_weight, weights.conv_bias, activation="silu").mT
    query, key, value = convolved.tensor_split([keys_size, 2 * keys_size], dim=2)
    query = query.unflatten(2, (-1, spec.key_dim))
    key = key.unflatten(2, (-1, spec.key_dim))
    value = value.unflatten(2, (-1, spec.value_dim))
    if weights.skip is None:
        dt, beta = gates.chunk(2, dim=2)
        log_decay = -weights.decay_rates * functional.softplus(dt + weights.dt_bias)
        out, _ = torch_chunk_gated_delta_rule(
            query,
            key,
            value,
            g=log_decay,
            beta=beta.sigmoid(),
            chunk_size=chunk_tokens,
            use_qk_l2norm_in_kernel=True,
        )
    else:
        out = mamba2_chunk_scan(
            value,
            gates.float(),
            -weights.decay_rates,
            key,
            query,
            chunk_size=chunk_tokens,
            D=weights.skip,
            dt_bias=weights.dt_bias,
            dt_softplus=True,
        )
    return out.flatten(2)
