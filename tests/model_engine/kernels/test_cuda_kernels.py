"""The Triton kernels without a GPU, run in Triton's interpreter."""

from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from baton.messages import SlidingWindow
from model_engine.kernels.activation import Gate
from model_engine.kernels.cuda import fp8, tiles
from model_engine.kernels.cuda.attention_metadata import SEGMENT_KEYS
from model_engine.kernels.cuda.backend import CudaKernels
from model_engine.kernels.cuda.block_copy import copy_blocks
from model_engine.kernels.cuda.cublas import Cublas
from model_engine.kernels.cuda.matmul import fixed_order_linear
from model_engine.kernels.cuda.ordered_sum import ordered_sum
from model_engine.kernels.cuda.tiles import Operands
from model_engine.kernels.scaled_weight import FP8, quantize
from tests.support import (
    eight_bit_checks,
    encoder_kernel_checks,
    kernel_checks,
    layer_kernel_checks,
)
from tests.support.interpreter import interpreter_process

pytestmark = pytest.mark.slow


CPU = torch.device("cpu")
ACCURACY_CHECKS = [
    *kernel_checks.ACCURACY_CHECKS,
    *encoder_kernel_checks.ENCODER_ACCURACY_CHECKS,
    eight_bit_checks.check_scaled_weights,
    eight_bit_checks.check_fp8_kv_is_rounded_as_torch_does,
]
INVARIANCE_CHECKS = (
    kernel_checks.INVARIANCE_CHECKS + encoder_kernel_checks.ENCODER_INVARIANCE_CHECKS
)


def interpret(check, dtype):
    check(CudaKernels(dtype, CPU, deterministic=True), dtype)


@pytest.fixture(scope="module")
def interpreter():
    with interpreter_process() as process:
        yield process


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("check", ACCURACY_CHECKS)
def test_accuracy_interpreted(interpreter, check, dtype):
    interpreter.submit(interpret, check, dtype).result()


@pytest.mark.parametrize("check", layer_kernel_checks.LAYER_CHECKS)
def test_layer_variants_interpreted(interpreter, check):
    interpreter.submit(interpret, check, torch.float32).result()


@pytest.mark.parametrize("check", INVARIANCE_CHECKS)
def test_invariance_interpreted(interpreter, check):
    """Only float32 runs: every dtype is summed in one order, and rounding would hide a fault."""
    interpreter.submit(interpret, check, torch.float32).result()


@pytest.mark.parametrize(
    ("stored_as", "dtype"), [(None, torch.float32), (FP8, torch.float16)], ids=str
)
def test_experts_interpreted(interpreter, stored_as, dtype):
    interpreter.submit(
        interpret, partial(eight_bit_checks.check_experts, stored_as=stored_as), dtype
    ).result()


def test_attention_over_fp8_kv_interpreted(interpreter):
    interpreter.submit(
        interpret, eight_bit_checks.check_attention_over_fp8_kv, torch.float16
    ).result()


def compute_in_fp8(kernels, dtype, check):
    with mock.patch.object(fp8, "has_fp8", return_value=True):
        check(kernels, dtype, rounds_inputs=True)
        with pytest.raises(AssertionError, match="not close"):
            check(kernels, dtype, rounds_inputs=False)


@pytest.mark.parametrize("check", eight_bit_checks.WEIGHT_CHECKS)
def test_matmuls_in_fp8_interpreted(interpreter, check):
    interpreter.submit(interpret, partial(compute_in_fp8, check=check), torch.bfloat16).result()


def multiply_with_every_default_tile(kernels, dtype, operands):
    """The interpreter otherwise has one tile. The last tile is partial along every side."""
    rows = 19
    outputs = 72
    inputs = 272
    x = kernel_checks.randn(dtype, rows, inputs)
    in_fp8 = operands == Operands.FP8
    weights = [kernel_checks.randn_weight(dtype, outputs, inputs)]
    if operands != Operands.HALF:
        weights = [
            eight_bit_checks.randn_scaled_weight(FP8, outputs, inputs, group)
            for group in (128, inputs)
        ]
    plain = eight_bit_checks.make_reference(dtype, rounds_inputs=in_fp8)
    defaults = {
        tile_range.tile
        for card in (80, 90, 100)
        for tile_range in tiles.default_matmul_ranges(card, operands, outputs)
    }
    with mock.patch.object(fp8, "has_fp8", return_value=in_fp8):
        for weight in weights:
            expected = plain.linear(x, plain.pack(weight, gate=Gate.SILU))
            for tile in defaults:
                actual = fixed_order_linear(x.to(dtype), kernels.pack(weight, gate=Gate.SILU), tile)
                kernel_checks.assert_close(kernels, actual, expected, tile)


@pytest.mark.parametrize("operands", [Operands.HALF, Operands.FP8, Operands.FP8_WEIGHTS], ids=str)
def test_every_default_tile_interpreted(interpreter, operands):
    check = partial(multiply_with_every_default_tile, operands=operands)
    interpreter.submit(interpret, check, torch.float16).result()


def multiply_by_the_library(kernels, dtype):
    """Checks the FP8 matmul through `torch._scaled_mm`.

    On a CPU that takes only scales by channel. For groups, a fake checks what PyTorch's CUDA source
    requires.
    """

    def by_groups(x, weight, x_scales, weight_scales, out_dtype):
        assert (x_scales.stride(), weight_scales.stride()) == ((1, len(x)), (weight.shape[1], 1))
        x = x.float() * x_scales.repeat_interleave(128, dim=1)
        return (x @ (weight.float() * weight_scales.repeat_interleave(128, dim=0))).to(out_dtype)

    x = kernel_checks.randn(dtype, 3, 384)
    bias = kernel_checks.randn(dtype, 32, seed=2)
    for group, scaled_mm in (384, torch._scaled_mm), (128, by_groups):
        weight = eight_bit_checks.randn_scaled_weight(FP8, 32, 384, group)
        with mock.patch.object(torch, "_scaled_mm", scaled_mm):
            actual = Cublas().scaled_linear(x.to(dtype), kernels.pack(weight, bias))
        expected = quantize(x, FP8, group).dequantize() @ weight.dequantize().T + bias
        kernel_checks.assert_close(kernels, actual, expected, group)


def test_the_librarys_fp8_matmul_interpreted(interpreter):
    interpreter.submit(interpret, multiply_by_the_library, torch.bfloat16).result()


def copy_blocks_there_and_back():
    pool = torch.arange(3 * 9 * 2100).view(3, 9, 2100)
    staged = torch.zeros(3, 2, 2100, dtype=torch.int64)
    other = torch.zeros_like(pool)
    copy_blocks(pool, [7, 2], staged, gathers=True)
    copy_blocks(other, [0, 8], staged, gathers=False)
    assert torch.equal(staged, pool[:, [7, 2]])
    assert torch.equal(other[:, [0, 8]], staged)
    assert not other[:, 1:8].any()


def test_block_copies_interpreted(interpreter):
    interpreter.submit(copy_blocks_there_and_back).result()


def sum_parts_in_order(dtype):
    parts = torch.randn(8, 3, 500, generator=torch.Generator().manual_seed(0))
    # The last part cancels the large first one, so that another order gives other bits.
    parts[0] *= 4096
    parts[-1] = -parts[0]
    parts[:, :, 0] = -0.0
    parts = parts.to(dtype)
    expected = torch.from_numpy(np.add.accumulate(parts.float().numpy())[-1]).to(dtype)
    assert torch.equal(ordered_sum(parts).view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_ordered_sum_interpreted(interpreter, dtype):
    interpreter.submit(sum_parts_in_order, dtype).result()


def split_a_context_of_several_segments(kernels, dtype, window):
    length = 2 * SEGMENT_KEYS + 9
    shape = kernel_checks.AttentionShape(2, 1, 16, 16, window)
    tested = kernel_checks.PagedSequences(kernels, dtype, shape, [length])
    reference = kernel_checks.PagedSequences(kernel_checks.REFERENCE, dtype, shape, [length])
    (whole,) = tested.step((0, 0, length))
    kernel_checks.assert_close(kernels, whole, reference.step((0, 0, length))[0], "one chunk")
    for row in (SEGMENT_KEYS - 1, SEGMENT_KEYS, length - 1):
        kernel_checks.assert_same_bits(tested.step((0, row, row + 1))[0], whole[row : row + 1], row)


@pytest.mark.parametrize("window", [None, SlidingWindow(70)], ids=str)
def test_a_split_decode_equals_prefill_interpreted(interpreter, window):
    interpreter.submit(
        interpret, partial(split_a_context_of_several_segments, window=window), torch.float32
    ).result()
