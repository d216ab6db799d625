"""The CPU kernels against the reference, and against themselves on another number of threads."""

import numba
import pytest
import torch

from model_engine.kernels.cpu.backend import CpuKernels
from tests.support.kernel_checks import (
    CHECKS,
    AttentionShape,
    PagedSequences,
    assert_same_bits,
    draw,
    draw_weight,
)

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_kernels(check, dtype):
    check(CpuKernels(dtype, threads=2), dtype)


@pytest.mark.skipif(numba.config.NUMBA_NUM_THREADS < 2, reason="needs two cores")
def test_threads_change_no_bit(dtype):
    def results(threads):
        kernels, x = CpuKernels(dtype, threads), draw(torch.float32, 130, 300)
        sequences = PagedSequences(kernels, dtype, AttentionShape(6, 2, 24, 5), [150, 9])
        attended = sequences.step((0, 0, 150), (1, 0, 9))  # first, because planning a step sets the threads
        assert numba.get_num_threads() == threads
        return {
            "attend": torch.cat(attended),
            "linear": kernels.linear(x, kernels.pack(draw_weight(dtype, 300, 300), x[0]), x),
            "rms_norm": kernels.rms_norm(x, x[0], 1e-5),
            "gated linear": kernels.linear(x, kernels.pack(draw_weight(dtype, 300, 300), gated=True)),
        }

    on_one = results(1)
    for name, on_two in results(2).items():
        assert_same_bits(on_two, on_one[name], name)
