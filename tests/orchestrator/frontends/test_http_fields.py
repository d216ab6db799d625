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
from orchestrator.frontends.openai.embeddings import EmbeddingRequest, RerankRequest
from orchestrator.frontends.openai.json_fields import parse_object
from orchestrator.frontends.openai.near_misses import NearMisses
from orchestrator.frontends.openai.requests import (
    ChatCompletionRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeRequest,
    parse_body,
)
from orchestrator.frontends.openai.transcriptions import TranscriptionRequest
from orchestrator.inputs.chat.template import ChatTemplate

MESSAGES = [{"role": "user", "content": "a"}]
SCHEMA = {"type": "object", "properties": {"a": {"const": None}}}
MINIMAL_FIELDS = {
    CompletionRequest: {"prompt": "a"},
    ChatCompletionRequest: {"messages": MESSAGES},
    EmbeddingRequest: {"input": "a"},
    RerankRequest: {"query": "a", "documents": ["b"]},
    TokenizeRequest: {"messages": MESSAGES},
    DetokenizeRequest: {"tokens": [1]},
    TranscriptionRequest: {},
}


def parse_fields(body_type, fields):
    if body_type is TranscriptionRequest:
        form = {name: str(value) for name, value in fields.items()}
        return parse_object(form, body_type, "request", from_strings=True)
    return parse_body(json.dumps(MINIMAL_FIELDS[body_type] | fields).encode(), body_type)


def build_requests(body_type, fields):
    body = parse_fields(body_type, fields)
    if body_type in (EmbeddingRequest, RerankRequest):
        return body.to_requests(hidden_size=8)
    return [body.to_request()] if body_type is TokenizeRequest else body.to_requests()


def get_refusal(body_type, fields):
    with pytest.raises(InvalidRequestError) as raised:
        build_requests(body_type, fields)
    return str(raised.value)


@pytest.mark.parametrize(
    ("body_type", "fields", "advice"),
    [
        (ChatCompletionRequest, {"guided_decoding": {"regex": "a"}}, "use `structured_outputs`"),
        (ChatCompletionRequest, {"adapter": "french"}, "use `model`"),
        (EmbeddingRequest, {"adapter": "french"}, "use `model`"),
        (CompletionRequest, {"stop_words": ["a"]}, "use `stop`"),
        (CompletionRequest, {"bad_strings": ["a"]}, "use `bad_words`"),
        (CompletionRequest, {"beam_width": 4}, "use `use_beam_search`"),
        (EmbeddingRequest, {"prompt_name": "query"}, "in front of each text"),
        (EmbeddingRequest, {"input_type": "search_query"}, "in front of each text"),
        (ChatCompletionRequest, {"thinking_token_budget": 10}, "use `reasoning_effort`"),
        (ChatCompletionRequest, {"cachesalt": "a"}, "did you mean `cache_salt`"),
        (CompletionRequest, {"enable_thinking": True}, "set it to false"),
        (
            ChatCompletionRequest,
            {"enable_thinking": False, "reasoning_effort": "low"},
            "send only one",
        ),
        (
            ChatCompletionRequest,
            {"thinking": {"type": "enabled", "budget_tokens": 9}},
            "`budget_tokens` is not supported",
        ),
        (ChatCompletionRequest, {"thinking": {"enabled": False}}, "`enabled`"),
        (ChatCompletionRequest, {"thinking": {"effort": "none"}}, "`effort`"),
        (ChatCompletionRequest, {"reasoning": {"type": "disabled"}}, "`type`"),
        (ChatCompletionRequest, {"reasoning_effort": "low", "think": "high"}, "unlike efforts"),
        (ChatCompletionRequest, {"web_search_options": {}}, "leave it out"),
        (ChatCompletionRequest, {"json_schema": {}}, "use `response_format`"),
        (ChatCompletionRequest, {"extra_body": {"top_k": 1}}, "top level"),
        (ChatCompletionRequest, {"maxTokens": 5}, "did you mean `max_tokens`"),
        (ChatCompletionRequest, {"temprature": 0}, "did you mean `temperature`"),
        (ChatCompletionRequest, {"stpo": "a"}, "did you mean `stop`"),
        (ChatCompletionRequest, {"presense_penality": 1}, "did you mean `presence_penalty`"),
        (
            ChatCompletionRequest,
            {"maxNewToken": 5},
            "taken for `max_new_tokens`, is not supported; use `max_tokens`",
        ),
        (
            ChatCompletionRequest,
            {"repeat_penalty": 1.1, "repetition_penalty": 1.2},
            "use `repetition_penalty`",
        ),
        (ChatCompletionRequest, {"mirostat": 2}, "leave it out or set it to 0"),
        (CompletionRequest, {"messages": MESSAGES}, "use `prompt`"),
        (RerankRequest, {"top_k": 1}, "use `top_n`"),
        (RerankRequest, {"raw_scores": True}, "set it to false"),
        (TokenizeRequest, {"addSpecialTokens": False}, "did you mean `add_special_tokens`"),
        (DetokenizeRequest, {"skip_special_tokens": True}, "set it to false"),
        (TranscriptionRequest, {"initial_prompt": "a"}, "use `prompt`"),
        (TranscriptionRequest, {"langauge": "fr"}, "did you mean `language`"),
    ],
)
def test_a_name_that_would_change_the_output_is_refused_with_the_right_one(
    body_type, fields, advice
):
    refusal = get_refusal(body_type, fields)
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
    assert re.match(refusal, get_refusal(ChatCompletionRequest, fields))


@pytest.mark.parametrize(
    "body_type", [CompletionRequest, ChatCompletionRequest, TranscriptionRequest]
)
def test_no_setting_of_the_python_api_is_ignored(body_type):
    names = {
        field.name
        for cls in (Request, SamplingConfig, OutputConfig)
        for field in dataclasses.fields(cls)
    }
    for name in names - {"client_id", "type", *body_type.__struct_fields__}:
        assert f"`{name}` is not supported" in get_refusal(body_type, {name: 7})


@pytest.mark.parametrize(
    ("body_type", "parameters"),
    [
        (CompletionRequest, CompletionCreateParams.__args__[0]),
        (ChatCompletionRequest, ChatCreateParams.__args__[0]),
        (EmbeddingRequest, EmbeddingCreateParams),
        (TranscriptionRequest, TranscriptionCreateParams.__args__[0]),
    ],
)
def test_every_parameter_of_the_openai_package_is_known(body_type, parameters):
    known = {"file", *body_type.__struct_fields__, *body_type.neutral_values, *field_names.HARMLESS}
    assert set(get_type_hints(parameters)) <= known


@pytest.mark.parametrize("body_type", MINIMAL_FIELDS)
def test_harmless_unknown_fields_pass(body_type):
    names = (
        "user trace_id pod_id env_id step tags name id provider prompt_id message_id timeout "
        "x-team keep_alive type"
    )
    assert parse_fields(body_type, dict.fromkeys(names.split(), "a")) == parse_fields(body_type, {})


@pytest.mark.parametrize("body_type", [CompletionRequest, ChatCompletionRequest])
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
def test_equivalent_values_give_the_same_request(body_type, fields, same_as):
    assert build_requests(body_type, fields) == build_requests(body_type, same_as)


def test_values_arrive_as_they_were_meant():
    format_ = {
        "type": "json_schema",
        "json_schema": {"name": "a", "strict": None, "schema": SCHEMA},
    }
    [request] = build_requests(
        CompletionRequest,
        {"max_tokens": 6.0, "seed": -1, "logprobs": 0, "response_format": format_},
    )
    assert repr(request.max_tokens) == "6"
    assert request.sampling.seed is None
    assert request.output.log_probs == 0
    assert request.guided_decoding == GuidedDecoding(json_schema=SCHEMA)
    assert build_requests(CompletionRequest, {"max_tokens": -1})[0].max_tokens is None
    assert build_requests(CompletionRequest, {"reasoning_effort": "none", "verbosity": "low"}) == [
        Request(prompt="a", max_tokens=16)
    ]


def test_an_empty_value_has_no_effect_on_an_embedding():
    assert parse_fields(EmbeddingRequest, {"input_type": "", "task": ""}) == parse_fields(
        EmbeddingRequest, {}
    )


def test_a_form_spells_neutral_values_as_text():
    fields = {"seed": -1, "stream": False, "top_p": 1.0, "frequency_penalty": 0, "language": "auto"}
    assert parse_fields(TranscriptionRequest, fields) == TranscriptionRequest()


@pytest.mark.parametrize("body_type", [ChatCompletionRequest, TokenizeRequest])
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
def test_effort_and_verbosity_reach_the_templates_that_know_them(
    body_type, template, fields, expected
):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))
    source = "{% for each in messages %}{{ each.content }}{% endfor %}" + template
    [request] = build_requests(body_type, fields)
    assert ChatTemplate(tokenizer, source).render(request) == "a" + expected


@pytest.mark.parametrize(
    "body_type",
    [CompletionRequest, ChatCompletionRequest, TokenizeRequest, EmbeddingRequest, RerankRequest],
)
def test_truncate_prompt_tokens_reaches_the_request(body_type):
    assert build_requests(body_type, {"truncate_prompt_tokens": 5})[0].truncate_prompt_tokens == 5


def test_the_prompts_of_a_call_share_their_settings():
    fields = {
        "prompt": ["a", [1]],
        "logit_bias": {"1": 2},
        "guided_json": SCHEMA,
        "bad_words": ["b"],
        "stop": "c",
    }
    first, second = build_requests(CompletionRequest, fields)
    for name in ("logit_bias", "guided_decoding", "bad_strings", "stop", "sampling", "output"):
        assert getattr(first, name) is getattr(second, name)


def test_the_search_for_typos_is_bounded(monkeypatch):
    searched = []
    monkeypatch.setattr(NearMisses, "find_closest", lambda self, name: searched.append(name))
    unknown = {f"field{number}": 1 for number in range(1000)}
    build_requests(ChatCompletionRequest, unknown | {"messages": [MESSAGES[0] | unknown] * 3})
    assert len(searched) == json_fields.MAX_TYPO_SEARCHES
    assert "`max_tokens`" in get_refusal(ChatCompletionRequest, unknown | {"maxTokens": 1})


@pytest.mark.parametrize(
    ("body_type", "fields", "refusal"),
    [
        (ChatCompletionRequest, {"n": "two"}, "`n` must be a whole number, not the string 'two'"),
        (
            ChatCompletionRequest,
            {"max_tokens": 6.5},
            "`max_tokens` must be a whole number, not 6.5",
        ),
        (ChatCompletionRequest, {"stop": ["a", 1]}, "`stop[1]` must be a string, not 1"),
        (ChatCompletionRequest, {"stop": {}}, "`stop` must be a string or a list, not an object"),
        (ChatCompletionRequest, {"messages": None}, "`messages` is missing; set it to a list"),
        (
            ChatCompletionRequest,
            {"logit_bias": {"1": 1, "a": 1}},
            "each key of `logit_bias` must be a whole number, not 'a'",
        ),
        (
            ChatCompletionRequest,
            {"logit_bias": {"1": 1, "2": "a"}},
            "`logit_bias['2']` must be a number, not the string 'a'",
        ),
        (
            ChatCompletionRequest,
            {"stream_options": {"include_usage": 1}},
            "`stream_options.include_usage` must be true or false, not 1",
        ),
        (
            ChatCompletionRequest,
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}},
            "`response_format.json_schema.schema` is missing; set it to an object",
        ),
        (
            CompletionRequest,
            {"prompt": [[1], [2, None]]},
            "`prompt[1][1]` must be a whole number, not null",
        ),
        (
            EmbeddingRequest,
            {"encoding_format": "int8"},
            '`encoding_format` must be "base64" or "float", not the string \'int8\'',
        ),
        (RerankRequest, {"top_n": -1}, "`top_n` must be a whole number from 0 up, not -1"),
        (
            TranscriptionRequest,
            {"temperature": "warm"},
            "`temperature` must be a number, not the string 'warm'",
        ),
    ],
)
def test_a_wrong_type_is_explained(body_type, fields, refusal):
    assert get_refusal(body_type, fields) == f"request: {refusal}"


@pytest.mark.parametrize(
    "body_type",
    [CompletionRequest, ChatCompletionRequest, EmbeddingRequest, RerankRequest, TokenizeRequest],
)
def test_any_value_in_any_field_is_accepted_or_refused_in_batons_words(body_type):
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
    for name in body_type.__struct_fields__ * 40:
        try:
            build_requests(body_type, {name: value(3)})
        except InvalidRequestError as error:
            refusals.append(str(error))
    assert len(refusals) > 100
    msgspec_words = re.compile(r"Expected|Invalid|Object missing|\$|``")
    assert [refusal for refusal in refusals if msgspec_words.search(refusal)] == []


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
        parse_body(data, CompletionRequest)


def test_a_body_may_begin_with_a_byte_order_mark():
    assert (
        parse_body(bytearray(codecs.BOM_UTF8 + b'{"prompt": "a"}'), CompletionRequest).prompt == "a"
    )
