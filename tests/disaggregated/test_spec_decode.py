"""Speculative decoding changes how many steps an output takes, and nothing else."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from baton import ConfigError, Draft, FinishReason, InvalidRequestError, OutputConfig, load_config
from baton.config import SpeculativeConfig
from baton.messages import SamplingParams
from model_engine.sampling.draft_acceptance import accept_or_reject_draft
from model_engine.sampling.sampler import sample
from model_engine.spec_decode.draft_length import StepCosts, choose_draft_lengths
from model_engine.step_plan import DraftAcceptance, SamplingMetadata
from orchestrator.hub.model_source import ModelSource
from orchestrator.model.files import ModelFiles
from tests.support.features import PROMPT, completion, seeded_sampling
from tests.support.models import GEMMA, VOCAB_SIZE, save_blurred_copy, save_tiny_model
from tests.support.pipeline import worker
from tests.support.serving import Serving

pytestmark = pytest.mark.slow


LOOKUP = SpeculativeConfig(decoding_type="NGram", adaptive=False)
LONG = [
    completion(seeded_sampling(temperature=temperature), max_tokens=90, ignore_eos=True)
    for temperature in (0, 0.3, 1)
]


def drafted_by(folder, **settings):
    return SpeculativeConfig(
        decoding_type="DraftTarget", speculative_model=str(folder), **{"adaptive": False} | settings
    )


def tokens_of(serving, requests):
    return [responses[-1].result.output_token_ids[0] for responses in serving.serve(requests)]


@pytest.fixture(scope="module")
def plain(folder):
    with Serving(folder, context=[worker()], generation=[worker()]) as serving:
        yield serving


@pytest.mark.parametrize("num_right", [0, 1, 5, 14])
def test_each_right_token_of_a_draft_saves_a_step(plain, num_right):
    [expected] = plain.results(completion())
    [tokens] = expected.output_token_ids
    draft_ids = tokens[:num_right] + [(token + 1) % VOCAB_SIZE for token in tokens[num_right:]]
    before = plain.stats("generation-0").steps
    [result] = plain.results(completion(draft=Draft(token_ids=draft_ids)))
    assert (result.output_token_ids, result.text) == ([tokens], expected.text)
    steps = plain.stats("generation-0").steps - before
    assert result.decoding_iterations == 1 + steps == max(2, 14 - max(0, num_right - 1))

    [verified] = plain.results(completion(draft=Draft(token_ids=draft_ids, verify_only=True)))
    assert verified.output_token_ids == [tokens[: num_right + 1]]


def test_verify_only_ends_an_output_before_min_tokens(plain):
    request = completion(seeded_sampling(temperature=0, min_tokens=10))
    [tokens] = tokens_of(plain, [request])
    draft = Draft(token_ids=[tokens[0], (tokens[1] + 1) % VOCAB_SIZE], verify_only=True)
    assert tokens_of(plain, [replace(request, draft=draft)]) == [tokens[:2]]


def test_a_stop_inside_a_right_draft_ends_the_output_there(plain):
    [tokens] = tokens_of(plain, [completion()])
    stopped = completion(stop_words=[tokens[4:6]])
    [expected] = plain.results(stopped)
    [result] = plain.results(replace(stopped, draft=Draft(token_ids=tokens)))
    assert result.output_token_ids == expected.output_token_ids != [tokens]
    assert result.finish_reason == FinishReason.STOP_WORDS


def test_a_threshold_takes_just_the_tokens_that_are_likely_enough(plain):
    draft_ids = PROMPT[:6]
    scored = completion(input_token_ids=PROMPT + draft_ids, output=OutputConfig(prompt_log_probs=0))
    probs = [np.exp(entry.log_prob) for entry in plain.results(scored)[0].prompt_log_probs[-6:]]
    for threshold in sorted(probs)[:3]:
        draft = Draft(token_ids=draft_ids, acceptance_threshold=1.01 * threshold, verify_only=True)
        num_accepted = next(index for index, prob in enumerate(probs) if prob <= threshold)
        [tokens] = tokens_of(plain, [completion(draft=draft)])
        assert (tokens[:-1], len(tokens)) == (draft_ids[:num_accepted], num_accepted + 1)


def test_draft_logits_keep_the_distribution_and_are_accepted_as_often_as_can_be():
    ours = np.array([0.5, 0.3, 0.15, 0.05])
    theirs = np.array([0.1, 0.3, 0.2, 0.4])
    draft_ids = np.random.default_rng(0).choice(4, 4000, p=theirs).tolist()
    counts = Counter()
    accepted = 0
    for seed, draft_id in enumerate(draft_ids):
        metadata = SamplingMetadata(SamplingParams(seed=seed, temperature=1), position=7)
        acceptance = DraftAcceptance(draft_id, None, np.log(theirs).astype(np.float32).tobytes())
        token = accept_or_reject_draft(
            np.log(ours), metadata, acceptance, sample(np.log(ours), metadata)
        )
        counts[token] += 1
        accepted += token == draft_id
    assert [counts[token] / 4000 for token in range(4)] == pytest.approx(ours, abs=0.025)
    assert accepted / 4000 == pytest.approx(np.minimum(ours, theirs).sum(), abs=0.025)


@pytest.mark.parametrize(
    ("draft", "message"),
    [
        (Draft(token_ids=[]), "from 1 to 4096 entries, not 0"),
        (Draft(token_ids=[VOCAB_SIZE]), "in draft.token_ids is outside the vocabulary"),
        (Draft(token_ids=[1], acceptance_threshold=0), "acceptance_threshold must be above 0"),
        (Draft(token_ids=[1], logits=bytes(8)), "draft.logits has 8 bytes"),
        (
            Draft(token_ids=[1], logits=np.full(VOCAB_SIZE, np.nan, np.float32).tobytes()),
            "neither NaN",
        ),
    ],
)
def test_a_bad_draft_is_refused(plain, draft, message):
    with pytest.raises(InvalidRequestError, match=message):
        plain.start(completion(draft=draft))


def test_a_model_that_drafts_for_itself_is_always_right_even_when_sampling(folder, plain):
    with Serving(
        folder, mixed=[worker(speculative_config=drafted_by(folder, max_draft_len=7))]
    ) as serving:
        assert tokens_of(serving, LONG) == tokens_of(plain, LONG)
        stats = serving.stats("mixed-0")
    assert stats.accepted_draft_tokens == stats.draft_tokens > 220


def test_a_draft_model_that_saves_nothing_is_left_alone(folder, plain, monkeypatch):
    monkeypatch.setattr("model_engine.engine.time_steps", lambda *_: StepCosts({1: 1.0, 64: 8.0}))
    with Serving(
        folder, mixed=[worker(speculative_config=drafted_by(folder, adaptive=True))]
    ) as serving:
        assert tokens_of(serving, LONG) == tokens_of(plain, LONG)
        assert serving.stats("mixed-0").draft_tokens == 0


def test_adaptive_lookup_follows_a_repeat_and_gives_up_on_noise(folder, plain, monkeypatch):
    monkeypatch.setattr("model_engine.engine.time_steps", lambda *_: StepCosts({1: 1.0, 64: 20.0}))
    loop = replace(LONG[0], logit_bias={40: 100.0})
    with Serving(
        folder, mixed=[worker(speculative_config=replace(LOOKUP, adaptive=True))]
    ) as serving:
        assert tokens_of(serving, LONG[2:]) == tokens_of(plain, LONG[2:])
        assert serving.stats("mixed-0").draft_tokens < 10
        [result] = serving.results(loop)
    assert result.output_token_ids == [[40] * 90]
    assert result.decoding_iterations < 20


def test_drafts_shrink_with_their_acceptance_rate_and_with_the_load():
    costs = StepCosts({1: 1.0, 8: 1.2, 64: 9.6})  # from 8 rows on, a row costs its full share

    def length(acceptance_rate, rows):
        return max(
            choose_draft_lengths(
                [[acceptance_rate**depth for depth in range(1, 21)]] * rows,
                rows,
                64 - rows,
                costs,
                [],
            )[0]
        )

    assert length(0.95, 1) > length(0.5, 1) > length(0.02, 1) == 0
    assert length(0.95, 1) > length(0.95, 3) > length(0.95, 8) == 0


@pytest.mark.parametrize("layout", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_with_several_ranks(folder, layout):
    kinds = [None, LOOKUP, *[drafted_by(folder)] * (layout == "tensor_parallel_size")]
    outputs = []
    for config in kinds:
        with Serving(folder, mixed=[worker(speculative_config=config, **{layout: 2})]) as serving:
            outputs.append(tokens_of(serving, LONG))
            assert bool(serving.stats("mixed-0").accepted_draft_tokens) == bool(config)
    assert outputs == outputs[:1] * len(kinds)


def test_with_attention_windows(tmp_path):
    folder = save_tiny_model(tmp_path / "target", "gemma3_text", **GEMMA)
    outputs = []
    for config in (
        None,
        LOOKUP,
        drafted_by(save_blurred_copy(folder, tmp_path / "draft"), max_draft_len=9),
    ):
        with Serving(
            folder, mixed=[worker(tokens_per_block=4, max_num_tokens=12, speculative_config=config)]
        ) as serving:
            outputs.append(tokens_of(serving, LONG) + tokens_of(serving, LONG[:1]))
            assert bool(serving.stats("mixed-0").accepted_draft_tokens) == bool(config)
    assert outputs[0] == outputs[1] == outputs[2]


def test_only_a_pipeline_that_generates_refuses_a_draft_model():
    settings = {
        "speculative_config": {"decoding_type": "DraftTarget", "speculative_model": "small"}
    }
    assert (
        load_config(
            settings | {"context_servers": {"pipeline_parallel_size": 2}}
        ).context_servers.num_ranks
        == 2
    )
    with pytest.raises(
        ConfigError, match="generation-0: a speculative_model cannot be combined with pipeline"
    ):
        load_config(settings | {"generation_servers": {"pipeline_parallel_size": 2}})


def test_a_draft_model_with_another_vocabulary_is_refused_by_name(folder, tmp_path):
    other = save_tiny_model(tmp_path)
    (other / "tokenizer.json").write_text(
        (other / "tokenizer.json").read_text().replace("<|endoftext|>", "<|end|>")
    )
    settings = {"decoding_type": "DraftTarget", "speculative_model": str(other)}
    with pytest.raises(ConfigError, match=f"speculative_model {other} has another vocabulary"):
        ModelFiles(ModelSource(load_config({"model": str(folder), "speculative_config": settings})))
