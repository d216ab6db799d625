"""The CUDA back end on a real GPU."""

import pytest
import torch

from model_engine.kernels.cuda.backend import CudaKernels
from model_engine.kernels.interface import Span
from tests.support import kernel_checks
from tests.support.decoder_check import check_decoder_matches_reference
from tests.support.kernel_checks import AttentionShape, PagedSequences

GPU = torch.device("cuda", 0)
DTYPES = [torch.bfloat16, torch.float16, torch.float32]

LLAMA_8B_ATTENTION = AttentionShape(query_heads=32, kv_heads=8, head_size=128, tokens_per_block=16)
LLAMA_8B_MATRICES = {"qkv": (6144, 4096), "output": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)}
LLAMA_8B_VOCABULARY = 128256


@pytest.fixture
def kernels():
    return CudaKernels(torch.bfloat16, GPU, deterministic=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("check", kernel_checks.CHECKS)
def test_deterministic(check, dtype):
    check(CudaKernels(dtype, GPU, deterministic=True), dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_cublas_linear(dtype):
    kernel_checks.check_linear_matches_reference(CudaKernels(dtype, GPU, deterministic=False), dtype)


@pytest.mark.parametrize("shape", LLAMA_8B_MATRICES.values(), ids=LLAMA_8B_MATRICES.keys())
def test_llama_linear(kernels, shape):
    kernel_checks.compare_linear(kernels, torch.bfloat16, 70, *shape)
    kernel_checks.compare_linear_batches(kernels, torch.bfloat16, 300, *shape)


def test_llama_logits_past_two_billion_elements(kernels):
    rows = 2**31 // LLAMA_8B_VOCABULARY + 2
    generator = torch.Generator(GPU).manual_seed(0)
    x = torch.randn(rows, 4096, dtype=torch.bfloat16, device=GPU, generator=generator)
    weight = torch.randn(LLAMA_8B_VOCABULARY, 4096, dtype=torch.bfloat16, device=GPU, generator=generator) / 64
    last_logits = kernels.linear(x, kernels.pack(weight))[-2:]
    kernel_checks.assert_close(kernels, last_logits, (x[-2:].float() @ weight.float().T).cpu(), "the last rows")


def test_llama_rms_norm(kernels):
    kernel_checks.compare_rms_norm(kernels, torch.bfloat16, rows=300, width=4096)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_llama_attention(dtype):
    kernels = CudaKernels(dtype, GPU, deterministic=True)
    kernel_checks.compare_attention(kernels, dtype, LLAMA_8B_ATTENTION, length=2100)
    kernel_checks.compare_chunkings(kernels, dtype, LLAMA_8B_ATTENTION, length=1100)


@pytest.mark.parametrize(
    "shape", [AttentionShape(7, 1, 16, 5), AttentionShape(9, 3, 64, 16), AttentionShape(1, 1, 256, 32)], ids=str
)
def test_other_tilings_ignore_chunking(kernels, shape):
    kernel_checks.compare_chunkings(kernels, torch.bfloat16, shape, length=600)


def test_last_blocks_of_a_pool_past_two_billion_elements(kernels):
    small, large = (PagedSequences(kernels, torch.bfloat16, LLAMA_8B_ATTENTION, [200]) for _ in range(2))
    skipped_blocks = 2**31 // small.cache[0].numel()
    large.cache = small.cache.new_full((skipped_blocks + len(small.cache), *small.cache.shape[1:]), torch.nan)
    large.tables = [[skipped_blocks + block for block in table] for table in small.tables]
    for chunk in [(0, 0, 199), (0, 199, 200)]:
        kernel_checks.assert_same_bits(large.step(chunk)[0], small.step(chunk)[0], f"chunk {chunk}")
    assert large.cache[:skipped_blocks].isnan().all()


def test_paging_never_waits_for_the_device(kernels):
    sequences = PagedSequences(kernels, torch.bfloat16, LLAMA_8B_ATTENTION, [40])
    (expected,) = sequences.step((0, 0, 40))
    qkv = kernel_checks.place(kernels, sequences.qkv[0])
    torch.cuda.set_sync_debug_mode("error")
    try:
        paging = kernels.plan_paging([Span(0, 40, sequences.tables[0])], LLAMA_8B_ATTENTION.tokens_per_block)
        kernels.write_kv(qkv, sequences.cache, paging)
        actual = kernels.attend(qkv, sequences.cache, paging)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    kernel_checks.assert_same_bits(actual, expected, "the repeated step")


@pytest.mark.parametrize("deterministic", [True, False])
def test_a_whole_decoder(deterministic):
    check_decoder_matches_reference(CudaKernels(torch.float32, torch.device("cuda"), deterministic))
