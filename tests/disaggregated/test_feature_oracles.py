"""What each feature computes on a split cluster, against transformers or its definition."""

import json
import math
import random
import re
import threading
from contextlib import contextmanager
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from baton import FinishReason, OutputConfig, ToolCall
from model_engine.runner.model_runner import ModelRunner
from tests.support.features import (
    EVERY_OUTPUT,
    FEATURES,
    PROMPT,
    SCHEMA,
    completion,
    guided,
    seeded_sampling,
)
from tests.support.models import VOCAB_SIZE
from tests.support.oracles import check_equals_generate
from tests.support.pipeline import MAX_WAIT_S, worker
from tests.support.serving import Serving


@pytest.fixture(scope="module")
def split(folder):
    context = worker(dtype="float32", max_num_tokens=24)
    generation = worker(dtype="float32")
    with Serving(folder, context=[context], generation=[generation]) as serving:
        yield serving


@pytest.fixture(scope="module")
def model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def logits_of(model, token_ids, **options):
    return model(
        torch.tensor([token_ids]), attention_mask=torch.ones(1, len(token_ids)), **options
    ).logits[0]


def assert_log_probs(actual, logits, token_ids, num_top):
    assert [entry.token_id for entry in actual] == token_ids
    for entry, row in zip(actual, logits.log_softmax(-1), strict=True):
        assert entry.log_prob == pytest.approx(row[entry.token_id].item(), abs=1e-4)
        assert entry.rank == 1 + (row > row[entry.token_id]).sum()
        assert list(entry.top) == row.topk(num_top).indices.tolist()
        assert list(entry.top.values()) == pytest.approx(
            row.topk(num_top).values.tolist(), abs=1e-4
        )


@pytest.mark.parametrize("settings", [{}, {"num_return_sequences": 3}, {"beam_width": 3}], ids=str)
def test_eight_tokens_have_eight_of_each_output_even_when_the_prompt_is_cached(
    split, model, settings
):
    split.results(completion())
    results = split.results(
        completion(
            seeded_sampling(repetition_penalty=1.5, **settings), max_tokens=8, output=EVERY_OUTPUT
        )
    )
    prompt_logits = logits_of(model, PROMPT)
    assert_log_probs(results[0].prompt_log_probs, prompt_logits[:-1], PROMPT[1:], num_top=1)
    np.testing.assert_allclose(results[0].context_logits, prompt_logits, atol=1e-4)
    for result in results:
        assert result.decoding_iterations == 8
        for beam, output in enumerate(result.output_token_ids):
            logits = logits_of(model, PROMPT + output[:-1])[-8:]
            assert_log_probs(result.log_probs[beam], logits, output, num_top=2)
            assert result.cum_log_probs[beam] == pytest.approx(
                sum(entry.log_prob for entry in result.log_probs[beam])
            )
            np.testing.assert_allclose(result.generation_logits[beam], logits, atol=1e-4)


def test_normalised_log_probs_are_of_what_was_sampled_from(split, model):
    output = OutputConfig(log_probs=9, normalize_log_probs=True)
    [result] = split.results(completion(seeded_sampling(temperature=0.5, top_k=4), output=output))
    [token_ids] = result.output_token_ids
    logits = logits_of(model, PROMPT + token_ids[:-1])[-len(token_ids) :] / 0.5
    logits[logits < logits.topk(4).values[:, -1:]] = -math.inf
    assert_log_probs(result.log_probs[0], logits, token_ids, num_top=4)


def test_the_first_of_several_sequences_is_the_lone_output(split):
    several = split.results(completion(seeded_sampling(num_return_sequences=3)))
    assert several[0].output_token_ids == split.results(completion())[0].output_token_ids
    assert [
        (result.sequence_index, result.is_sequence_final, result.is_final) for result in several
    ] == [(index, True, index == 2) for index in range(3)]
    assert several[-1].usage.output_tokens == sum(
        len(result.output_token_ids[0]) for result in several
    )


def test_a_stop_string_ends_its_own_sequence_alone(split):
    request = FEATURES["sequences with stop strings"]
    stopped = split.results(request)
    whole = split.results(replace(request, stop=[]))
    assert [result.text for result in stopped] == [
        re.split("[a-z]", result.text)[0] for result in whole
    ]
    assert len({result.decoding_iterations for result in stopped}) > 2


@pytest.mark.parametrize("seed", range(24))
def test_beams_equal_transformers(split, model, seed):
    rng = random.Random(seed)
    end_id = rng.randrange(1, VOCAB_SIZE)
    check_equals_generate(
        split,
        model,
        prompt=rng.choices(range(1, VOCAB_SIZE), k=rng.choice([1, 15, 16, 33])),
        max_tokens=rng.choice([1, 2, 9, 20]),
        end_id=end_id,
        bias={end_id: rng.choice([1.0, 3.0, 4.0])},  # so that beams end at many lengths
        beam_width=rng.choice([2, 3, 5]),
        length_penalty=rng.choice([-0.5, 0.0, 1.0, 2.0]),
        early_stopping=rng.choice([True, False, "never"]),
        no_repeat_ngram_size=rng.choice([0, 2]),
    )


def test_a_high_diversity_rate_leaves_each_beam_one_child(split):
    def first_tokens(rate):
        [result] = split.results(
            completion(
                seeded_sampling(beam_width=4, beam_search_diversity_rate=rate), ignore_eos=True
            )
        )
        return {beam[0] for beam in result.output_token_ids}

    assert len(first_tokens(0)) < len(first_tokens(50)) == 4


@pytest.mark.parametrize("size", [1, 2, 3])
def test_no_repeat_ngram_equals_transformers(split, model, size):
    few_tokens = dict.fromkeys(PROMPT[:3], 6.0)  # so that there is something to repeat
    [plain] = check_equals_generate(split, model, PROMPT, 30, bias=few_tokens)
    assert check_equals_generate(
        split, model, PROMPT, 30, bias=few_tokens, no_repeat_ngram_size=size
    ) != [plain]


def test_bad_words_equal_transformers_across_the_hand_off(split, model):
    [plain] = check_equals_generate(split, model, PROMPT, 12)
    for word in (plain[:1], plain[:2], plain[2:5], [PROMPT[-1], *plain[:2]]):
        assert check_equals_generate(split, model, PROMPT, 12, bad_words=[word]) != [plain]


def test_an_embedding_bias_is_added_to_the_logits(split, model):
    bias = torch.randn(VOCAB_SIZE, generator=torch.Generator().manual_seed(0)) * 3
    [result] = split.results(
        completion(seeded_sampling(temperature=0), embedding_bias=bias.tolist(), logit_bias={9: 2})
    )
    [output] = result.output_token_ids
    bias[9] += 2
    assert (
        output
        == (logits_of(model, PROMPT + output[:-1])[-len(output) :] + bias).argmax(-1).tolist()
    )


def test_top_p_decays_to_its_minimum_and_starts_again_after_the_reset_id(split, model):
    output = OutputConfig(log_probs=100, normalize_log_probs=True)
    sampling = seeded_sampling(top_p=0.7, top_p_decay=0.6, top_p_min=0.2)
    reset_id = split.results(completion(sampling))[0].output_token_ids[0][5]
    [result] = split.results(completion(replace(sampling, top_p_reset_id=reset_id), output=output))
    [token_ids] = result.output_token_ids
    top_p = 0.7
    for entry, row in zip(
        result.log_probs[0], logits_of(model, PROMPT + token_ids)[len(PROMPT) - 1 :], strict=False
    ):
        assert (
            len(entry.top)
            == 1 + (row.softmax(-1).sort(descending=True).values.cumsum(0) < top_p).sum()
        )
        top_p = 0.7 if entry.token_id == reset_id else max(0.2, 0.6 * top_p)
    assert reset_id in token_ids[:-1]


def test_position_ids_equal_transformers_and_share_no_cache_with_others(split, model):
    split.results(completion())
    positions = [100 + 3 * (index % 20) for index in range(len(PROMPT))]
    [result] = split.results(
        completion(position_ids=positions, output=OutputConfig(generation_logits=True))
    )
    [output] = result.output_token_ids
    positions += range(positions[-1] + 1, positions[-1] + len(output))
    expected = logits_of(model, PROMPT + output[:-1], position_ids=torch.tensor([positions]))[
        -len(output) :
    ]
    np.testing.assert_allclose(result.generation_logits[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "is_valid"),
    [
        (
            "JSON schema, several times",
            lambda text: jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text)),
        ),
        ("JSON set", lambda text: sorted(map(str, json.loads(text))) == ["1", "12", "a", "ab"]),
        ("regex", re.compile(r"[0-9]{3}-[é接]{4}").fullmatch),
        ("choice", {"zigzag home", "quick lap"}.__contains__),
        ("grammar", re.compile(r"\([a-c]{6}\)").fullmatch),
    ],
)
def test_structured_outputs_have_their_form(split, name, is_valid):
    for seed in range(4):
        for result in split.results(
            replace(FEATURES[name], sampling=replace(FEATURES[name].sampling, seed=seed))
        ):
            assert result.finish_reason is FinishReason.END_ID
            assert is_valid(result.text), result.text


@pytest.mark.parametrize(
    "text", ["a<|endoftext|>b", 'a\x7f"\\\n🏃', "a\ufffdb", "\0 \ufeff\u2028 "]
)
def test_a_choice_is_plain_text_whatever_it_spells(split, text):
    assert split.results(guided(choice=[text]))[0].text == text


def test_a_worker_follows_thousands_of_labels(split):
    labels = [f"label {index}" for index in range(2000)]
    assert split.results(guided(choice=labels))[0].text in labels


def test_a_regex_may_hold_slashes_and_line_breaks(split):
    assert split.results(guided(regex="a/b\n\\/\\n"))[0].text == "a/b\n/\n"


def test_calls_and_reasoning_come_apart_from_the_text(split):
    [result] = split.results(FEATURES["tool call"])
    call = ToolCall(index=0, id=result.tool_calls[0].id, name="run", arguments='{"lane": 2}')
    assert (result.text, result.tool_calls) == ("Go.", [call])
    [result] = split.results(FEATURES["required tool call"])
    assert [(call.name, json.loads(call.arguments)) for call in result.tool_calls] == [
        ("run", {"lane": 1})
    ]
    [result] = split.results(FEATURES["reasoning"])
    assert (result.reasoning, result.text) == ("Which lane?", "Two.")


def test_a_batched_post_processor_changes_only_the_requests_that_name_it(split):
    even = FEATURES["batched post-processor"]
    responses = split.serve([even, completion(), replace(even, sampling=seeded_sampling(seed=6))])
    assert [
        any(token % 2 for token in response.result.output_token_ids[0]) for [response] in responses
    ] == [
        False,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"logits_post_processors": ["broken"]}, "'broken' raised KeyError"),
        ({"embedding_bias": [-math.inf] * VOCAB_SIZE}, "allow no token"),
        (
            {
                "bad_words": [[token_id] for token_id in range(VOCAB_SIZE)],
                "sampling": seeded_sampling(beam_width=2),
            },
            "no token",
        ),
    ],
)
def test_a_request_that_cannot_continue_fails_once_and_alone(split, fields, cause):
    [failed], [neighbour] = split.serve([completion(**fields), completion()])
    assert failed.is_invalid
    assert cause in failed.error
    assert "secret" not in failed.error
    assert neighbour.result.output_token_ids == split.results(completion())[0].output_token_ids


@contextmanager
def workers_must_stop(split, monkeypatch):
    """Checks that the workers stop computing a long request that the `with` block ends.

    Steps beyond the 20th output token wait for the block's end, so no worker can outrun it.
    """

    def held_run(runner, plan):
        starts.extend(chunk.start for chunk in plan.chunks)
        if any(chunk.start > held_after for chunk in plan.chunks):
            assert has_ended.wait(MAX_WAIT_S)
        return run(runner, plan)

    held_after = len(PROMPT) + 20
    starts = []
    has_ended = threading.Event()
    run = ModelRunner.run
    monkeypatch.setattr(ModelRunner, "run", held_run)
    try:
        yield
        split.run_until(lambda: True)  # This sends the dispatcher's commands.
    finally:
        has_ended.set()
    split.wait_until_clean()
    assert max(starts, default=0) <= held_after + 2  # the held step, and one planned ahead


def test_a_stop_string_stops_the_workers(split, monkeypatch):
    request = completion(max_tokens=10, ignore_eos=True)
    [whole] = split.results(request)
    with workers_must_stop(split, monkeypatch):
        global_id = split.start(
            replace(request, max_tokens=900, stop=[whole.text.rstrip("\ufffd")])
        )
        [response] = split.finish(global_id)
    assert response.result.finish_reason is FinishReason.STOP_WORDS


@pytest.mark.parametrize("settings", [{"num_return_sequences": 3}, {"beam_width": 3}], ids=str)
@pytest.mark.parametrize("has_begun", [False, True])
def test_a_cancel_ends_every_sequence(split, monkeypatch, settings, has_begun):
    with workers_must_stop(split, monkeypatch):
        global_id = split.start(
            completion(seeded_sampling(**settings), max_tokens=900, ignore_eos=True, streaming=True)
        )
        if has_begun:
            split.run_until(lambda: len(split.all_responses[global_id]) > 6)
        split.dispatcher.cancel(global_id, owner=None)
    endings = [
        response.result for response in split.finish(global_id) if response.result.is_sequence_final
    ]
    assert [result.finish_reason for result in endings] == [FinishReason.CANCELLED] * settings.get(
        "num_return_sequences", 1
    )
    assert all(
        bool(tokens) == has_begun
        for result in endings
        if result.beams
        for tokens in result.output_token_ids
    )
