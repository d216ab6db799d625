"""A whole engine on a real GPU: CUDA graphs, sampling on the device, and overlap scheduling."""

from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from baton.config import KvCacheConfig, SpeculativeConfig
from baton.errors import ConfigError
from baton.messages import SamplingParams, TokenizedRequest
from benchmarks.model_specs import change_spec
from model_engine.config.engine_settings import DraftFiles, EngineSettings
from model_engine.engine import LoadedModel
from model_engine.kernels.cuda import backend
from model_engine.kernels.cuda.backend import CudaKernels
from model_engine.kernels.cuda.graph_metadata import choose_graph_shapes
from model_engine.models.resolve import build_model_spec
from model_engine.runner.cuda_model_runner import CudaModelRunner
from tests.gpu.sizes import by_size
from tests.support import kinds, overlap
from tests.support.conformance import random_prompts
from tests.support.decoder_check import check_decoder_matches_reference
from tests.support.models import GEMMA, save_tiny_model
from tests.support.pipeline import TINY_SPEC, varied_requests
from tests.support.standin import waits_forbidden
from tests.support.tiny_configs import find_causal_class, make_tiny_config, save_random_model

SPEC = by_size(
    change_spec(
        TINY_SPEC,
        vocab_size=151936,
        hidden_size=512,
        num_heads=8,
        head_dim=128,
        max_positions=4096,
    ),
    tiny=change_spec(TINY_SPEC, max_positions=128),
)
LENGTHS = by_size([1, 15, 16, 17, 64, 100, 255, 505, 700, 1020, 2048] * 3, tiny=[1, 17, 70])
MAX_BATCH_SIZE = by_size(64, tiny=8)
MAX_NUM_TOKENS = by_size(2048, tiny=64)


def new_engine(
    spec=SPEC,
    checkpoint=None,
    dtype="bfloat16",
    max_num_tokens=MAX_NUM_TOKENS,
    device="cuda:0",
    engine_settings=(),
    **kv_cache,
):
    settings = EngineSettings(
        spec=spec,
        checkpoint=checkpoint,
        device=device,
        dtype=dtype,
        deterministic=True,
        threads=1,
        max_batch_size=MAX_BATCH_SIZE,
        max_num_tokens=max_num_tokens,
        kv_cache_config=KvCacheConfig(
            **{"max_tokens": 16384, "enable_block_reuse": False} | kv_cache
        ),
        **dict(engine_settings),
    )
    model = LoadedModel(settings)
    num_blocks = model.count_blocks(model.measure_free_memory()[1])
    own_runner = model.build_runner(num_blocks)
    runner = model.build_leader_runner(own_runner, own_runner.kv)
    return model.build_scheduler(num_blocks), runner


def generate(engine, requests, **options):
    """Runs the requests to their end, and fails if a launch waits for the device."""
    launch = waits_forbidden()(partial(CudaModelRunner.launch, engine[1]))
    with mock.patch.object(engine[1], "launch", launch):
        return overlap.generate(engine, requests, **options)


@pytest.fixture(scope="module")
def engine():
    return new_engine()


@pytest.mark.parametrize("shapes", [[], choose_graph_shapes(4, 32, 16)], ids=["plain", "graphs"])
@pytest.mark.parametrize("deterministic", [True, False])
def test_a_whole_decoder(deterministic, shapes):
    kernels = CudaKernels(torch.float32, torch.device("cuda"), deterministic)
    check_decoder_matches_reference(
        kernels, new_runner=partial(CudaModelRunner, graph_shapes=shapes)
    )


def test_greedy_tokens_equal_transformers(tmp_path):
    oracle = AutoModelForCausalLM.from_pretrained(
        save_tiny_model(tmp_path, "qwen3"), dtype=torch.float32
    )
    engine = new_engine(build_model_spec(oracle.config), tmp_path, "float32", max_num_tokens=64)
    requests = [
        replace(tokenized, sampling=SamplingParams())
        for tokenized in varied_requests(0, [1, 17, 300], oracle.config.vocab_size, 30)
    ]
    for tokenized, output in zip(requests, generate(engine, requests), strict=True):
        logits = oracle(torch.tensor([tokenized.prompt_token_ids + output[:-1]])).logits[0, -30:]
        assert output == logits.argmax(-1).tolist()


@pytest.mark.parametrize(
    "model_type", ["gemma2", "granitemoe", "olmo2", "phi3", "smollm3", "gpt2", "qwen2_moe"]
)
def test_other_families_and_the_fallback_equal_transformers(tmp_path, model_type):
    config = make_tiny_config(model_type)
    oracle = save_random_model(tmp_path, config, find_causal_class(model_type))
    engine = new_engine(build_model_spec(config), tmp_path, "float32", max_num_tokens=16)
    requests = [TokenizedRequest(prompt, 8) for prompt in random_prompts()]
    # transformers' modules may wait for the device, so that is not forbidden here.
    for tokenized, output in zip(requests, overlap.generate(engine, requests), strict=True):
        logits = oracle(torch.tensor([tokenized.prompt_token_ids + output[:-1]])).logits[0, -8:]
        assert output == logits.argmax(-1).tolist()


def test_forks_beams_rules_and_outputs_equal_the_cpus(tmp_path):
    spec = build_model_spec(AutoConfig.from_pretrained(save_tiny_model(tmp_path)))
    overlap.check_same_features(
        *(new_engine(spec, tmp_path, "float32", 64, device) for device in ("cuda:0", "cpu"))
    )


@pytest.mark.parametrize("decoding_type", ["NGram", "DraftTarget"])
def test_adapters_virtual_tokens_and_draft_tokens_equal_the_cpus(tmp_path, decoding_type):
    spec = build_model_spec(AutoConfig.from_pretrained(save_tiny_model(tmp_path)))
    loras = {"max_loras": 2, "max_lora_rank": 24}
    draft = DraftFiles(spec, tmp_path) if decoding_type == "DraftTarget" else None
    config = SpeculativeConfig(
        decoding_type=decoding_type, speculative_model=draft and "itself", adaptive=False
    )
    on_gpu = new_engine(
        spec,
        tmp_path,
        "float32",
        64,
        engine_settings=loras | {"speculative_config": config, "draft": draft},
    )
    overlap.check_same_adapters(
        on_gpu, new_engine(spec, tmp_path, "float32", 64, "cpu", loras), spec
    )


@pytest.mark.parametrize("kind", kinds.KINDS)
def test_each_kind_of_model_and_trees_equal_the_cpus(kind):
    kinds.check_same_as_the_cpus(kinds.run_kind(kind, "cuda:0"), kinds.run_kind(kind))


def test_streamed_weights_free_the_device_and_change_no_token():
    spec = change_spec(
        SPEC, num_layers=by_size(16, tiny=4), intermediate_size=by_size(8192, tiny=1024)
    )
    requests = varied_requests(0, [5, by_size(2000, tiny=70)], max_tokens=8)
    runs = []
    used = []
    for share in (1.0, 0.25):
        before = torch.cuda.memory_allocated()
        engine = new_engine(spec, engine_settings={"gpu_weights_percent": share})
        used.append(torch.cuda.memory_allocated() - before)
        runs.append((generate(engine, requests), engine))
    assert runs[0][0] == runs[1][0]
    if by_size(True, tiny=False):  # the stand-in's graphs keep every copy of a streamed weight
        assert used[0] - used[1] > 0.7 * 2 * change_spec(spec, vocab_size=0).num_parameters


def test_gemmas_windows_equal_transformers(tmp_path):
    oracle = AutoModelForCausalLM.from_pretrained(
        save_tiny_model(tmp_path, "gemma3_text", **GEMMA), dtype=torch.float32
    )
    engine = new_engine(build_model_spec(oracle.config), tmp_path, "float32", max_num_tokens=64)
    requests = [
        replace(tokenized, sampling=SamplingParams())
        for tokenized in varied_requests(0, [5, 300], oracle.config.vocab_size, 30)
    ]
    for tokenized, output in zip(requests, generate(engine, requests), strict=True):
        logits = oracle(torch.tensor([tokenized.prompt_token_ids + output[:-1]])).logits[0, -30:]
        assert output == logits.argmax(-1).tolist()


def test_graphs_overlap_and_batching_change_no_token(engine):
    scheduler, runner = engine
    requests = varied_requests(0, LENGTHS, SPEC.vocab_size, max_tokens=by_size(24, tiny=7))
    plain = scheduler, CudaModelRunner(runner.model, runner.kv, graph_shapes=[])
    expected = [generate(plain, [tokenized], overlaps=False)[0] for tokenized in requests]
    assert len({tuple(tokens) for tokens in expected}) == len(requests)
    assert generate(engine, requests) == expected
    assert [generate(engine, [tokenized])[0] for tokenized in requests] == expected

    # An end ID now arrives while the next step is already running.
    ending = [
        replace(tokenized, end_ids=[tokens[5]])
        for tokenized, tokens in zip(requests, expected, strict=True)
    ]
    assert generate(engine, ending) == [
        tokens[: tokens.index(tokens[5]) + 1] for tokens in expected
    ]


def test_preemption_changes_no_token(engine):
    requests = varied_requests(
        1, [40] * by_size(12, tiny=2), SPEC.vocab_size, max_tokens=by_size(100, tiny=12)
    )
    small = new_engine(max_tokens=by_size(1024, tiny=112), max_num_tokens=50)
    assert generate(small, requests) == generate(engine, requests)
    assert small[0].prefill_tokens > len(requests) * 40


def test_kernels_that_depend_on_the_batch_are_refused_at_start():
    exact = backend.fixed_order_linear
    rows = by_size(64, tiny=32)

    def skewed(x, *arguments):
        return exact(x, *arguments) * (1.01 if len(x) == rows else 1)

    with (
        mock.patch.object(backend, "fixed_order_linear", skewed),
        pytest.raises(ConfigError, match=f"chunk of {rows}"),
    ):
        new_engine()


@pytest.mark.whole_gpu
def test_a_full_batch_is_sampled_beside_a_pool_that_takes_all_the_memory(engine):
    sampling = SamplingParams(temperature=1, top_k=50000, top_p=0.9, repetition_penalty=1.1)
    requests = [
        TokenizedRequest([index] * by_size(130, tiny=9), 8, replace(sampling, seed=index))
        for index in range(MAX_BATCH_SIZE)
    ]
    try:
        full = new_engine(max_tokens=None, free_gpu_memory_fraction=0.995)
        assert torch.cuda.mem_get_info()[0] < 1 << 30
        assert generate(full, requests) == generate(engine, requests)
    finally:
        full = None
        torch.cuda.empty_cache()
