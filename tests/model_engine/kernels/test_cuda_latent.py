"""The Triton kernels of latent attention without a GPU: interpreted, and compiled for real GPUs."""

import re
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from baton.errors import ConfigError
from baton.messages import SlidingWindow
from benchmarks.gpu.compile_only import compile_only
from model_engine.config.cache_spec import LatentSpec
from model_engine.kernels.attention_backend import Span
from model_engine.kernels.cuda.attention_metadata import AttentionMetadataShape
from model_engine.kernels.cuda.backend import CudaKernels
from model_engine.kernels.latent_backend import LatentCache, LatentKeys
from model_engine.kernels.reference import ReferenceKernels
from model_engine.kernels.scaled_weight import FP8
from model_engine.kv_cache.tensors import KvLayout
from model_engine.runner.latent_self_check import require_correct_latent_attention
from tests.support import latent_checks
from tests.support.compiled_checks import (
    FASTEST_MMA,
    assert_fits_shared_memory,
    assert_no_spills_in_main_loops,
    assert_prefetches,
    assert_tensor_cores,
    assert_well_compiled,
)
from tests.support.interpreter import interpreter_process

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
BF16 = torch.bfloat16
DECODE = Span(0, 1, [0])
PROMPT = Span(0, 2, [0])


@pytest.fixture(scope="module")
def interpreter():
    with interpreter_process() as process:
        yield process


def interpret(check, dtype):
    """Runs a check with metadata that is padded, as a CUDA graph's is."""
    from_spans = AttentionMetadataShape.from_spans

    def padded_shape(spans):
        shape = from_spans(spans)
        return shape._replace(decodes=shape.decodes + 1, tiles=shape.tiles + 1)

    with mock.patch.object(AttentionMetadataShape, "from_spans", padded_shape):
        check(CudaKernels(dtype, CPU, deterministic=True), dtype)


@pytest.mark.parametrize("check", latent_checks.LATENT_CHECKS, ids=lambda check: check.__name__)
def test_interpreted(interpreter, check):
    """Only the check of FP8 runs in bfloat16, whose rounding would hide a fault in the others."""
    dtype = BF16 if check is latent_checks.check_fp8_latent_cache else torch.float32
    interpreter.submit(interpret, check, dtype).result()


def check_padding_rows(kernels, dtype):
    blocks = torch.zeros(2, 1, 1, 4, 8)
    with mock.patch.object(AttentionMetadataShape, "from_spans") as from_spans:
        from_spans.return_value = AttentionMetadataShape(4, 0, 1, 0, 3)
        cache = LatentCache(blocks, kernels.attention.build_metadata([Span(0, 2, [1])], 4))
    kernels.latent.store(torch.ones(4, 8), None, cache)
    assert blocks.sum(-1).flatten().tolist() == [0, 0, 0, 0, 8, 8, 0, 0]
    pooled = kernels.latent.compress(cache, torch.zeros(2, 4), overlaps=False)
    assert pooled.tolist() == [[0] * 4, [1] * 4, [0] * 4, [0] * 4]


def test_padding_rows_touch_no_block(interpreter):
    interpreter.submit(interpret, check_padding_rows, torch.float32).result()


@pytest.mark.parametrize("operation", ["store", "attend", "select_top_k", "compress"])
def test_the_self_check_refuses_a_faulty_kernel(operation):
    layers = [LatentSpec(32, SlidingWindow(8)), LatentSpec(32, tokens_per_entry=4)]
    layout = KvLayout(SimpleNamespace(cache=SimpleNamespace(layers=layers)), BF16, 16)
    kernels = ReferenceKernels(BF16, CPU)
    require_correct_latent_attention(layout, kernels)

    class FaultyKernels(ReferenceKernels):
        latent = kernels.latent

    correct = getattr(kernels.latent, operation)

    def shift_rows(*args, **options):
        if operation == "store":
            return correct(args[0].roll(1, 0), *args[1:])
        return correct(*args, **options).roll(4, 0)

    setattr(FaultyKernels.latent, operation, shift_rows)
    with pytest.raises(ConfigError, match="disagree with PyTorch"):
        require_correct_latent_attention(layout, FaultyKernels(BF16, CPU))


class EmptyStep:
    """The inputs of a step, whose memory is never touched."""

    def __init__(self, spans):
        self.kernels = CudaKernels(BF16, CPU, deterministic=True)
        self.attn_metadata = self.kernels.attention.build_metadata(spans, 128)

    def rows(self, *shape, dtype=BF16):
        return torch.empty(self.attn_metadata.shape.rows, *shape, dtype=dtype)

    def cache(self, size, tokens_per_entry=1, dtype=BF16):
        blocks = torch.empty(1, 1, 1, 128 // tokens_per_entry, size, dtype=dtype)
        return LatentCache(blocks, self.attn_metadata, tokens_per_entry)


def attend_as_v3(step, heads, cache_dtype=BF16, top_k=0):
    selected = step.rows(top_k, dtype=torch.int32) if top_k else None
    keys = LatentKeys(step.cache(576, dtype=cache_dtype), selected=selected)
    step.kernels.latent.attend(step.rows(heads, 576), [keys], 512, 0.1)


def attend_as_v4(step):
    selected = step.rows(512, dtype=torch.int32)
    keys = [LatentKeys(step.cache(512), 128), LatentKeys(step.cache(512, 4), selected=selected)]
    step.kernels.latent.attend(step.rows(64, 512), keys, 512, 0.1, torch.empty(64))


def select_and_store(step):
    latent = step.kernels.latent
    latent.select_top_k(step.rows(64, 128), step.rows(64), step.cache(128), 2048)
    latent.store(step.rows(512), step.rows(64), step.cache(576))
    latent.compress(step.cache(2048, dtype=torch.float32), torch.empty(4, 1024), overlaps=True)


def compile_binaries(capability, launch, monkeypatch):
    """Returns the binaries of a small step, having checked that other steps need no more."""
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")
    with compile_only(capability) as compiled:
        launch(EmptyStep([DECODE, PROMPT]))
        binaries = list(compiled)
        for spans in ([DECODE] * 16, [Span(0, 1100, range(9))], [Span(9000, 1, range(71))]):
            launch(EmptyStep(spans))
    assert {kernel.hash for kernel in compiled} == {kernel.hash for kernel in binaries}
    return binaries


ATTENTION = {
    "V3 with FP8": (90, partial(attend_as_v3, heads=16, cache_dtype=FP8)),
    "V3.2": (80, partial(attend_as_v3, heads=128, top_k=2048)),
    "V4": (90, attend_as_v4),
}


@pytest.mark.parametrize("model", ATTENTION)
def test_attention_compiled(model, monkeypatch):
    *kernels, merge = compile_binaries(*ATTENTION[model], monkeypatch)
    assert_well_compiled(merge)
    for kernel in kernels:
        assert_fits_shared_memory(kernel)
        assert_no_spills_in_main_loops(kernel)
        assert_tensor_cores(kernel, "mma.sync")
        assert_prefetches(kernel, num_operands=1)
    # A lane's sums would be added in another order if its keys were divided among more warps.
    ttgir = "".join(kernel.asm["ttgir"] for kernel in kernels)
    assert len(set(re.findall(r"nvidia_mma<.*warpsPerCTA = (\[.*?\])", ttgir))) == 1


@pytest.mark.parametrize("capability", [80, 90])
def test_the_indexer_and_the_writes_compiled(capability, monkeypatch):
    prefill, scores, decode, *writes = compile_binaries(capability, select_and_store, monkeypatch)
    for kernel in (prefill, scores, decode):
        assert_fits_shared_memory(kernel)
        assert_no_spills_in_main_loops(kernel)
    for kernel in (prefill, scores):
        assert_tensor_cores(kernel, FASTEST_MMA[capability])
        assert_prefetches(kernel, num_operands=1)
    for kernel in writes:
        assert_well_compiled(kernel)
