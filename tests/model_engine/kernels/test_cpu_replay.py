"""A replayed step against the same kernels called one by one."""

import pytest
import torch

from baton.messages import SamplingParams
from benchmarks.model_specs import build_decoder, change_spec
from model_engine.checkpoint.files import random_weights
from model_engine.kernels.attention_backend import LayerCache, Span
from model_engine.kernels.cpu.backend import CpuKernels
from model_engine.kernels.cpu.recording import Recording
from model_engine.kv_cache.tensors import KvLayout, KvTensors
from model_engine.runner.model_runner import ModelRunner
from model_engine.step_plan import Chunk, SamplingMetadata, StepPlan
from tests.support.engine_harness import CPU
from tests.support.kernel_checks import assert_same_bits
from tests.support.pipeline import TINY_SPEC

SPEC = change_spec(TINY_SPEC, model_type="qwen3", config={"attention_bias": True})
SAMPLING = SamplingMetadata(SamplingParams())


def chunk(start, length, blocks, sampling_metadata=SAMPLING):
    positions = range(start, start + length)
    token_ids = [(7 * position + blocks[0]) % SPEC.vocab_size for position in positions]
    return Chunk(token_ids, start, [blocks], sampling_metadata)


STEPS = [
    [chunk(0, 20, [3, 1], sampling_metadata=None)],
    [chunk(0, 9, [2], sampling_metadata=None), chunk(20, 3, [3, 1]), chunk(0, 1, [0])],
    # This step has more rows than the first recording.
    [chunk(23, 300, [3, 1, *range(4, 24)]), chunk(9, 1, [2])],
    # This step needs more rows of logits than the second recording has.
    [chunk(0, 2, [block]) for block in range(24, 64)],
    [chunk(10, 1, [2])],
]


def new_kv():
    kv = KvTensors(KvLayout(SPEC, torch.bfloat16, 16), 64, CPU)
    for _, blocks in kv.layers:
        blocks.zero_()
    return kv


def call_one_by_one(decoder, kv, chunk):
    length = len(chunk.token_ids)
    attn_metadata = decoder.kernels.attention.build_metadata(
        [Span(chunk.start, length, chunk.block_tables[0])], 16
    )
    caches = [LayerCache(blocks, attn_metadata) for _, blocks in kv.layers]
    hidden = decoder.hidden_states(
        torch.tensor(chunk.token_ids),
        torch.arange(length) + chunk.start,
        torch.empty(length, SPEC.hidden_size),
        caches,
    )
    if not chunk.sampling_metadata:
        return torch.empty(0, SPEC.vocab_size)
    return decoder.logits(hidden)[-1:]


@pytest.mark.parametrize("threads", [1, 2, 9])
def test_replay_changes_no_bit(threads):
    eager = build_decoder(SPEC, random_weights, CpuKernels(torch.bfloat16, threads=1))
    eager_kv = new_kv()
    expected = [
        torch.cat([call_one_by_one(eager, eager_kv, chunk) for chunk in chunks]) for chunks in STEPS
    ]
    runner = ModelRunner(
        build_decoder(SPEC, random_weights, CpuKernels(torch.bfloat16, threads)), new_kv()
    )
    for _ in range(20):  # so that threads are descheduled at many different points
        replayed = [runner.compute_logits(StepPlan(chunks)) for chunks in STEPS]
        assert_same_bits(torch.cat(replayed), torch.cat(expected), "logits")
    for (_, blocks), (_, eager_blocks) in zip(runner.kv.layers, eager_kv.layers, strict=True):
        assert_same_bits(blocks, eager_blocks, "KV")


def test_the_model_runs_in_python_only_when_a_step_outgrows_the_recording(monkeypatch):
    decoder = build_decoder(SPEC, random_weights, CpuKernels(torch.bfloat16, threads=1))
    calls = []
    hidden_states = decoder.hidden_states
    monkeypatch.setattr(
        decoder, "hidden_states", lambda *inputs: calls.append(None) or hidden_states(*inputs)
    )
    runner = ModelRunner(decoder, new_kv())
    counts = []
    for chunks in STEPS:
        runner.run(StepPlan(chunks))
        counts.append(len(calls))
    assert counts == [1, 1, 2, 3, 3]


@pytest.mark.parametrize(
    ("token_id", "position"), [(-2, 0), (SPEC.vocab_size, 0), (0, SPEC.max_positions)]
)
def test_a_row_outside_the_tables_is_refused(token_id, position):
    runner = ModelRunner(
        build_decoder(SPEC, random_weights, CpuKernels(torch.bfloat16, threads=1)), new_kv()
    )
    with pytest.raises(IndexError, match="outside its table"):
        runner.run(StepPlan([Chunk([token_id], position, [list(range(40))], SAMPLING)]))


UNREPLAYABLE = {
    "arithmetic": lambda x: x * 2,
    "arithmetic in place": lambda x: x.__iadd__(1),
    "a constant": lambda x: x.__setitem__(slice(None), 0),
    "a new tensor": lambda x: torch.ones(3),
    "a cast": lambda x: x.half(),
    "a transposed copy": lambda x: x.T.contiguous(),
    "a copy of some rows": lambda x: x[:2, :2].contiguous(),
}


@pytest.mark.parametrize("name", UNREPLAYABLE)
def test_torch_that_cannot_be_replayed_is_refused(name):
    x = torch.zeros(4, 4)
    with pytest.raises(NotImplementedError, match="replayed"), Recording(max_rows=4):
        UNREPLAYABLE[name](x)


def test_a_recording_reuses_only_the_memory_of_dropped_tensors():
    pool = Recording(max_rows=4).activations
    first = pool.empty(4, 4)
    address = first.data_ptr()
    view = first[1:]
    del first
    second = pool.empty(4, 4)
    assert second.data_ptr() != address
    del view
    assert pool.empty(4, 4).data_ptr() == address
