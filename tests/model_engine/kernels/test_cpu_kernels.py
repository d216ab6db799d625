"""The CPU kernels against the reference, and against themselves on another number of threads."""

import pytest
import torch

from model_engine.kernels.activation import Gate
from model_engine.kernels.attention_backend import Span
from model_engine.kernels.cpu.backend import CpuKernels
from model_engine.kernels.interface import MoeRouterConfig
from model_engine.kernels.reference import ReferenceKernels
from tests.support import eight_bit_checks
from tests.support.encoder_kernel_checks import ENCODER_ACCURACY_CHECKS, ENCODER_CHECKS
from tests.support.kernel_checks import (
    CHECKS,
    AttentionShape,
    PagedSequences,
    assert_same_bits,
    compare_linear,
    compare_linear_batches,
    randn,
    randn_weight,
)
from tests.support.layer_kernel_checks import LAYER_CHECKS, compare_router

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str),
]


def float32_kernels(dtype, threads):
    """test_cpu_dot_products.py has the checks of the other arithmetic."""
    return CpuKernels(dtype, threads, may_use_dot_products=False)


@pytest.mark.parametrize(
    "check", CHECKS + ENCODER_CHECKS + LAYER_CHECKS, ids=lambda check: check.__name__
)
def test_kernels(check, dtype):
    check(float32_kernels(dtype, threads=2), dtype)


@pytest.mark.parametrize(
    "check", ENCODER_ACCURACY_CHECKS[2:] + LAYER_CHECKS, ids=lambda check: check.__name__
)
def test_the_reference(check, dtype):
    check(ReferenceKernels(dtype, torch.device("cpu")), dtype)


@pytest.mark.parametrize(("start", "length", "num_tree_slots"), [(5, 3, 2), (5, 3, 9), (70, 1, 65)])
def test_tree_slots_that_do_not_fit_their_span_are_refused(dtype, start, length, num_tree_slots):
    span = Span(start, length, range(5), tree_slots=tuple(range(num_tree_slots)))
    with pytest.raises(ValueError, match="tree_slots must cover"):
        float32_kernels(dtype, threads=1).attention.build_metadata([span], 16)


def test_experts(dtype):
    eight_bit_checks.check_experts(float32_kernels(dtype, threads=2), dtype)


def test_experts_with_more_rows_than_one_batch_takes(dtype):
    kernels = float32_kernels(dtype, threads=2)
    compare_router(kernels, dtype, 3, MoeRouterConfig(2, True), rows=310)
    # These rows would fit one batch, but they repeat their experts.
    compare_router(kernels, dtype, 4, MoeRouterConfig(4, True), rows=80, gives_ids=True)


def test_threads_change_no_bit(dtype):
    def results(threads):
        kernels = float32_kernels(dtype, threads)
        x = randn(torch.float32, 130, 300)
        sequences = PagedSequences(kernels, dtype, AttentionShape(6, 2, 24, 5), [150, 9])
        return {
            "attend": torch.cat(sequences.step((0, 0, 150), (1, 0, 9))),
            "linear": kernels.linear(x, kernels.pack(randn_weight(dtype, 300, 300), x[0]), x),
            "rms_norm": kernels.rms_norm(x, x[0], 1e-5),
            "gated linear": kernels.linear(
                x, kernels.pack(randn_weight(dtype, 300, 300), gate=Gate.SILU)
            ),
        }

    on_one = results(1)
    for name, on_three in results(3).items():
        assert_same_bits(on_three, on_one[name], name)


def test_linear_with_every_tile_height(dtype):
    for rows in range(1, 26):
        compare_linear(float32_kernels(dtype, threads=2), dtype, rows, outputs=83, inputs=40)


def test_linear_with_more_rows_than_one_job_takes(dtype):
    compare_linear(float32_kernels(dtype, threads=2), dtype, rows=101, outputs=70, inputs=2100)
    compare_linear_batches(
        float32_kernels(dtype, threads=2), dtype, rows=101, outputs=70, inputs=2100
    )


def test_tensors_that_a_kernel_would_misread_are_refused(dtype):
    kernels = float32_kernels(dtype, threads=1)
    x = randn(dtype, 8, 8)
    for unfit in (x.T, x.half()):
        with pytest.raises(ValueError, match="contiguous tensor of"):
            kernels.linear(unfit, kernels.pack(x))
