"""The Triton kernels without a GPU: run in Triton's interpreter, and compiled for real GPUs but not launched."""

import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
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
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle, interpreter_builder

from baton.config import SpeculativeConfig
from baton.errors import ConfigError
from baton.messages import Sampling, Window
from kv_transfer.gloo import GlooTransport
from model_engine import cuda_self_check
from model_engine.cuda_graphs import GraphedDecoder, graph_shapes
from model_engine.cuda_runner import CudaRunner
from model_engine.engine import LoadedModel
from model_engine.kernels.activation import Gate
from model_engine.kernels.cuda import backend, fp8, launch
from model_engine.kernels.cuda.backend import CudaKernels
from model_engine.kernels.cuda.block_copy import copy_blocks
from model_engine.kernels.cuda.paging import SEGMENT_KEYS
from model_engine.kernels.eight_bits import FP8
from model_engine.kernels.interface import LoraRoom, Span
from model_engine.kv_cache.manager import KvCacheManager
from model_engine.kv_cache.tensors import KvLayout, KvTensors
from model_engine.models.decoder import Decoder
from model_engine.models.expert_spec import ExpertSpec
from model_engine.models.peers import Peers
from model_engine.models.quantization import BLOCK_FP8
from model_engine.models.sharding import Shard
from model_engine.models.weights import random_weights
from model_engine.runner import Runner
from model_engine.sampling import cuda_sampler
from model_engine.scheduler import Scheduler
from model_engine.speculation.prompt_lookup import PromptLookup
from model_engine.speculation.speculator import Speculator
from model_engine.step_plan import Draw
from model_engine.warm_up import doubling_to
from tests.support import eight_bit_checks, encoder_kernel_checks, kernel_checks, kinds, sampler_checks
from tests.support.decoder_check import check_decoder_matches_reference
from tests.support.overlap import check_same_features, check_same_tunings, generate
from tests.support.pipeline import TINY_SPEC, varied_tasks

CPU = torch.device("cpu")
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
# The most that one program may use, by compute capability.
SHARED_MEMORY_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}


def plain_dot(builder, left, right, sums, *precision):
    """The interpreter's own multiplies bfloat16 as integers, in a BLAS whose order of sums differs from row to row."""

    def floats(operand):
        if operand.dtype == tl.float8e4nv:
            return torch.tensor(operand.data).view(FP8).float().numpy()
        return builder.cast_impl(operand, tl.float32).data

    return TensorHandle(sums.data + np.einsum("mk,kn->mn", floats(left), floats(right)), tl.float32)


def patch_language_once(function, patch=triton.runtime.interpreter._patch_lang, modules=set()):  # noqa: B006
    """The interpreter would do it at every call, and undo it after every launch, which takes half of its time."""
    if function.__module__ not in modules:
        modules.add(function.__module__)
        patch(function)
    return SimpleNamespace(restore=lambda: None)


def interpret(check, dtype):
    # Overflow checks are slow, and outside debug mode their results are thrown away.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
    triton.runtime.interpreter._patch_lang = patch_language_once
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

        launch.capability.cache_clear()
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr(triton.JITFunction, "__getitem__", launcher)
        return compiled

    return start


def launch_paged_kernels(dtype, head_size, spans, window=None, kv_dtype=None):
    kernels = CudaKernels(dtype, CPU, deterministic=True)
    qkv = torch.empty(sum(span.length for span in spans), 32 + 2 * 8, head_size, dtype=dtype)
    cache = torch.empty(1, 2, 8, 16, head_size, dtype=kv_dtype or dtype)
    paging = kernels.plan_paging(spans, 16)
    kernels.rotate_and_store(qkv, torch.empty(len(qkv), 2, head_size // 2), cache, paging)
    kernels.attend(qkv, cache, paging, window)


def launch_dense_kernels(dtype, rows):
    kernels = CudaKernels(dtype, CPU, deterministic=True)
    x, weight = torch.empty(rows, 1024, dtype=dtype), torch.empty(1024, 1024, dtype=dtype)
    kernels.rms_norm(x, torch.empty(1024), 1e-5)
    kernels.linear(x, kernels.pack(weight))
    kernels.linear(x, kernels.pack(weight, weight[0]), residual=x)
    kernels.linear(x, kernels.pack(weight, gate=Gate.SILU))


def assert_suits_target(kernel, capability, dtype):
    assert kernel.metadata.shared <= SHARED_MEMORY_BYTES[capability]
    # A float32 product on tensor cores would be TF32.
    tensor_cores_expected = dtype != torch.float32 and kernel.name in (
        "_prefill_kernel",
        "_segments_kernel",
        "_linear_kernel",
        "_grouped_kernel",
        "_down_kernel",
        "_up_kernel",
    )
    assert ("mma." in kernel.asm["ptx"]) == tensor_cores_expected


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("check", kernel_checks.CHECKS)
def test_interpreted(interpreter, check, dtype):
    interpreter.submit(interpret, check, dtype).result()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("check", encoder_kernel_checks.ENCODER_CHECKS)
def test_encoders_kernels_interpreted(interpreter, check, dtype):
    interpreter.submit(interpret, check, dtype).result()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("check", eight_bit_checks.WEIGHT_CHECKS + eight_bit_checks.OTHER_CHECKS)
def test_experts_and_fp8_interpreted(interpreter, check, dtype):
    interpreter.submit(interpret, check, dtype).result()


def compute_in_fp8(kernels, dtype, check):
    with mock.patch.object(fp8, "has_fp8", return_value=True):
        check(kernels, dtype, rounds_inputs=True)
        with pytest.raises(AssertionError, match="not close"):
            check(kernels, dtype, rounds_inputs=False)


@pytest.mark.parametrize("check", eight_bit_checks.WEIGHT_CHECKS)
def test_products_in_fp8_interpreted(interpreter, check):
    interpreter.submit(interpret, partial(compute_in_fp8, check=check), torch.float16).result()


def test_a_whole_decoder_interpreted(interpreter):
    check = partial(check_decoder_matches_reference, new_runner=partial(CudaRunner, graph_shapes=[]))
    interpreter.submit(interpret, check, torch.float32).result()


@pytest.mark.parametrize("check", sampler_checks.CHECKS)
def test_the_sampler_interpreted(interpreter, check):
    interpreter.submit(check, CPU, vocabulary=50, rows=6).result()


def test_the_sampler_interpreted_on_a_vocabulary_of_several_passes(interpreter):
    interpreter.submit(sampler_checks.check_draws_equal_the_hosts, CPU, vocabulary=20000, rows=1).result()


def copy_blocks_there_and_back():
    pool = torch.arange(3 * 9 * 2100).view(3, 9, 2100)
    staged, other = torch.zeros(3, 2, 2100, dtype=torch.int64), torch.zeros_like(pool)
    copy_blocks(pool, [7, 2], staged, gathers=True)
    copy_blocks(other, [0, 8], staged, gathers=False)
    assert torch.equal(staged, pool[:, [7, 2]])
    assert torch.equal(other[:, [0, 8]], staged)
    assert not other[:, 1:8].any()


def test_block_copies_interpreted(interpreter):
    interpreter.submit(copy_blocks_there_and_back).result()


def split_a_context_of_several_segments(kernels, dtype, window):
    length, shape = 2 * SEGMENT_KEYS + 9, kernel_checks.AttentionShape(2, 1, 16, 16, window)
    tested = kernel_checks.PagedSequences(kernels, dtype, shape, [length])
    reference = kernel_checks.PagedSequences(kernel_checks.REFERENCE, dtype, shape, [length])
    (whole,) = tested.step((0, 0, length))
    kernel_checks.assert_close(kernels, whole, reference.step((0, 0, length))[0], "one chunk")
    for row in (SEGMENT_KEYS - 1, SEGMENT_KEYS, length - 1):
        kernel_checks.assert_same_bits(tested.step((0, row, row + 1))[0], whole[row : row + 1], row)


@pytest.mark.parametrize("window", [None, Window(70)], ids=str)
def test_a_split_decode_equals_prefill_interpreted(interpreter, window):
    interpreter.submit(interpret, partial(split_a_context_of_several_segments, window=window), torch.float32).result()


def capture(self):
    """A stand-in for a graph launches the kernels again, on the same inputs and padded to the same shape."""
    for shape in self._shapes:
        inputs = self._token_ids[: shape.rows], self._packed, shape, self._shifts[: shape.rows], self._given
        hidden = torch.empty(shape.rows, 64)
        replay = partial(lambda out, *inputs: out.copy_(self._launch(*inputs)), hidden, *inputs)
        self._graphs[shape] = SimpleNamespace(replay=replay), hidden


def overlap_padded_steps(kernels, dtype):
    def engine(kernels, new_runner):
        kv = KvTensors(KvLayout(spec, dtype, 4), 32, CPU)
        runner = new_runner(Decoder(spec, random_weights, kernels), kv)
        return Scheduler(KvCacheManager(32, 4), 6, 20, looks_ahead=bool(runner.steps_ahead)), runner

    spec, tasks = replace(TINY_SPEC, num_layers=1), varied_tasks(0, [3, 1, 22], max_tokens=5)
    with mock.patch.object(GraphedDecoder, "_capture", capture), mock.patch("torch.cuda.Event"):
        actual = engine(kernels, partial(CudaRunner, graph_shapes=graph_shapes(6, 16, 4)))
        reference = engine(kernel_checks.REFERENCE, Runner)
        assert generate(actual, tasks) == generate(reference, tasks)
        check_same_features(actual, reference)


def test_overlapped_and_padded_steps_interpreted(interpreter):
    interpreter.submit(interpret, overlap_padded_steps, torch.float32).result()


def overlap_steps_of_experts_in_fp8(kernels, dtype):
    def engine(kernels, new_runner):
        runner = new_runner(Decoder(spec, random_weights, kernels), KvTensors(KvLayout(spec, FP8, 4), 32, CPU))
        return Scheduler(KvCacheManager(32, 4), 6, 20, looks_ahead=bool(runner.steps_ahead)), runner

    experts, tasks = ExpertSpec(count=5, per_token=2, intermediate_size=32), varied_tasks(0, [3, 22], max_tokens=4)
    spec = replace(TINY_SPEC, num_layers=1, experts=experts, quantization=BLOCK_FP8)
    with mock.patch.object(GraphedDecoder, "_capture", capture), mock.patch("torch.cuda.Event"):
        actual = engine(kernels, partial(CudaRunner, graph_shapes=graph_shapes(6, 16, 4)))
        assert generate(actual, tasks) == generate(engine(kernel_checks.REFERENCE, Runner), tasks)


def test_padded_steps_of_experts_in_fp8_interpreted(interpreter):
    interpreter.submit(interpret, overlap_steps_of_experts_in_fp8, torch.float32).result()


def tune_and_guess(kernels, dtype):
    def engine(kernels, new_runner, drafter=None):
        decoder, cache = Decoder(spec, random_weights, kernels, lora_room=LoraRoom(2, 24)), KvCacheManager(32, 4)
        runner, speculator = (
            new_runner(decoder, KvTensors(KvLayout(spec, dtype, 4), 32, CPU)),
            Speculator(cache, 6, drafter),
        )
        return Scheduler(cache, 6, 30, bool(runner.steps_ahead), speculator=speculator, max_loras=2), runner

    spec, config = replace(TINY_SPEC, num_layers=1), SpeculativeConfig(decoding_type="NGram", max_draft_len=2)
    with mock.patch.object(GraphedDecoder, "_capture", capture), mock.patch("torch.cuda.Event"):
        new_runner = partial(CudaRunner, graph_shapes=graph_shapes(6, 8, 4))
        actual = engine(kernels, new_runner, PromptLookup(config, spec.vocab_size))
        check_same_tunings(actual, engine(kernel_checks.REFERENCE, Runner), spec)


def test_adapters_virtual_tokens_and_guesses_interpreted(interpreter):
    interpreter.submit(interpret, tune_and_guess, torch.float32).result()


def run_kind_from_graphs(kernels, dtype, kind, expected):
    def new_runner(model, sizes):
        shapes = graph_shapes(8, 8, 16, has_detours=kind == "eagle")
        return CudaRunner(model.decoder, KvTensors(model.layout, sizes, CPU), shapes)

    with (
        mock.patch.object(GraphedDecoder, "_capture", capture),
        mock.patch.object(LoadedModel, "_cpu_runner", new_runner),
        mock.patch("model_engine.speculation.runners._time"),
        mock.patch("torch.cuda.Event"),
    ):
        kinds.check_same_as_the_cpus(kinds.run_kind(kind, kernels=kernels), expected)


@pytest.mark.parametrize("kind", kinds.KINDS)
def test_each_kind_of_model_and_trees_interpreted(interpreter, kind):
    check = partial(run_kind_from_graphs, kind=kind, expected=kinds.run_kind(kind))
    interpreter.submit(interpret, check, torch.float32).result()


@pytest.mark.parametrize("share", [0, 0.3, 0.8])
def test_no_more_than_their_share_of_the_layers_weights_stay_on_the_device(share):
    spec, pinned = replace(TINY_SPEC, num_layers=20), []
    with mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: pinned.append(tensor.numel()) or tensor):
        Decoder(spec, random_weights, CudaKernels(torch.float16, CPU, True), device_share=share)
    assert share - 0.02 < 1 - sum(pinned) / replace(spec, vocab_size=0).num_parameters <= share


def add_loras_to_torchs_product(kernels, dtype):
    kernel_checks.check_loras_match_merged_weights(CudaKernels(dtype, CPU, deterministic=False), dtype)


def test_adapters_without_determinism_interpreted(interpreter):
    interpreter.submit(interpret, add_loras_to_torchs_product, torch.float32).result()


class Ranks:
    """A GPU runner for each rank, joined over gloo. Each launches on a thread of its own."""

    steps_ahead = 1

    def __init__(self, spec, kernels, leader):
        transport, shards = GlooTransport("127.0.0.1"), leader.with_peers()
        address, self._threads = transport.open(), ThreadPoolExecutor(2)

        def new_runner(shard):
            is_pipeline = shard.num_stages > 1
            group = transport.join_group(address, shard.stage if is_pipeline else shard.rank, 2)
            peers = Peers(shard, previous_stage=group, next_stage=group) if is_pipeline else Peers(shard, group)
            kv = KvTensors(KvLayout(shard.local_spec(spec), torch.float32, 4), 32, CPU)
            return CudaRunner(Decoder(spec, random_weights, kernels, peers), kv, [])

        self._runners = list(self._threads.map(new_runner, shards))

    def launch(self, plan):
        list(self._threads.map(lambda runner: runner.launch(plan), self._runners))

    def collect(self):
        return [runner.collect() for runner in self._runners][0]  # noqa: RUF015


def divide_among_ranks(kernels, dtype):
    def engines(shard):
        single = Runner(
            Decoder(spec, random_weights, kernel_checks.REFERENCE), KvTensors(KvLayout(spec, dtype, 4), 32, CPU)
        )
        divided = Scheduler(KvCacheManager(32, 4), 6, 40, shard.num_stages == 1, num_stages=shard.num_stages)
        return (divided, Ranks(spec, kernels, shard)), (Scheduler(KvCacheManager(32, 4), 6, 40), single)

    def run_alone(*arguments, **options):
        with one_at_a_time:
            return run_grid(*arguments, **options)

    one_at_a_time, run_grid = threading.Lock(), GridExecutor.__call__
    with mock.patch.object(GridExecutor, "__call__", run_alone), mock.patch("torch.cuda.Event"):
        spec = replace(TINY_SPEC, num_layers=1)
        check_same_features(*engines(Shard(tensor_size=2)))
        spec, tasks = TINY_SPEC, varied_tasks(0, [3, 5], max_tokens=3)
        actual, reference = engines(Shard(num_stages=2))
        assert generate(actual, tasks) == generate(reference, tasks)


def test_tensor_ranks_and_stages_interpreted(interpreter):
    interpreter.submit(interpret, divide_among_ranks, torch.float32).result()


def self_checks_catch_faults(kernels, dtype):
    layout = KvLayout(replace(TINY_SPEC, num_layers=1, max_positions=20), dtype, 16)
    runner = CudaRunner(Decoder(layout.spec, random_weights, kernels), KvTensors(layout, 2, CPU), [])
    attend, route, draw_tokens = backend.attend, backend.route, cuda_sampler.draw_tokens
    for check, fault in [
        (
            partial(cuda_self_check.require_agreement_with_pytorch, layout, kernels),
            mock.patch.object(backend, "attend", lambda qkv, *rest: attend(qkv, *rest) * (len(qkv) != 2)),
        ),
        (
            partial(cuda_self_check.require_right_adapters, layout, kernels),
            mock.patch.object(backend, "apply_loras", lambda x, bank, paging, result, **_: result.zero_()),
        ),
        (
            partial(cuda_self_check.require_right_encoders_and_trees, layout, kernels),
            mock.patch.object(backend, "attend", lambda qkv, *rest: attend(qkv, *rest[:-1], None)),
        ),
        (
            partial(cuda_self_check.require_right_experts_and_fp8, layout, kernels),
            mock.patch.object(backend, "route", lambda logits, choice: route(logits.roll(1, 0), choice)),
        ),
        (
            partial(cuda_self_check.require_exact_block_copies, layout, CPU),
            mock.patch.object(KvTensors, "scatter"),
        ),
        (
            partial(cuda_self_check.require_agreement_with_host_sampler, 100, CPU),
            mock.patch.object(cuda_sampler, "draw_tokens", lambda scores, rest: draw_tokens(scores * 2, rest)),
        ),
        (
            partial(cuda_self_check.require_batch_invariance, runner, 16),
            mock.patch.object(backend, "attend", lambda qkv, *rest: attend(qkv, *rest) + 1e-6 * (len(qkv) == 2)),
        ),
    ]:
        with mock.patch.object(GraphedDecoder, "_capture", capture), mock.patch("torch.cuda.Event"):
            check()
            with fault, pytest.raises(ConfigError, match="on this GPU"):
                check()


def test_self_checks_interpreted(interpreter):
    interpreter.submit(interpret, self_checks_catch_faults, torch.float32).result()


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
    launch_paged_kernels(dtype, head_size, [Span(0, 1, [0]), Span(0, 2, [0])])
    assert len(compiled) == 4
    for kernel in compiled:
        assert_suits_target(kernel, capability, dtype)


@pytest.mark.parametrize("window", [Window(1024), Window(4096, 4)], ids=str)
def test_windowed_attention_compiles(compile_for, window):
    compiled = compile_for(90)
    launch_paged_kernels(torch.bfloat16, 128, [Span(0, 1, [0]), Span(0, 2, [0])], window)
    assert len(compiled) == 4
    for kernel in compiled:
        assert_suits_target(kernel, 90, torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_kernels_of_encoders_and_trees_compile(compile_for, dtype):
    compiled = compile_for(90)
    with pytest.raises(ConfigError):  # since nothing is computed
        cuda_self_check.require_right_encoders_and_trees(
            KvLayout(replace(TINY_SPEC, head_size=64), dtype, 16), CudaKernels(dtype, CPU, deterministic=True)
        )
    assert len(compiled) == 9
    for kernel in compiled:
        assert_suits_target(kernel, 90, dtype)


@pytest.mark.parametrize(("capability", "dtype"), [*product([90], DTYPES), (80, torch.bfloat16)], ids=str)
def test_dense_kernels_compile(compile_for, capability, dtype):
    compiled = compile_for(capability)
    for rows in (1, 64, 2048):
        launch_dense_kernels(dtype, rows)
    assert len(compiled) == 12
    for kernel in compiled:
        assert_suits_target(kernel, capability, dtype)


@pytest.mark.parametrize(("capability", "dtype"), [*product([90], DTYPES), (80, torch.bfloat16)], ids=str)
def test_lora_kernels_compile_once_for_every_batch(compile_for, capability, dtype):
    compiled = compile_for(capability)
    kernels = CudaKernels(dtype, CPU, deterministic=True)
    matrix = kernels.pack(torch.empty(1024, 4096), gate=Gate.SILU)
    bank = kernels.new_lora_bank(LoraRoom(2, 64), 4096, [512, 512])
    for spans in [Span(0, 1, [0], 1)], [Span(0, 7, [0], 0)], [Span(0, 1, [0]), Span(0, 1, [0]), Span(0, 2, [0], 0)]:
        x = torch.empty(sum(span.length for span in spans), 4096, dtype=dtype)
        kernels.linear(x, matrix, None, (bank, kernels.plan_paging(spans, 16)))
    assert len({kernel.hash for kernel in compiled}) == 3
    for kernel in compiled:
        assert_suits_target(kernel, capability, dtype)


@pytest.mark.parametrize(
    ("capability", "quantization"), [(90, None), (90, BLOCK_FP8), (89, BLOCK_FP8), (80, BLOCK_FP8)]
)
def test_experts_and_fp8_weights_compile(compile_for, capability, quantization):
    compiled, layout = compile_for(capability), KvLayout(replace(TINY_SPEC, quantization=quantization), FP8, 16)
    with pytest.raises(ConfigError):  # since nothing is computed
        cuda_self_check.require_right_experts_and_fp8(layout, CudaKernels(torch.bfloat16, CPU, deterministic=True))
    for kernel in compiled:
        assert_suits_target(kernel, capability, torch.bfloat16)
    in_fp8 = {"e4m3.e4m3" in kernel.asm["ptx"] for kernel in compiled if kernel.name == "_grouped_kernel"}
    assert in_fp8 == {bool(quantization) and capability >= 89}


@pytest.mark.parametrize("capability", [80, 90])
def test_attention_over_fp8_kv_compiles(compile_for, capability):
    compiled = compile_for(capability)
    launch_paged_kernels(torch.bfloat16, 128, [Span(0, 1, [0]), Span(0, 2, [0])], kv_dtype=FP8)
    assert len(compiled) == 4
    for kernel in compiled:
        assert_suits_target(kernel, capability, torch.bfloat16)


def test_the_sampler_compiles(compile_for):
    compiled = compile_for(90)
    sampler_checks.on_device(CPU, np.zeros((1, 151936), np.float32), [Draw(Sampling(), 0, 0, [3], [], [])])
    assert len(compiled) == 2


def test_the_sizes_of_the_warm_up_compile_all_that_any_batch_needs(compile_for):
    """A kernel's first load would stall serving, and wait behind any posted receive."""
    compiled = compile_for(90)

    def binaries(sizes):
        compiled.clear()
        for rows in sizes:
            launch_dense_kernels(torch.bfloat16, rows)
            launch_paged_kernels(torch.bfloat16, 128, [Span(0, rows, range(rows))])
            launch_paged_kernels(torch.bfloat16, 128, [Span(40, 1, range(3))] * rows)
        return {kernel.hash for kernel in compiled}

    assert binaries([3, 7, 17, 33, 48, 65, 129, 257, 513, 1025]) <= binaries(doubling_to(1100))


def test_a_misaligned_view_is_normed_by_the_same_binary(compile_for):
    compiled = compile_for(90)
    kernels = CudaKernels(torch.bfloat16, CPU, deterministic=True)
    x = torch.empty(3, 100, dtype=torch.bfloat16)
    for view in (x, x[1:]):
        kernels.rms_norm(view, torch.empty(100), 1e-5)
    assert compiled[0].hash == compiled[1].hash
