"""Workers of several ranks, against transformers and against one worker of one rank."""

import threading
import time
from collections import Counter
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from baton import ConfigError, OutputConfig
from baton.messages import TokenizedRequest
from kv_transfer.gloo import GlooGroup
from model_engine.checkpoint.fingerprint import checksum
from model_engine.runner.model_runner import ModelRunner
from tests.support.engine_harness import random_prompt, read_spec
from tests.support.models import save_tiny_model
from tests.support.nccl_standin import build_standin, standin_transport, take_violations
from tests.support.pipeline import (
    MAX_WAIT_S,
    Pipeline,
    check_host_tier,
    count_kv_bytes,
    layout,
    split_pipeline,
    varied_requests,
    worker,
)

pytestmark = pytest.mark.slow


LENGTHS = [1, 15, 16, 17, 40, 100]
REQUESTS = [
    TokenizedRequest(random_prompt(length, seed=length), max_tokens=10) for length in LENGTHS
]
# Neither the layers, nor the vocabulary, nor the MLP's width comes out even.
SHAPE = {
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "vocab_size": 301,
    "intermediate_size": 114,
}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen3": {"tie_word_embeddings": True, "num_key_value_heads": 4},
}


def ranks(tensor=1, stages=1, **settings):
    return worker(tensor_parallel_size=tensor, pipeline_parallel_size=stages, **settings)


def serving(folder, dtype="float32", **sections):
    sections = {role: [replace(settings, dtype=dtype)] for role, settings in sections.items()}
    config = replace(layout(**sections), load_format="auto")
    return Pipeline(config, read_spec(folder), folder=folder, staging_bytes=20_000)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Returns each family's folder, and transformers' greedy tokens for REQUESTS."""
    found = {}
    for family, variant in FAMILIES.items():
        folder = save_tiny_model(tmp_path_factory.mktemp(family), family, **SHAPE, **variant)
        oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        options = {
            "max_new_tokens": 10,
            "do_sample": False,
            "eos_token_id": None,
            "pad_token_id": -1,
        }
        tokens = [
            oracle.generate(torch.tensor([tokenized.prompt_token_ids]), **options)[0, -10:].tolist()
            for tokenized in REQUESTS
        ]
        with serving(folder, mixed=ranks()) as single:
            assert single.run(REQUESTS) == tokens
        found[family] = folder, tokens
    return found


@pytest.fixture(scope="module")
def mixed():
    with Pipeline(layout(mixed=[worker()])) as pipeline:
        yield pipeline


@pytest.mark.parametrize(
    ("family", "context", "generation"),
    [
        pytest.param("llama", ranks(2), ranks(), id="tensor 2 to 1"),
        pytest.param("llama", ranks(), ranks(2), id="tensor 1 to 2"),
        pytest.param("qwen3", ranks(2), ranks(4), id="tensor 2 to 4"),
        pytest.param("llama", ranks(2), ranks(4), id="to more ranks than KV heads"),
        pytest.param("llama", ranks(4), ranks(), id="from more ranks than KV heads"),
        pytest.param("llama", ranks(stages=2, max_num_tokens=16), ranks(), id="pipeline 2 to 1"),
        pytest.param("qwen3", ranks(2, 2), ranks(), id="tensor 2 x pipeline 2 to 1"),
        pytest.param("qwen3", ranks(stages=2), ranks(stages=3), id="pipeline 2 to 3"),
        pytest.param(
            "llama", ranks(max_num_tokens=20), ranks(tokens_per_block=32), id="blocks 16 to 32"
        ),
        pytest.param(
            "qwen3",
            ranks(2, tokens_per_block=48),
            ranks(1, 2, tokens_per_block=20),
            id="all differs",
        ),
    ],
)
def test_any_two_layouts_give_the_single_workers_tokens(models, family, context, generation):
    folder, expected = models[family]
    with serving(folder, context=context, generation=generation) as split:
        assert split.run(REQUESTS) == expected
        assert split.run(REQUESTS) == expected  # with part of each prompt cached on both sides
        assert split.stats("generation-0").prefill_tokens == 0
        assert (
            split.stats("generation-0").kv_bytes_received
            == split.stats("context-0").kv_bytes_sent
            > 0
        )


def test_at_tensor_size_4_bfloat16_logits_are_bit_equal_across_batch_sizes(models, monkeypatch):
    def counting_all_to_all(group, sent, received):
        num_all_to_alls[group] += 1
        all_to_all(group, sent, received)

    def logits(pipeline, requests, batch_size):
        global_ids = []
        output = OutputConfig(generation_logits=True)
        for first in range(0, len(requests), batch_size):
            batch = [
                replace(tokenized, output_config=output)
                for tokenized in requests[first : first + batch_size]
            ]
            submitted = pipeline.submit(batch, output=output)
            global_ids += submitted
            pipeline.tokens(submitted)
        return [pipeline.responses[global_id].result.generation_logits for global_id in global_ids]

    all_to_all = GlooGroup.all_to_all
    num_all_to_alls = Counter()
    monkeypatch.setattr(GlooGroup, "all_to_all", counting_all_to_all)
    requests = [
        replace(tokenized, max_tokens=4)
        for tokenized in varied_requests(0, LENGTHS * 3, vocab_size=300)
    ]
    with serving(
        models["qwen3"][0], "bfloat16", mixed=ranks(4, reuse=False, max_num_tokens=50)
    ) as pipeline:
        alone = logits(pipeline, requests, batch_size=1)
        assert all(alone)
        assert list(num_all_to_alls.values()) == [1] * 4  # each rank connected as it started
        assert logits(pipeline, requests, batch_size=5) == alone
        monkeypatch.setattr("model_engine.distributed.communicator._MIN_SAVED_BYTES", 1)
        assert logits(pipeline, requests, batch_size=18) == alone
        assert min(num_all_to_alls.values()) > 1


def test_pipeline_stages_work_on_different_batches_at_once(mixed, monkeypatch):
    run = ModelRunner.run
    both_in_a_step = threading.Barrier(2, timeout=MAX_WAIT_S)
    met = {}
    num_steps = {0: 0, 1: 0}

    def meeting_run(runner, plan):
        """The first stage's sixth step can begin only while the last stage is in its fifth."""
        stage = runner.model.communicator.shard.pp_rank
        num_steps[stage] += 1
        if num_steps[stage] == 6 - stage:
            met[stage] = {chunk.block_tables[0][0] for chunk in plan.chunks}
            outcomes = run(runner, plan) if stage else None
            both_in_a_step.wait()
            return outcomes if stage else run(runner, plan)
        return run(runner, plan)

    requests = varied_requests(1, [5] * 6)
    expected = mixed.run(requests)
    with Pipeline(layout(mixed=[ranks(stages=2)])) as pipeline:
        monkeypatch.setattr(ModelRunner, "run", meeting_run)
        assert pipeline.run(requests) == expected
    assert len(met[0]) == len(met[1]) == 3
    assert not met[0] & met[1]


def test_every_request_ends_in_a_nearly_full_pool_with_one_slow_rank(monkeypatch):
    def slow_run(runner, plan):
        time.sleep(runner.model.communicator.shard.rank / 300)
        return run(runner, plan)

    run = ModelRunner.run
    requests = varied_requests(2, [30, 47, 48, 60, 20, 33] * 2, max_tokens=20)
    with Pipeline(layout(mixed=[ranks(2)])) as large_pool:
        expected = large_pool.run(requests)
    with split_pipeline(ranks(2, pool_tokens=128), ranks(2, pool_tokens=112)) as split:
        monkeypatch.setattr(ModelRunner, "run", slow_run)
        assert split.run(requests) == expected


def test_every_rank_has_its_part_of_the_host_tier(mixed):
    small = ranks(stages=2, pool_tokens=256, host_bytes=1 << 20)
    with split_pipeline(small, small) as split:
        check_host_tier(split, mixed, varied_requests(3, [100, 120, 128, 90, 150]))


def test_collectives_and_resharded_links_through_the_nccl_binding(tmp_path):
    environment = build_standin(tmp_path)
    requests = varied_requests(4, LENGTHS)
    sides = ranks(2), ranks(stages=2)
    with split_pipeline(*sides) as over_gloo:
        expected = over_gloo.run(requests)
    with split_pipeline(*sides, new_transport=standin_transport, environment=environment) as split:
        assert split.run(requests) == expected
        assert split.stats("generation-0").kv_bytes_received == count_kv_bytes(requests)
    assert take_violations(environment) == []


def test_a_worker_ends_with_a_rank_that_fails(monkeypatch):
    with Pipeline(layout(mixed=[ranks(stages=2)])) as pipeline:
        monkeypatch.setattr(
            ModelRunner,
            "run",
            lambda self, plan: 1 / 0 if self.model.communicator.shard.rank else [0],
        )
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            pipeline.run(varied_requests(5, [5]))


def test_workers_with_one_different_weight_are_refused(models, tmp_path, monkeypatch):
    folder = models["llama"][0]
    tensors = load_file(models["llama"][0] / "model.safetensors")
    tensors["model.layers.1.mlp.down_proj.weight"][63, 113] *= 1.01
    save_file(tensors, tmp_path / "model.safetensors")
    new_worker = Pipeline._new_worker

    def with_other_files(pipeline, settings, *rest):
        if settings.name == "generation-0":
            settings = replace(settings, engine=replace(settings.engine, checkpoint=tmp_path))
        return new_worker(pipeline, settings, *rest)

    monkeypatch.setattr(Pipeline, "_new_worker", with_other_files)
    with pytest.raises(ConfigError, match="generation-0 has other weights than context-0"):
        serving(folder, context=ranks(), generation=ranks(2))


def test_swapped_rows_change_a_checksum():
    weight = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))
    assert checksum(weight, range(4)) != checksum(weight[[1, 0, 2, 3]], range(4))
