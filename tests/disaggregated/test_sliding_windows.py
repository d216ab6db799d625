"""Sliding-window attention across the split: the outputs, and the KV that is held and moved."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from baton import ConfigError, load_config
from baton.messages import SlidingWindow, TokenizedRequest
from benchmarks.model_specs import change_spec
from model_engine.kv_cache.sliding_window import build_window_policies, distinct_blocks
from tests.support.engine_harness import Harness, load_decoder, random_prompt, read_spec
from tests.support.features import FEATURES, by_sequence
from tests.support.models import GEMMA, save_tiny_model
from tests.support.pipeline import TINY_SPEC, Pipeline, layout, varied_requests, worker
from tests.support.serving import Serving

pytestmark = pytest.mark.slow


WINDOW = 64
SINKS = 16
CHUNK = 32
LONG_SPEC = change_spec(TINY_SPEC, max_positions=1024)
LAYER_TOKEN_BYTES = 2 * TINY_SPEC.num_kv_heads * TINY_SPEC.head_dim * 2


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return save_tiny_model(
        tmp_path_factory.mktemp("gemma"), "gemma3_text", **GEMMA, max_position_embeddings=1024
    )


def test_sinks_and_a_window_for_each_layer_agree_with_transformers_under_those_masks(tmp_path):
    folder = save_tiny_model(
        tmp_path, "qwen2", use_sliding_window=True, sliding_window=400, max_window_layers=1
    )
    decoder = load_decoder(
        folder, torch.float32, spec=read_spec(folder).with_max_windows([21, 6], sinks=3)
    )
    tokenized = TokenizedRequest(random_prompt(90), max_tokens=30)
    [output] = Harness(decoder, torch.float32, tokens_per_block=4, chunk=9).generate([tokenized])

    token_ids = torch.tensor([tokenized.prompt_token_ids + output.token_ids[:-1]])
    query, key = torch.meshgrid(*[torch.arange(token_ids.shape[1])] * 2, indexing="ij")
    masks = {
        kind: ((key <= query) & ((key < 3) | (query - key < size)))[None, None]
        for kind, size in {"full_attention": 21, "sliding_attention": 6}.items()
    }
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.inference_mode():
        expected = oracle(
            token_ids, attention_mask=masks, logits_to_keep=30, use_cache=False
        ).logits[0]
    torch.testing.assert_close(output.log_probs, expected.log_softmax(-1), rtol=0, atol=2e-4)


def test_at_ten_times_the_window_a_layer_holds_the_window_the_sinks_and_one_chunk(folder):
    decoder = load_decoder(
        folder, torch.bfloat16, spec=read_spec(folder).with_max_windows([1024, WINDOW], SINKS)
    )
    harness = Harness(decoder, chunk=CHUNK)
    in_use = []
    request = harness.add(TokenizedRequest(random_prompt(10 * WINDOW), max_tokens=3 * WINDOW))
    while plan := harness.scheduler.schedule():
        in_use.append([16 * pool.counts().in_use for pool in harness.scheduler.cache.pools])
        harness.scheduler.apply(harness.runner.run(plan))
    assert request.is_finished
    assert max(full for full, _ in in_use) == 13 * WINDOW
    assert max(windowed for _, windowed in in_use) == WINDOW + SINKS + CHUNK


@pytest.mark.parametrize("length", [10 * WINDOW, 10 * WINDOW + 7])
def test_at_ten_times_the_window_only_it_and_the_sinks_are_moved(length):
    spec = LONG_SPEC.with_max_windows([1024, WINDOW], SINKS)
    requests = varied_requests(0, [length])
    with Pipeline(layout(mixed=[worker()]), spec) as mixed:
        expected = mixed.run(requests)
    with Pipeline(layout([worker(max_num_tokens=CHUNK)], [worker()]), spec) as split:
        assert split.run(requests) == expected
        received = split.stats("generation-0")
    padding = -length % 16
    windowed = received.kv_bytes_received // LAYER_TOKEN_BYTES - length - padding
    assert (windowed, received.prefill_tokens) == (WINDOW + SINKS + (16 if padding else 0), 0)


def test_freed_blocks_let_more_requests_run_than_would_fit(folder):
    decoder = load_decoder(folder, torch.bfloat16, spec=read_spec(folder).with_max_windows([32]))
    harness = Harness(decoder, num_blocks=32, chunk=CHUNK)
    requests = [
        harness.add(TokenizedRequest(random_prompt(400, seed), 200), global_id=seed)
        for seed in range(4)
    ]
    while not all(request.sequences[0].num_outputs for request in requests):
        harness.step()
    assert len(harness.scheduler.running) == 4
    assert all(
        len(distinct_blocks(request.sequences[0].block_tables[0])) <= 4 for request in requests
    )


def test_a_next_turn_reuses_the_last_window(gemma):
    decoder = load_decoder(gemma, torch.bfloat16)
    first = TokenizedRequest(random_prompt(200), max_tokens=41)
    harness = Harness(decoder, chunk=CHUNK)
    second = TokenizedRequest(
        first.prompt_token_ids + harness.generate([first])[0].token_ids + random_prompt(50, seed=1),
        max_tokens=8,
    )
    [warm] = harness.generate([second])
    [cold] = Harness(decoder).generate([second])
    assert (warm.cached_tokens, warm.token_ids) == (240, cold.token_ids)


def test_a_narrow_group_gets_a_smaller_pool():
    full, narrow = build_window_policies(
        [None, SlidingWindow(1024)], 16, max_batch_size=64, max_num_tokens=8192
    )
    assert (full.pool_size(100_000), narrow.pool_size(100)) == (100_000, 100)
    assert 64 * 1024 // 16 < narrow.pool_size(100_000) < 20_000


def test_every_feature_on_gemma_split_between_unlike_workers_and_in_small_pools(gemma):
    streams = [replace(request, streaming=True) for request in FEATURES.values()]
    with Serving(gemma, mixed=[worker(reuse=False)]) as mixed:
        expected = list(map(by_sequence, mixed.serve(streams)))
    context = worker(tokens_per_block=4, max_num_tokens=10, pipeline_parallel_size=3)
    generation = worker(pool_tokens=702, tokens_per_block=6, max_num_tokens=20, host_bytes=1 << 20)
    with Serving(gemma, context=[context], generation=[generation]) as split:
        for _ in range(2):
            assert list(map(by_sequence, split.serve(streams))) == expected


def test_gemma_on_tensor_ranks_gives_the_single_workers_tokens(gemma):
    spec = change_spec(read_spec(gemma), dtype="float32")
    requests = varied_requests(0, [50], vocab_size=300)
    with Pipeline(layout(mixed=[worker()]), spec) as mixed:
        expected = mixed.run(requests)
    with Pipeline(
        layout([worker(tensor_parallel_size=2)], [worker(pipeline_parallel_size=2)]), spec
    ) as split:
        assert split.run(requests) == expected


def test_windows_that_cannot_be_are_refused():
    with pytest.raises(
        ConfigError,
        match="max_attention_window changes the answer, and differs on context-0 and gen",
    ):
        load_config({"generation_servers": {"kv_cache_config": {"max_attention_window": [64]}}})
    with pytest.raises(ConfigError, match="3 sizes for the model's 2 layers"):
        TINY_SPEC.with_max_windows([8, 8, 8])
    with pytest.raises(ConfigError, match="sink_token_length needs a window"):
        TINY_SPEC.with_max_windows([], sinks=4)
