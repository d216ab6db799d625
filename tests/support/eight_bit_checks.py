"""Kernel checks for MoE, 8-bit weights and an FP8 KV cache. See kernel_checks.py."""

import math
from functools import partial

import torch

from model_engine.kernels.activation import Gate
from model_engine.kernels.attention_backend import Span
from model_engine.kernels.interface import MoeRouterConfig
from model_engine.kernels.reference import ReferenceKernels
from model_engine.kernels.scaled_weight import FP8, ScaledWeight, quantize
from tests.support.kernel_checks import (
    REFERENCE,
    AttentionShape,
    assert_close,
    assert_rows_independent,
    assert_same_bits,
    compare_attention,
    compare_chunkings,
    randn,
    to_activation,
)

# This bounds a row's error, relative to its norm. It allows for an input that rounds to the next
# FP8 number, but not for all of them doing so.
_MAX_FP8_INPUT_ERROR = 0.02


class Fp8InputReference(ReferenceKernels):
    """A reference that quantises a matmul's inputs, as a GPU that computes in FP8 does.

    There is a scale for each 128 inputs, or for each of the weight's groups of 32 or more.

    An expert's hidden activations are stored in `dtype` before they are quantised. That first
    rounding moves some of them to the next FP8 number, which in bfloat16 alone changes a row by up
    to 0.027 of its norm.
    """

    def __init__(self, dtype):
        super().__init__(torch.float32, REFERENCE.device)
        self._stored_as = dtype

    def pack(self, weight, *args, **kwargs):
        group = math.gcd(128, weight.group if weight.scales.shape[1] > 1 else 0)
        return super().pack(weight, *args, **kwargs)._replace(group=group)

    def linear(self, x, matrix, *args):
        x = x.to(self._stored_as).float()
        if matrix.group >= 32:
            x = quantize(x, FP8, matrix.group).dequantize()
        return super().linear(x, matrix, *args)


def make_reference(dtype, rounds_inputs):
    return Fp8InputReference(dtype) if rounds_inputs else REFERENCE


def randn_scaled_weight(stored_as, outputs, inputs, group, seed=0):
    """Returns a random 8-bit weight, whose outputs are of about unit size."""
    values = randn(torch.float32, outputs, inputs, seed=seed + 1, scale=30).clamp(-127, 127)
    num_groups = -(-inputs // group)
    scales = 0.2 + randn(torch.float32, outputs, num_groups, seed=seed + 2).abs().clamp(max=1)
    return ScaledWeight(values.to(stored_as), scales / 30 / inputs**0.5, group)


def assert_near(kernels, actual, expected, case, rounds_inputs):
    if not rounds_inputs:
        # The tolerance is looser because a gate multiplies two rounded values.
        return assert_close(kernels, actual / 2, expected / 2, case)
    errors = (actual.float().cpu() - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < _MAX_FP8_INPUT_ERROR, (case, errors.max())


def check_scaled_weights(kernels, dtype, stored_as=FP8, rounds_inputs=False):
    reference = make_reference(dtype, rounds_inputs)
    for rows, outputs, inputs, group in [
        (1, 64, 150, 150),
        (13, 70, 80, 16),
        (70, 140, 300, 128),
        (3, 96, 96, 32),
    ]:
        weight = randn_scaled_weight(stored_as, outputs, inputs, group)
        bias = randn(dtype, outputs, seed=2)
        x = randn(dtype, rows, inputs)
        for gate, residual in (Gate.NONE, randn(dtype, rows, outputs, seed=3)), (Gate.SILU, None):
            residual_in = None if residual is None else to_activation(kernels, residual)
            actual = kernels.linear(
                to_activation(kernels, x), kernels.pack(weight, bias, gate), residual_in
            )
            expected = reference.linear(x, reference.pack(weight, bias, gate), residual)
            assert_near(
                kernels, actual, expected, (rows, outputs, inputs, group, gate), rounds_inputs
            )
        token_ids = torch.tensor([outputs - 1, 0, 17])
        actual = kernels.embed(token_ids.to(kernels.device), kernels.pack(weight))
        assert_close(kernels, actual, weight.dequantize()[token_ids], "embedding")
    x = randn(torch.float32, 70, 300)
    matrix = kernels.pack(randn_scaled_weight(stored_as, 70, 300, 64))
    assert_rows_independent(
        lambda part: kernels.linear(to_activation(kernels, x[part]), matrix), 70
    )


def check_experts(kernels, dtype, stored_as=None, rounds_inputs=False):
    def weights(outputs, inputs):
        if stored_as:
            return [randn_scaled_weight(stored_as, outputs, inputs, 32, seed) for seed in range(6)]
        return [randn(dtype, outputs, inputs, seed=seed, scale=inputs**-0.5) for seed in range(6)]

    def run_moe(backend, router_config, with_residual, part):
        inner = backend.pack_experts(weights(2 * 75, 70), Gate.SILU)
        outer = backend.pack_experts(weights(70, 75))
        residual_in = to_activation(backend, residual[part]) if with_residual else None
        return backend.fused_moe(
            to_activation(backend, x[part]),
            to_activation(backend, logits[part]),
            router_config,
            inner,
            outer,
            residual_in,
        )

    reference = make_reference(dtype, rounds_inputs)
    x = randn(dtype, 80, 70)
    residual = randn(dtype, 80, 70, seed=8)
    logits = randn(dtype, 80, 6, seed=9)
    logits[:, 1] = 2  # this expert gets more rows than any tile has
    logits[:, 4] = -9  # this expert gets none
    logits[3] = 0  # a tie
    for router_config, with_residual in (
        (MoeRouterConfig(2, True), False),
        (MoeRouterConfig(3, False), True),
    ):
        actual = run_moe(kernels, router_config, with_residual, slice(80))
        expected = run_moe(reference, router_config, with_residual, slice(80))
        assert_near(kernels, actual, expected, router_config, rounds_inputs)
    assert_rows_independent(partial(run_moe, kernels, router_config, with_residual), 80)
    x[5] = logits[5] = torch.nan
    beside_nan = run_moe(kernels, router_config, with_residual, slice(9))
    assert beside_nan[5].isnan().all()
    assert_same_bits(beside_nan[6:], actual[6:9], "beside a row of NaN")


def check_fp8_kv_is_rounded_as_torch_does(kernels, dtype):
    """Covers every FP8 number, the ties between them, their neighbours, and values out of range.

    Attention over a single token returns its value, which shows what the cache holds.
    """
    exact = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (exact[1:] + exact[:-1]) / 2
    numbers = torch.cat(
        [exact, ties, ties * 1.01, ties * 0.99, torch.tensor([449, 470, 500, 6e4, 1e-6, 0, 0])]
    )
    values = torch.cat([numbers, -numbers]).to(dtype).float().view(16, 1, 64)
    qkv = to_activation(kernels, torch.cat([torch.zeros(16, 2, 64), values], dim=1))
    cache = torch.zeros(17, 2, 1, 16, 64, dtype=FP8, device=kernels.device)
    attn_metadata = kernels.attention.build_metadata(
        [Span(0, 1, [block]) for block in range(16)], 16
    )
    kernels.attention.rotate_and_store(qkv, None, cache, attn_metadata)
    assert torch.equal(
        kernels.attention.attend(qkv, cache, attn_metadata).float().cpu(),
        values[:, 0].clamp(-448, 448).to(FP8).float(),
    )


def check_attention_over_fp8_kv(kernels, dtype):
    for shape in AttentionShape(9, 3, 64, 16), AttentionShape(2, 1, 24, 5):
        compare_attention(kernels, FP8, shape, 37)
    compare_chunkings(kernels, FP8, shape, 40)


WEIGHT_CHECKS = [check_scaled_weights, partial(check_experts, stored_as=FP8)]
OTHER_CHECKS = [check_experts, check_fp8_kv_is_rounded_as_torch_does, check_attention_over_fp8_kv]
