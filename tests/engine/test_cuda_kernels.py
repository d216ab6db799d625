"""The Triton kernels without a GPU: run in Triton's interpreter, and compiled for real GPUs but not launched."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import product
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, interpreter_builder

from model_engine.kernels.cuda.backend import CudaKernels
from model_engine.kernels.interface import Span
from tests.support import kernel_checks
from tests.support.decoder_check import check_decoder_matches_reference

CPU = torch.device("cpu")
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
SHARED_MEMORY_BYTES = {80: 163 * 1024, 90: 227 * 1024}  # the most that one program may use, by compute capability


def plain_dot(builder, left, right, sums, *precision):
    """The interpreter's own multiplies bfloat16 as integers, in a BLAS whose order of sums differs from row to row."""
    left, right = (builder.cast_impl(operand, tl.float32).data for operand in (left, right))
    return TensorHandle(sums.data + np.einsum("mk,kn->mn", left, right), tl.float32)


def interpret(check, dtype):
    # Overflow checks are slow, and outside debug mode their results are thrown away.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
    with mock.patch.object(InterpreterBuilder, "create_dot", plain_dot):
        check(CudaKernels(dtype, CPU, deterministic=True), dtype)


@pytest.fixture(scope="module")
def interpreter():
    """A process of its own, because Triton reads TRITON_INTERPRET as it is imported."""
    pytest.importorskip("triton", minversion="3.7")  # older interpreters cannot loop to a run-time bound
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
        with mock.patch.dict("os.environ", TRITON_INTERPRET="1", OMP_NUM_THREADS="1"):
            process.submit(int).result()
        yield process


@pytest.fixture
def compile_for(monkeypatch):
    """Makes each launch compile instead, specialised as it would be on a GPU, and adds the result to a list."""

    def start(capability):
        driver = SimpleNamespace(
            get_current_device=lambda: f"sm_{capability}",
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
        compiled = []

        def launcher(kernel, grid):
            return lambda *args, **options: compiled.append(kernel.run(*args, grid=grid, warmup=True, **options))

        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr(triton.JITFunction, "__getitem__", launcher)
        return compiled

    return start


def launch_paged_kernels(dtype, head_size, spans):
    kernels = CudaKernels(dtype, CPU, deterministic=True)
    qkv = torch.empty(sum(span.length for span in spans), 32 + 2 * 8, head_size, dtype=dtype)
    cache = torch.empty(1, 2, 8, 16, head_size, dtype=dtype)
    paging = kernels.plan_paging(spans, 16)
    kernels.write_kv(qkv, cache, paging)
    kernels.attend(qkv, cache, paging)


def launch_dense_kernels(dtype, rows):
    kernels = CudaKernels(dtype, CPU, deterministic=True)
    x, weight = torch.empty(rows, 1024, dtype=dtype), torch.empty(1024, 1024, dtype=dtype)
    kernels.rms_norm(x, torch.empty(1024), 1e-5)
    kernels.linear(x, kernels.pack(weight))
    kernels.linear(x, kernels.pack(weight, weight[0]), residual=x)


def assert_suits_target(kernel, capability, dtype):
    assert kernel.metadata.shared <= SHARED_MEMORY_BYTES[capability]
    # A float32 product on tensor cores would be TF32.
    tensor_cores_expected = dtype != torch.float32 and kernel.name in ("_attention_kernel", "_linear_kernel")
    assert ("mma." in kernel.asm["ptx"]) == tensor_cores_expected


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("check", kernel_checks.CHECKS)
def test_interpreted(interpreter, check, dtype):
    interpreter.submit(interpret, check, dtype).result()


def test_a_whole_decoder_interpreted(interpreter):
    interpreter.submit(interpret, check_decoder_matches_reference, torch.float32).result()


def test_without_determinism_linear_is_left_to_torch(compile_for):
    compiled = compile_for(90)
    kernels = CudaKernels(torch.float32, CPU, deterministic=False)
    kernel_checks.check_linear_matches_reference(kernels, torch.float32)
    assert not compiled
    assert not kernels.batch_invariant


@pytest.mark.parametrize(
    ("capability", "dtype", "head_size"), [*product([90], DTYPES, [64, 128, 256]), (80, torch.bfloat16, 128)], ids=str
)
def test_paged_kernels_compile(compile_for, capability, dtype, head_size):
    compiled = compile_for(capability)
    launch_paged_kernels(dtype, head_size, [Span(0, 1, [0])])
    assert len(compiled) == 2
    for kernel in compiled:
        assert_suits_target(kernel, capability, dtype)


@pytest.mark.parametrize(("capability", "dtype"), [*product([90], DTYPES), (80, torch.bfloat16)], ids=str)
def test_dense_kernels_compile(compile_for, capability, dtype):
    compiled = compile_for(capability)
    launch_dense_kernels(dtype, rows=1)
    assert len(compiled) == 3
    for kernel in compiled:
        assert_suits_target(kernel, capability, dtype)


def test_every_batch_runs_the_same_binaries(compile_for):
    compiled = compile_for(90)
    for rows in (1, 2, 3, 16, 65):
        launch_dense_kernels(torch.bfloat16, rows)
        launch_paged_kernels(torch.bfloat16, 128, [Span(0, rows, range(rows))])
        launch_paged_kernels(torch.bfloat16, 128, [Span(40, 1, range(3))] * rows)
    assert len({kernel.hash for kernel in compiled}) == 5


def test_a_misaligned_view_is_normed_by_the_same_binary(compile_for):
    compiled = compile_for(90)
    kernels = CudaKernels(torch.bfloat16, CPU, deterministic=True)
    x = torch.empty(3, 100, dtype=torch.bfloat16)
    for view in (x, x[1:]):
        kernels.rms_norm(view, torch.empty(100), 1e-5)
    assert compiled[0].hash == compiled[1].hash
