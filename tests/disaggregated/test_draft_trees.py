"""Lookahead, Medusa and EAGLE propose their papers' draft trees, and change no output."""

import json
import random
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton import ConfigError, OutputConfig, Request, load_config
from baton.config import KvCacheConfig, SpeculativeConfig
from baton.messages import Token
from model_engine.spec_decode.head_proposer import HeadProposer
from model_engine.spec_decode.lookahead import LookaheadProposer
from model_engine.spec_decode.speculator import Speculator
from tests.support.features import by_sequence, seeded_sampling
from tests.support.heads import Heads
from tests.support.models import GEMMA, save_tiny_model
from tests.support.pipeline import worker
from tests.support.serving import Serving

pytestmark = pytest.mark.slow


VOCAB_SIZE = 7  # so few that random heads are often right, and far down a side branch
LOOKAHEAD = SpeculativeConfig(decoding_type="Lookahead", adaptive=False)
PROMPTS = [random.Random(length).choices(range(VOCAB_SIZE), k=length) for length in (1, 16, 41)]
REQUESTS = [
    Request(
        input_token_ids=prompt,
        max_tokens=60,
        ignore_eos=True,
        streaming=True,
        sampling=sampling,
        output=output,
    )
    for prompt, sampling, output in zip(
        PROMPTS * 2,
        [
            seeded_sampling(temperature=0),
            seeded_sampling(),
            seeded_sampling(num_return_sequences=3),
            seeded_sampling(frequency_penalty=1),
            seeded_sampling(),
            seeded_sampling(),
        ],
        [OutputConfig()] * 4 + [OutputConfig(generation_logits=True)] * 2,
        strict=True,
    )
]


def small_model(folder, *arguments, **settings):
    save_tiny_model(folder, *arguments, vocab_size=VOCAB_SIZE, dtype="float32", **settings)
    (folder / "tokenizer.json").unlink()
    return folder


def run_all(cluster):
    return list(map(by_sequence, cluster.serve(REQUESTS)))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    # With this shape, a token's hidden state takes two layers of the KV cache.
    return small_model(tmp_path_factory.mktemp("small"), num_key_value_heads=1, hidden_size=48)


@pytest.fixture(scope="module")
def heads(small, tmp_path_factory):
    return {kind: Heads(kind, small, tmp_path_factory.mktemp(kind)) for kind in ("Medusa", "Eagle")}


@pytest.fixture(scope="module")
def expected(small):
    with Serving(small, mixed=[worker()]) as cluster:
        return run_all(cluster)


@pytest.fixture
def side_branch_depths(monkeypatch):
    """Returns a list that gets, for each accepted draft token, its depth in a side branch."""
    depths = []
    verify_draft = Speculator.verify_draft

    def recording(self, sequence, draft, outcomes):
        verdict = verify_draft(self, sequence, draft, outcomes)
        depths.extend(len(draft.tree_slots) for _ in verdict[0])
        return verdict

    monkeypatch.setattr(Speculator, "verify_draft", recording)
    return depths


@pytest.mark.parametrize("kind", ["Lookahead", "Medusa", "Eagle"])
def test_no_bit_of_an_output_changes(small, heads, expected, side_branch_depths, kind):
    config = heads[kind].config() if kind in heads else LOOKAHEAD
    with Serving(
        small, context=[worker()], generation=[worker(speculative_config=config)] * 2
    ) as split:
        assert [by_sequence(split.serve([request])[0]) for request in REQUESTS] == expected
        assert {0, 1, 2} <= set(side_branch_depths)
        global_ids = list(map(split.start, REQUESTS))
        split.kill_at(
            lambda event: isinstance(event, Token) and event.follows_draft and event.position > 20
        )
        assert [by_sequence(split.finish(global_id)) for global_id in global_ids] == expected

    crowded = worker(pool_tokens=300, tokens_per_block=5, max_num_tokens=30, host_bytes=1 << 20)
    for speculation in (config, replace(config, adaptive=True)):
        with Serving(small, mixed=[replace(crowded, speculative_config=speculation)]) as mixed:
            assert run_all(mixed) == expected


@pytest.mark.parametrize("kind", ["Medusa", "Eagle"])
def test_the_trees_are_those_of_the_papers(small, heads, side_branch_depths, monkeypatch, kind):
    """The hidden states may have been transferred, reused, forked or computed on a side branch."""
    trees = []
    propose = HeadProposer.propose

    def recording(self, sequence, count):
        token_ids = sequence.token_ids.copy()
        tree = propose(self, sequence, count)
        trees.append((token_ids, count, tree))
        return tree

    monkeypatch.setattr(HeadProposer, "propose", recording)
    config = heads[kind].config(max_draft_len=9, max_depth=3, max_branches=3)
    generation = worker(tokens_per_block=24, max_num_tokens=22, speculative_config=config)
    with Serving(small, context=[worker()], generation=[generation]) as split:
        for sampling in (seeded_sampling(), seeded_sampling(seed=6, num_return_sequences=2)):
            split.serve([replace(REQUESTS[2], max_tokens=30, sampling=sampling)])
    whole = [(token_ids, tree) for token_ids, count, tree in trees if count == 9 and tree.paths]
    assert len(whole) > 15
    assert max(side_branch_depths) > 1
    for token_ids, tree in whole:
        assert tree.paths == list(heads[kind].tree(token_ids, 9, 3, 3))


def test_lookaheads_window_gets_the_models_token_after_each_column(small, heads, monkeypatch):
    probe_results = []
    sent = {}
    propose = LookaheadProposer.propose
    on_probe_result = LookaheadProposer.on_probe_result

    def recording_propose(self, sequence, count):
        sent["tokens"] = sequence.token_ids.copy()
        sent["tree"] = propose(self, sequence, count)
        return sent["tree"]

    def recording_on_probe_result(self, sequence, probe, outcome):
        probe_results.append(([*sent["tokens"], *sent["tree"].probes[probe]], outcome))
        on_probe_result(self, sequence, probe, outcome)

    monkeypatch.setattr(LookaheadProposer, "propose", recording_propose)
    monkeypatch.setattr(LookaheadProposer, "on_probe_result", recording_on_probe_result)
    with Serving(small, mixed=[worker(speculative_config=LOOKAHEAD)]) as cluster:
        cluster.serve([replace(REQUESTS[0], input_token_ids=PROMPTS[2])])
    assert len(probe_results) > 30
    for token_ids, outcome in probe_results:
        assert outcome == heads["Eagle"].base(torch.tensor([token_ids])).logits[0, -1].argmax()


@pytest.mark.parametrize("size", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_lookahead_on_several_ranks(small, side_branch_depths, size):
    results = []
    for config in (None, LOOKAHEAD):
        with Serving(small, mixed=[worker(speculative_config=config, **{size: 2})]) as cluster:
            results.append(run_all(cluster))
    assert results[0] == results[1]
    assert max(side_branch_depths) > 1


def test_with_attention_windows(tmp_path, side_branch_depths):
    folder = small_model(tmp_path / "model", "gemma3_text", **GEMMA)
    results = []
    narrow = KvCacheConfig(max_tokens=4096, tokens_per_block=4, max_attention_window=[9])
    for config in (None, LOOKAHEAD, Heads("Medusa", folder, tmp_path).config()):
        plain = replace(worker(max_num_tokens=40), kv_cache_config=narrow)
        side_branch_depths[:] = []
        with Serving(
            folder, context=[plain], generation=[replace(plain, speculative_config=config)]
        ) as cluster:
            results.append(run_all(cluster))
        assert any(side_branch_depths) == bool(config)
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize(
    ("kind", "changes", "settings", "cause"),
    [
        ("Eagle", {"draft_vocab_size": 5}, {}, "EAGLE-3 is not supported"),
        ("Eagle", {"num_hidden_layers": 2}, {}, "must be one llama or qwen2 layer"),
        ("Eagle", {"vocab_size": 8}, {}, "vocab_size is 8, and must be the model's 7"),
        (
            "Eagle",
            {},
            {"kv_cache_config": KvCacheConfig(max_attention_window=[9])},
            "a layer that has no window",
        ),
        ("Medusa", {"medusa_num_heads": None}, {}, "medusa_num_heads"),
        ("Medusa", {"medusa_num_heads": 5}, {}, "4.0.linear.weight"),
        ("Medusa", {}, {"tensor_parallel_size": 2}, "the only parallel size that works is 1"),
    ],
)
def test_heads_that_do_not_fit_are_refused_by_name(small, tmp_path, kind, changes, settings, cause):
    config = Heads(kind, small, tmp_path).config()
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(ConfigError, match=cause):
        Serving(small, mixed=[replace(worker(speculative_config=config), **settings)])


def test_medusas_heads_may_lie_in_a_whole_checkpoint(small, expected, tmp_path):
    config = Heads("Medusa", small, tmp_path).config()
    path = tmp_path / "medusa_lm_head.safetensors"
    save_file(
        {f"medusa_head.{name}": tensor for name, tensor in load_file(path).items()},
        tmp_path / "model.safetensors",
    )
    path.unlink()
    with Serving(small, mixed=[worker(speculative_config=config)]) as cluster:
        assert run_all(cluster) == expected
        assert cluster.stats("mixed-0").accepted_draft_tokens


def test_tensorrt_llms_keys(caplog):
    settings = {"decoding_type": "Eagle", "speculative_model_dir": "heads", "num_eagle_layers": 3}
    settings |= {"dynamic_tree_max_topK": 2, "eagle_choices": [[0], [0, 0]]}
    config = load_config(
        {"model": "m", "speculative_config": settings}
    ).generation_servers.speculative_config
    assert config == SpeculativeConfig(
        decoding_type="Eagle", speculative_model="heads", max_depth=3, max_branches=2
    )
    assert "eagle_choices" in caplog.text
    with pytest.raises(ConfigError, match="max_window_size needs decoding_type: Lookahead"):
        load_config({"speculative_config": settings | {"max_window_size": 4}})
