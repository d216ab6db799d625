"""The sampler against transformers' logits processors, and the rules that end a sequence."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from baton.messages import SamplingParams, TokenizedRequest
from baton.response import FinishReason
from model_engine.request import Sequence
from model_engine.sampling.rules import build_sampling_metadata, check_stop
from model_engine.sampling.sampler import apply_penalties, compute_token_weights, sample
from model_engine.step_plan import SamplingExtras, SamplingMetadata

PROMPT = [3, 4, 4, 5]
END = 9


def sequence_after(output, max_tokens=100, stop_words=(), index=0, **sampling):
    tokenized = TokenizedRequest(
        PROMPT, max_tokens, SamplingParams(**sampling), [END], list(stop_words)
    )
    return Sequence(tokenized, index, PROMPT + output)


def metadata_after(output=(), **settings):
    return build_sampling_metadata(sequence_after(list(output), **settings))


def random_logits(size, seed=0):
    return np.random.default_rng(seed).normal(scale=2, size=size).astype(np.float32)


def oracle_probabilities(logits, output, **settings):
    sampling = SamplingParams(**settings)
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
            transformers.MinNewTokensLengthLogitsProcessor(len(PROMPT), sampling.min_tokens, END),
            transformers.TemperatureLogitsWarper(sampling.temperature),
            transformers.TopKLogitsWarper(sampling.top_k or len(logits)),
            transformers.TopPLogitsWarper(sampling.top_p),
            transformers.MinPLogitsWarper(sampling.min_p),
        ]
    )
    scores = processors(torch.tensor([PROMPT + output]), torch.tensor(logits).double()[None])
    return scores.softmax(-1)[0].numpy()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.3},
        {"temperature": 2.5},
        {"top_k": 1},
        {"top_k": 7},
        {"top_k": 1000},
        {"top_p": 0.8},
        {"top_p": 1e-9},
        {"min_p": 0.1},
        {"min_p": 1.0},
        {"repetition_penalty": 1.5},
        {"repetition_penalty": 0.7},
        {"min_tokens": 3},
        {"min_tokens": 4},
        {
            "temperature": 1.4,
            "top_k": 12,
            "top_p": 0.9,
            "min_p": 0.15,
            "repetition_penalty": 1.3,
            "min_tokens": 9,
        },
    ],
    ids=str,
)
def test_probabilities_agree_with_transformers(settings):
    settings = {"temperature": 1.0} | settings
    output = [5, 20, 20]
    metadata = metadata_after(output, **settings)
    for seed in range(25):
        logits = random_logits(50, seed)
        weights = compute_token_weights(apply_penalties(logits, metadata), metadata)
        np.testing.assert_allclose(
            weights / weights.sum(), oracle_probabilities(logits, output, **settings), rtol=1e-9
        )


@pytest.mark.parametrize(("presence", "frequency"), [(0.5, 0), (0, 0.25), (-1, 0.25)])
def test_presence_and_frequency_penalties_count_only_the_output(presence, frequency):
    metadata = metadata_after([1, 2, 2, 2], presence_penalty=presence, frequency_penalty=frequency)
    scores = apply_penalties(np.zeros(6, np.float32), metadata)
    assert scores.tolist() == [0, -presence - frequency, -presence - 3 * frequency, 0, 0, 0]


@pytest.mark.parametrize("key", ["seed", "sequence_index", "position"])
def test_samples_follow_the_probabilities_along_each_key(key):
    settings = {"temperature": 1.5, "top_k": 6}
    logits = random_logits(12)
    num_samples = 6000
    base = metadata_after(**settings)
    metadatas = [
        metadata_after(seed=value, **settings) if key == "seed" else replace(base, **{key: value})
        for value in range(num_samples)
    ]
    counts = Counter(sample(logits, metadata) for metadata in metadatas)
    for token_id, probability in enumerate(oracle_probabilities(logits, [], **settings)):
        deviation = math.sqrt(num_samples * probability * (1 - probability))
        assert abs(counts[token_id] - num_samples * probability) <= 4 * deviation


def test_each_token_of_each_sequence_gets_its_own_random_number():
    flat = np.zeros(100_000, np.float32)
    metadatas = [
        metadata_after([0] * length, index=index, temperature=1.0)
        for length in range(4)
        for index in range(4)
    ]
    assert len({sample(flat, metadata) for metadata in metadatas}) == len(metadatas)


@pytest.mark.parametrize("temperature", [0, 5e-324, 1e-6])
def test_a_tiny_temperature_takes_the_best_token(temperature):
    logits = random_logits(50)
    metadatas = [metadata_after(temperature=temperature, seed=seed) for seed in range(20)]
    assert {sample(logits, metadata) for metadata in metadatas} == {logits.argmax()}


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_logits_that_are_not_finite_give_no_token(bad, temperature):
    logits = random_logits(12)
    logits[7] = bad
    assert sample(logits, metadata_after(temperature=temperature)) is None


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    "settings",
    [
        {"min_tokens": 1, "stop_words": [[token_id] for token_id in range(12)]},
        {"repetition_penalty": 5e-324},
    ],
    ids=["every token is banned", "a penalty overflows"],
)
def test_settings_that_leave_no_finite_score_give_no_token(settings, temperature):
    metadata = metadata_after(temperature=temperature, top_p=0.9, **settings)
    assert sample(np.ones(12, np.float32), metadata) is None


def test_min_tokens_bans_what_would_end_the_sequence():
    settings = {"min_tokens": 2, "stop_words": [[7], [1, 2]]}
    assert sorted(metadata_after([1], **settings).banned_ids) == [7, END]
    assert metadata_after([1, 1], **settings).banned_ids == []


@pytest.mark.parametrize(
    ("output", "settings", "reason", "word"),
    [
        ([1], {"max_tokens": 2}, None, None),
        ([1, 1], {"max_tokens": 2}, FinishReason.LENGTH, None),
        ([END], {"max_tokens": 1}, FinishReason.END_ID, None),
        ([7], {"max_tokens": 1, "stop_words": [[7]]}, FinishReason.STOP_WORDS, [7]),
        ([1, 1], {"max_tokens": 2, "min_tokens": 2}, FinishReason.LENGTH, None),
        ([END], {}, FinishReason.END_ID, None),
        ([1, END], {"min_tokens": 1}, FinishReason.END_ID, None),
        ([7], {"stop_words": [[8], [7]]}, FinishReason.STOP_WORDS, [7]),
        ([1, 2], {"stop_words": [[1, 2]]}, FinishReason.STOP_WORDS, [1, 2]),
        ([1, 2], {"stop_words": [[1, 2]], "min_tokens": 2}, None, None),
        ([2, 1], {"stop_words": [[1, 2]]}, None, None),
        ([2], {"stop_words": [[PROMPT[-1], 2]]}, None, None),  # a word does not start in the prompt
    ],
)
def test_finish_rules(output, settings, reason, word):
    sequence = sequence_after(output, **settings)
    assert check_stop(sequence.tokenized, sequence.token_ids) == (reason, word)


@pytest.mark.parametrize(
    "settings", [{}, {"top_k": 5}, {"top_k": 50}, {"top_p": 0.8, "min_p": 0.1}], ids=str
)
def test_sampling_among_the_few_tokens_of_a_grammar_equals_sampling_among_all(settings):
    rng = np.random.default_rng(0)
    for position in range(50):
        logits = np.where(rng.random(200) < 0.1, rng.normal(size=200), -np.inf).astype(np.float32)
        metadata = SamplingMetadata(SamplingParams(temperature=0.8, **settings), position=position)
        masked = replace(metadata, extras=SamplingExtras(allowed=b"mask"))
        assert sample(logits, masked) == sample(logits, metadata)
