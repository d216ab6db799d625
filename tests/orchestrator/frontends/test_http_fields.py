"""How an HTTP body is read: which names and values pass, which are refused, and in what words."""

import codecs
import dataclasses
import json
import random
import re
from typing import get_type_hints

import pytest
from openai.types import CompletionCreateParams, EmbeddingCreateParams
from openai.types.audio import TranscriptionCreateParams
from openai.types.chat import CompletionCreateParams as ChatCreateParams
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from baton import GuidedDecoding, InvalidRequestError, OutputConfig, Request, SamplingConfig
from orchestrator.frontends.openai import field_names, json_fields
from orchestrator.frontends.openai.embeddings import EmbeddingBody, RerankBody
from orchestrator.frontends.openai.json_fields import convert
from orchestrator.frontends.openai.near_misses import NearMisses
from orchestrator.frontends.openai.requests import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
    parse_body,
)
from orchestrator.frontends.openai.transcriptions import TranscriptionBody
from orchestrator.inputs.chat.template import ChatTemplate

MESSAGES = [{"role": "user", "content": "a"}]
SCHEMA = {"type": "object", "properties": {"a": {"const": None}}}
SMALLEST = {
    CompletionBody: {"prompt": "a"},
    ChatBody: {"messages": MESSAGES},
    EmbeddingBody: {"input": "a"},
    RerankBody: {"query": "a", "documents": ["b"]},
    TokenizeBody: {"messages": MESSAGES},
    DetokenizeBody: {"tokens": [1]},
    TranscriptionBody: {},
}


def body_of(shape, fields):
    if shape is TranscriptionBody:
        return convert(
            {name: str(value) for name, value in fields.items()},
            shape,
            "request",
            from_strings=True,
        )
    return parse_body(json.dumps(SMALLEST[shape] | fields).encode(), shape)


def requests_of(shape, fields):
    body = body_of(shape, fields)
    if shape in (EmbeddingBody, RerankBody):
        return body.requests(8)
    return [body.request()] if shape is TokenizeBody else body.requests()


def refusal_of(shape, fields):
    with pytest.raises(InvalidRequestError) as raised:
        requests_of(shape, fields)
    return str(raised.value)


@pytest.mark.parametrize(
    ("shape", "fields", "advice"),
    [
        (ChatBody, {"guided_decoding": {"regex": "a"}}, "use `structured_outputs`"),
        (ChatBody, {"adapter": "french"}, "use `model`"),
        (EmbeddingBody, {"adapter": "french"}, "use `model`"),
        (CompletionBody, {"stop_words": ["a"]}, "use `stop`"),
        (CompletionBody, {"bad_strings": ["a"]}, "use `bad_words`"),
        (CompletionBody, {"beam_width": 4}, "use `use_beam_search`"),
        (EmbeddingBody, {"prompt_name": "query"}, "in front of each text"),
        (EmbeddingBody, {"input_type": "search_query"}, "in front of each text"),
        (ChatBody, {"thinking_token_budget": 10}, "use `reasoning_effort`"),
        (ChatBody, {"cachesalt": "a"}, "did you mean `cache_salt`"),
        (CompletionBody, {"enable_thinking": True}, "set it to false"),
        (ChatBody, {"enable_thinking": False, "reasoning_effort": "low"}, "send only one"),
        (
            ChatBody,
            {"thinking": {"type": "enabled", "budget_tokens": 9}},
            "`budget_tokens` is not supported",
        ),
        (ChatBody, {"thinking": {"enabled": False}}, "`enabled`"),
        (ChatBody, {"thinking": {"effort": "none"}}, "`effort`"),
        (ChatBody, {"reasoning": {"type": "disabled"}}, "`type`"),
        (ChatBody, {"reasoning_effort": "low", "think": "high"}, "unlike efforts"),
        (ChatBody, {"web_search_options": {}}, "leave it out"),
        (ChatBody, {"json_schema": {}}, "use `response_format`"),
        (ChatBody, {"extra_body": {"top_k": 1}}, "top level"),
        (ChatBody, {"maxTokens": 5}, "did you mean `max_tokens`"),
        (ChatBody, {"temprature": 0}, "did you mean `temperature`"),
        (ChatBody, {"stpo": "a"}, "did you mean `stop`"),
        (ChatBody, {"presense_penality": 1}, "did you mean `presence_penalty`"),
        (
            ChatBody,
            {"maxNewToken": 5},
            "taken for `max_new_tokens`, is not supported; use `max_tokens`",
        ),
        (ChatBody, {"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "use `repetition_penalty`"),
        (ChatBody, {"mirostat": 2}, "leave it out or set it to 0"),
        (CompletionBody, {"messages": MESSAGES}, "use `prompt`"),
        (RerankBody, {"top_k": 1}, "use `top_n`"),
        (RerankBody, {"raw_scores": True}, "set it to false"),
        (TokenizeBody, {"addSpecialTokens": False}, "did you mean `add_special_tokens`"),
        (DetokenizeBody, {"skip_special_tokens": True}, "set it to false"),
        (TranscriptionBody, {"initial_prompt": "a"}, "use `prompt`"),
        (TranscriptionBody, {"langauge": "fr"}, "did you mean `language`"),
    ],
)
def test_a_name_that_would_change_the_answer_is_refused_with_the_right_one(shape, fields, advice):
    refusal = refusal_of(shape, fields)
    assert next(iter(fields)) in refusal
    assert advice in refusal


@pytest.mark.parametrize(
    ("fields", "refusal"),
    [
        (
            {"stream_options": {"includeUsage": True}},
            "stream_options: .* did you mean `include_usage`",
        ),
        ({"structured_outputs": {"regexp": "a"}}, "structured_outputs: .* did you mean `regex`"),
        ({"structured_outputs": {"json_schema": SCHEMA}}, "structured_outputs: .* use `json`"),
        (
            {"response_format": {"type": "json_object", "jsonSchema": {}}},
            "response_format: .* mean `json_schema`",
        ),
        (
            {"response_format": {"json_schema": {"shema": {}}}},
            r"response_format\.json_schema: .* mean `schema`",
        ),
        (
            {"retention": {"ranges": [{"priorty": 1}]}},
            r"retention\.ranges\[0\]: 'priorty' is not one of",
        ),
        (
            {"messages": [{"role": "tool", "toolCallId": "a"}]},
            r"messages\[0\]: .* did you mean `tool_call_id`",
        ),
    ],
)
def test_names_are_checked_in_nested_objects(fields, refusal):
    assert re.match(refusal, refusal_of(ChatBody, fields))


@pytest.mark.parametrize("shape", [CompletionBody, ChatBody, TranscriptionBody])
def test_no_setting_of_the_python_api_is_ignored(shape):
    names = {
        each.name
        for kind in (Request, SamplingConfig, OutputConfig)
        for each in dataclasses.fields(kind)
    }
    for name in names - {"client_id", "type", *shape.__struct_fields__}:
        assert f"`{name}` is not supported" in refusal_of(shape, {name: 7})


@pytest.mark.parametrize(
    ("shape", "parameters"),
    [
        (CompletionBody, CompletionCreateParams.__args__[0]),
        (ChatBody, ChatCreateParams.__args__[0]),
        (EmbeddingBody, EmbeddingCreateParams),
        (TranscriptionBody, TranscriptionCreateParams.__args__[0]),
    ],
)
def test_every_parameter_of_the_openai_package_is_known(shape, parameters):
    known = {"file", *shape.__struct_fields__, *shape.neutral, *field_names.HARMLESS}
    assert set(get_type_hints(parameters)) <= known


@pytest.mark.parametrize("shape", SMALLEST)
def test_harmless_unknown_fields_pass(shape):
    names = "user trace_id pod_id env_id step tags name id provider prompt_id message_id timeout x-team keep_alive type"
    assert body_of(shape, dict.fromkeys(names.split(), "a")) == body_of(shape, {})


@pytest.mark.parametrize("shape", [CompletionBody, ChatBody])
@pytest.mark.parametrize(
    ("fields", "same_as"),
    [
        ({"seed": -1}, {}),
        ({"seed": -1.0, "model": ""}, {}),
        ({"stop": ""}, {}),
        ({"stop": [""], "bad_words": [""]}, {}),
        ({"stop": ["", "a"]}, {"stop": "a"}),
        (
            {"max_tokens": 6.0, "n": 2.0, "stop_token_ids": [3.0]},
            {"max_tokens": 6, "n": 2, "stop_token_ids": [3]},
        ),
        ({"max_tokens": -1}, {"max_tokens": None}),
        ({"max_tokens": 3, "max_completion_tokens": -1}, {"max_tokens": None}),
        (
            {
                "min_length": 0,
                "bad_token_ids": [],
                "stop_regex": [],
                "allowed_token_ids": [],
                "models": [],
            },
            {},
        ),
        (
            {
                "reasoning": {},
                "chat_template": "",
                "reasoning_effort": "",
                "tool_choice": "",
                "verbosity": "",
            },
            {},
        ),
        ({"enable_thinking": False}, {"reasoning_effort": "none"}),
        ({"think": False, "reasoning_effort": "none"}, {"reasoning_effort": "none"}),
        ({"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}),
        ({"reasoning": {"enabled": False}}, {"reasoning_effort": "none"}),
        ({"top_k": -1}, {"top_k": 0}),
        ({"logprobs": False, "logit_bias": [], "guided_regex": "", "response_format": {}}, {}),
        (
            {
                "beam_width": 1,
                "stop_words": [],
                "adapter": None,
                "typical_p": 1.0,
                "options": {"seed": None},
            },
            {},
        ),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.1}, {"repetition_penalty": 1.1}),
        (
            {"response_format": {"type": "text", "json_schema": None}, "guided_regex": "a"},
            {"guided_regex": "a"},
        ),
        ({"structured_outputs": {"json": None}, "stream_options": {"include_usage": None}}, {}),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, {"guided_json": SCHEMA}),
        ({"response_format": {"type": "json_schema", "schema": SCHEMA}}, {"guided_json": SCHEMA}),
        (
            {"retention": {"ranges": [{"end": 4.0, "priority": None}]}},
            {"retention": {"ranges": [{"end": 4}]}},
        ),
    ],
    ids=str,
)
def test_a_value_with_one_clear_meaning_has_it(shape, fields, same_as):
    assert requests_of(shape, fields) == requests_of(shape, same_as)


def test_values_arrive_as_they_were_meant():
    format_ = {
        "type": "json_schema",
        "json_schema": {"name": "a", "strict": None, "schema": SCHEMA},
    }
    [request] = requests_of(
        CompletionBody, {"max_tokens": 6.0, "seed": -1, "logprobs": 0, "response_format": format_}
    )
    assert (repr(request.max_tokens), request.sampling.seed, request.output.log_probs) == (
        "6",
        None,
        0,
    )
    assert request.guided_decoding == GuidedDecoding(json_schema=SCHEMA)
    assert requests_of(CompletionBody, {"max_tokens": -1})[0].max_tokens is None
    assert requests_of(CompletionBody, {"reasoning_effort": "none", "verbosity": "low"}) == [
        Request(prompt="a", max_tokens=16)
    ]


def test_an_empty_value_asks_an_embedding_for_nothing():
    assert body_of(EmbeddingBody, {"input_type": "", "task": ""}) == body_of(EmbeddingBody, {})


def test_a_form_spells_neutral_values_as_text():
    fields = {"seed": -1, "stream": False, "top_p": 1.0, "frequency_penalty": 0, "language": "auto"}
    assert body_of(TranscriptionBody, fields) == TranscriptionBody()


@pytest.mark.parametrize("shape", [ChatBody, TokenizeBody])
@pytest.mark.parametrize(
    ("template", "fields", "expected"),
    [
        ("{{ 'off' if enable_thinking is false else 'on' }}", {}, "on"),
        ("{{ 'off' if enable_thinking is false else 'on' }}", {"reasoning_effort": "none"}, "off"),
        ("{{ 'on' if thinking else 'off' }}", {"reasoning_effort": "low"}, "on"),
        ("{{ thinking_budget | default(-1) }}", {"reasoning_effort": "none"}, "0"),
        (
            "{{ reasoning_effort }} {{ verbosity }}",
            {"reasoning_effort": "high", "verbosity": "low"},
            "high low",
        ),
        (
            "{{ thinking }}",
            {"reasoning_effort": "none", "chat_template_kwargs": {"thinking": True}},
            "True",
        ),
        (
            "{{ enable_thinking }} {{ reasoning_effort is defined }}",
            {"thinking": {"type": "enabled"}},
            "True False",
        ),
        (
            "{{ thinking }} {{ reasoning_effort }}",
            {"think": True, "reasoning": {"effort": "low"}},
            "True low",
        ),
        ("", {"reasoning_effort": "high", "verbosity": "high"}, ""),
    ],
)
def test_effort_and_verbosity_reach_the_templates_that_know_them(shape, template, fields, expected):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))
    source = "{% for each in messages %}{{ each.content }}{% endfor %}" + template
    [request] = requests_of(shape, fields)
    assert ChatTemplate(tokenizer, source).render(request) == "a" + expected


@pytest.mark.parametrize(
    "shape", [CompletionBody, ChatBody, TokenizeBody, EmbeddingBody, RerankBody]
)
def test_truncate_prompt_tokens_reaches_the_request(shape):
    assert requests_of(shape, {"truncate_prompt_tokens": 5})[0].truncate_prompt_tokens == 5


def test_the_prompts_of_a_call_share_their_settings():
    fields = {
        "prompt": ["a", [1]],
        "logit_bias": {"1": 2},
        "guided_json": SCHEMA,
        "bad_words": ["b"],
        "stop": "c",
    }
    first, second = requests_of(CompletionBody, fields)
    for name in ("logit_bias", "guided_decoding", "bad_strings", "stop", "sampling", "output"):
        assert getattr(first, name) is getattr(second, name)


def test_the_search_for_typos_is_bounded(monkeypatch):
    searched = []
    monkeypatch.setattr(NearMisses, "closest", lambda self, name: searched.append(name))
    unknown = {f"field{number}": 1 for number in range(1000)}
    requests_of(ChatBody, unknown | {"messages": [MESSAGES[0] | unknown] * 3})
    assert len(searched) == json_fields.MAX_TYPO_SEARCHES
    assert "`max_tokens`" in refusal_of(ChatBody, unknown | {"maxTokens": 1})


@pytest.mark.parametrize(
    ("shape", "fields", "refusal"),
    [
        (ChatBody, {"n": "two"}, "`n` must be a whole number, not the string 'two'"),
        (ChatBody, {"max_tokens": 6.5}, "`max_tokens` must be a whole number, not 6.5"),
        (ChatBody, {"stop": ["a", 1]}, "`stop[1]` must be a string, not 1"),
        (ChatBody, {"stop": {}}, "`stop` must be a string or a list, not an object"),
        (ChatBody, {"messages": None}, "`messages` is missing; set it to a list"),
        (
            ChatBody,
            {"logit_bias": {"1": 1, "a": 1}},
            "each key of `logit_bias` must be a whole number, not 'a'",
        ),
        (
            ChatBody,
            {"logit_bias": {"1": 1, "2": "a"}},
            "`logit_bias['2']` must be a number, not the string 'a'",
        ),
        (
            ChatBody,
            {"stream_options": {"include_usage": 1}},
            "`stream_options.include_usage` must be true or false, not 1",
        ),
        (
            ChatBody,
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}},
            "`response_format.json_schema.schema` is missing; set it to an object",
        ),
        (
            CompletionBody,
            {"prompt": [[1], [2, None]]},
            "`prompt[1][1]` must be a whole number, not null",
        ),
        (
            EmbeddingBody,
            {"encoding_format": "int8"},
            '`encoding_format` must be "base64" or "float", not the string \'int8\'',
        ),
        (RerankBody, {"top_n": -1}, "`top_n` must be a whole number from 0 up, not -1"),
        (
            TranscriptionBody,
            {"temperature": "warm"},
            "`temperature` must be a number, not the string 'warm'",
        ),
    ],
)
def test_a_wrong_type_is_explained(shape, fields, refusal):
    assert refusal_of(shape, fields) == f"request: {refusal}"


@pytest.mark.parametrize(
    "shape", [CompletionBody, ChatBody, EmbeddingBody, RerankBody, TokenizeBody]
)
def test_any_value_in_any_field_is_taken_or_refused_in_batons_words(shape):
    rng = random.Random(0)
    keys = [
        "type",
        "json_schema",
        "schema",
        "ranges",
        "start",
        "text",
        "function",
        "name",
        "role",
        "content",
        "1",
    ]
    scalars = [None, True, -3, 2.0, 0.5, 10**400, "", "a", "function", "json_schema"]

    def value(depth):
        kind = rng.randrange(3 if depth else 1)
        if kind == 0:
            return rng.choice(scalars)
        entries = [value(depth - 1) for _ in range(rng.randrange(3))]
        return entries if kind == 1 else dict(zip(rng.sample(keys, 2), entries, strict=False))

    refusals = []
    for name in shape.__struct_fields__ * 40:
        try:
            requests_of(shape, {name: value(3)})
        except InvalidRequestError as error:
            refusals.append(str(error))
    assert len(refusals) > 100
    assert [
        each for each in refusals if re.search(r"Expected|Invalid|Object missing|\$|``", each)
    ] == []


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b" ", "it is empty"),
        (b"[]", "it is a list"),
        (b'{"prompt": "a"', "it ends too early"),
        (b'{"prompt": "a",\n "n": 1,}', "at line 2, column 9 .* remove the comma"),
        (b"{'prompt': 'a'}", "column 2 .* name in double quotes"),
        ('{"prompt": "é", "echo": True}'.encode(), "column 25 .*True.* no bare word"),
        (b'{"prompt": "a" "n": 1}', "a comma, colon, quote or bracket is missing"),
        (rb'{"prompt": "C:\dir"}', "write a backslash"),
        (rb'{"prompt": "\ud83d"}', "half of a character"),
        (rb'{"prompt": "\ud83d and more text"}', "half of a character"),
        (b'{"prompt": "a"}\n{"prompt": "b"}', "line 2.* nothing after it"),
        (b'{"prompt": "a", "n": 1e999}', "a number that is too large"),
        ('{"prompt": "é"}'.encode("cp1252"), "column 13 .* is not UTF-8"),
        ('{"prompt": "a"}'.encode("utf-16"), "UTF-16"),
    ],
)
def test_text_that_is_not_json_is_explained(data, problem):
    with pytest.raises(
        InvalidRequestError, match=f"^the body is not a valid JSON object: .*{problem}"
    ):
        parse_body(data, CompletionBody)


def test_a_body_may_begin_with_a_byte_order_mark():
    assert parse_body(bytearray(codecs.BOM_UTF8 + b'{"prompt": "a"}'), CompletionBody).prompt == "a"
