"""Checks of the CPU kernels that use dot-product instructions, whether real or emulated.

Run it as a module, with BATON_CPU_TILES set to a unit that has some. The oracles here round their
inputs as the instructions do, and then compute in float64. The checks that every back end must
pass run too, with the tolerance of bfloat16.
"""

import math

import torch

from baton.messages import SlidingWindow
from model_engine.kernels.activation import Gate
from model_engine.kernels.cpu.backend import CpuKernels
from model_engine.kernels.cpu.blocking import choose_blocking
from model_engine.kernels.cpu.machine import AMX, UNIT
from model_engine.kernels.interface import MoeRouterConfig
from model_engine.kernels.scaled_weight import quantize
from tests.support import eight_bit_checks, layer_kernel_checks
from tests.support.encoder_kernel_checks import ENCODER_CHECKS
from tests.support.kernel_checks import (
    CHECKS,
    AttentionShape,
    PagedSequences,
    assert_rows_independent,
    assert_same_bits,
    randn,
    randn_weight,
)

DTYPE = torch.bfloat16
# These cover every tile height, a second band, and a second block of rows.
ROW_COUNTS = [*range(1, 19), 32, 33, 50, 170]


def assert_as_close_as_float32(actual, expected, case):
    torch.testing.assert_close(
        actual.double(), expected, rtol=2e-5, atol=2e-5, msg=lambda details: f"{case}: {details}"
    )


def check_linear_rounds_only_its_inputs(kernels):
    for outputs, inputs in (83, 75), (40, 1100):
        x = randn(torch.float32, 170, inputs)
        weight = randn_weight(DTYPE, outputs, inputs)
        matrix = kernels.pack(weight)
        expected = x.to(DTYPE).double() @ weight.double().T
        for rows in ROW_COUNTS:
            assert_as_close_as_float32(kernels.linear(x[:rows], matrix), expected[:rows], rows)


def check_int8_quantizes_each_64_inputs(kernels):
    """The inputs are nearly multiples of their scale, so that no rounding is a close call."""
    for outputs, inputs in (83, 150), (40, 640):
        integers = randn(torch.float32, 170, inputs, scale=40).round().clamp(-126, 126)
        integers[:, ::64] = -127
        scales = randn(torch.float32, 170, math.ceil(inputs / 64), seed=5).exp() / 100
        exact = integers * scales.repeat_interleave(64, 1)[:, :inputs]
        noise = 0.3 * randn(torch.float32, 170, inputs, seed=6).clamp(-1, 1) * (integers != -127)
        x = exact + noise * scales.repeat_interleave(64, 1)[:, :inputs]
        exact[7] = x[7] = 0
        weight = quantize(randn_weight(DTYPE, outputs, inputs), torch.int8, 64)
        matrix = kernels.pack(weight)
        expected = exact.double() @ weight.dequantize().double().T
        for rows in ROW_COUNTS:
            assert_as_close_as_float32(kernels.linear(x[:rows], matrix), expected[:rows], rows)
        token_ids = torch.tensor([outputs - 1, 0, 17])
        embeddings = kernels.embed(token_ids, matrix)
        assert_same_bits(embeddings, weight.dequantize()[token_ids], "embedding")
    assert_rows_independent(lambda part: kernels.linear(x[part], matrix), 70)
    x[1, 70] = torch.nan
    x[2, 3] = torch.inf
    assert kernels.linear(x[:4], matrix).isnan().all(1).tolist() == [False, True, True, False]


def check_prefetches_stay_within_the_lists_of_slices(kernels):
    for inputs in 20, 1100:
        weight = randn_weight(DTYPE, 83, inputs)
        for matrix in kernels.pack(weight), kernels.pack(quantize(weight, torch.int8, 64)):
            for rows in ROW_COUNTS:
                blocking = choose_blocking(rows, matrix)
                assert matrix.num_panels + blocking.panels_ahead <= len(matrix.panels)
                assert matrix.num_segments + blocking.segments_ahead <= len(matrix.segments)


def check_int8_experts_equal_their_linear_layers(kernels):
    def weights(outputs, inputs):
        return [
            quantize(randn(DTYPE, outputs, inputs, seed=seed), torch.int8, 64) for seed in range(3)
        ]

    inner = weights(2 * 75, 70)
    outer = weights(70, 75)
    x = randn(torch.float32, 60, 70)
    logits = randn(torch.float32, 60, 3, seed=9)
    packed = kernels.pack_experts(inner, Gate.SILU), kernels.pack_experts(outer)
    actual = kernels.fused_moe(x, logits, MoeRouterConfig(1, True), *packed, None)
    for expert in range(3):
        hidden = kernels.linear(x, kernels.pack(inner[expert], gate=Gate.SILU))
        expected = kernels.linear(hidden, kernels.pack(outer[expert]))
        is_routed = logits.argmax(1) == expert
        assert_same_bits(actual[is_routed], expected[is_routed], expert)


def check_attention_rounds_only_queries_and_weights(kernels):
    """A weight that is nearly a tie may round the other way, so a few outputs are further off."""
    length = 300
    sequences = PagedSequences(kernels, DTYPE, AttentionShape(1, 1, 72, 16), [length])
    sequences.cos_sin[:, 0] = 1
    sequences.cos_sin[:, 1] = 0
    queries, keys, values = sequences.qkv[0].unbind(1)
    scaled = (queries * (math.log2(math.e) / math.sqrt(72))).to(DTYPE)
    scores = scaled.double() @ keys.double().T
    scores.masked_fill_(torch.ones(length, length).triu(1) > 0, -torch.inf)
    weights = (scores - scores.amax(1, keepdim=True)).exp2()
    expected = weights.to(DTYPE).double() @ values.double() / weights.sum(1, keepdim=True)
    errors = (sequences.step((0, 0, length))[0] - expected).abs()
    assert errors.mean() < 1e-6
    assert errors.max() < 5e-4


def check_long_attention_ignores_block_size_and_chunking(kernels):
    """The context takes several passes, and a window leaves whole segments out."""
    for window in None, SlidingWindow(140, 3), SlidingWindow(40, 35):
        whole = PagedSequences(kernels, DTYPE, AttentionShape(3, 1, 40, 16, window), [300])
        expected = whole.step((0, 0, 300))[0]
        for tokens_per_block in 7, 48:
            shape = AttentionShape(3, 1, 40, tokens_per_block, window)
            sequences = PagedSequences(kernels, DTYPE, shape, [300])
            for start, end in (0, 77), (77, 78), (78, 201), (201, 202), (202, 299), (299, 300):
                actual = sequences.step((0, start, end))[0]
                assert_same_bits(actual, expected[start:end], (shape, start))


def run_all():
    kernels = CpuKernels(DTYPE, threads=2)
    assert kernels.uses_dot_products
    own_checks = [
        check_linear_rounds_only_its_inputs,
        check_int8_quantizes_each_64_inputs,
        check_prefetches_stay_within_the_lists_of_slices,
        check_attention_rounds_only_queries_and_weights,
        check_long_attention_ignores_block_size_and_chunking,
    ]
    # AMX multiplies int8 by the other unit's instruction. Its linear layer covers its taller bands.
    if UNIT != AMX:
        own_checks.append(check_int8_experts_equal_their_linear_layers)
    for check in own_checks:
        check(kernels)
        print(check.__name__, flush=True)
    for check in (
        *CHECKS,
        *ENCODER_CHECKS,
        layer_kernel_checks.check_experts_with_biases_and_each_epilogue,
        layer_kernel_checks.check_batched_linear,
        layer_kernel_checks.check_learned_sinks_chunks_and_shared_kv,
        eight_bit_checks.check_experts,
    ):
        check(kernels, DTYPE)
        print(check.__name__, flush=True)


if __name__ == "__main__":
    run_all()
