"""The features through gRPC and through OpenAI's client, on Ray."""

import json
import re

import numpy as np
import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel, Field
from transformers import AutoTokenizer

from baton import GuidedDecoding, InvalidRequestError, OutputConfig, Request
from tests.support.clusters import wait_until_clean
from tests.support.features import (
    CALL,
    FEATURES,
    PROMPT,
    SCHEMA,
    TOOL,
    by_sequence,
    completion,
    seeded_sampling,
)
from tests.support.pipeline import worker
from tests.support.serving import Serving

# The openai package calls its completions API deprecated.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]

SEEDED = {"model": "tiny", "seed": 5, "max_tokens": 14}
QUESTION = [{"role": "user", "content": "go"}]


def results_of(client, request):
    return [response.result for response in client.generate(request)]


def saying(script, **fields):
    """Returns the arguments of a chat call whose output will be `script`."""
    messages = [{"role": "user", "content": f"|{script}"}]
    return {
        "model": "tiny",
        "messages": messages,
        "extra_body": {"logits_processors": ["parrot"]} | fields,
    }


def test_grpc_carries_every_feature_unchanged(client, tiny_model):
    with Serving(tiny_model, mixed=[worker()]) as mixed:
        expected = list(map(by_sequence, mixed.serve(FEATURES.values())))
    for name, responses, results in zip(
        FEATURES, client.run(FEATURES.values()).values(), expected, strict=True
    ):
        assert by_sequence(responses) == results, name
    wait_until_clean(client)


@pytest.mark.parametrize("way", ["generate", "run"])
def test_one_response_can_pass_4_mib(client, way):
    output = OutputConfig(generation_logits=True)
    request = completion(
        seeded_sampling(beam_width=16), max_tokens=230, ignore_eos=True, output=output
    )
    [response] = (
        client.generate(request)
        if way == "generate"
        else next(iter(client.run([request]).values()))
    )
    logits = np.stack([np.asarray(each) for each in response.result.generation_logits])
    assert logits.shape == (16, 230, 300)
    assert logits.nbytes > 4 << 20


def test_a_failure_that_is_the_requests_own_is_told_apart(client, api):
    with pytest.raises(InvalidRequestError, match="'broken' raised"):
        results_of(client, completion(logits_post_processors=["broken"]))
    with pytest.raises(openai.BadRequestError, match="'broken' raised"):
        api.completions.create(
            prompt=PROMPT, extra_body={"logits_processors": ["broken"]}, **SEEDED
        )


@pytest.mark.parametrize(
    ("fields", "same"),
    [
        ({"n": 3, "best_of": 3}, completion(seeded_sampling(num_return_sequences=3))),
        (
            {"n": 6, "stop": list("abcdefghijklmnopqrstuvwxyz")},
            FEATURES["sequences with stop strings"],
        ),
        ({"logit_bias": {"40": 4, "41": 4}}, FEATURES["logit bias"]),
        ({"no_repeat_ngram_size": 1}, FEATURES["no-repeat n-gram"]),
        ({"bad_words": list("#4D")}, completion(bad_strings=list("#4D"))),
        ({"logits_processors": ["only_even"]}, FEATURES["batched post-processor"]),
        ({"response_format": {"type": "json_object"}}, FEATURES["JSON"]),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
            FEATURES["JSON schema"],
        ),
        ({"guided_json": json.dumps(SCHEMA)}, FEATURES["JSON schema"]),
        ({"structured_outputs": {"json": SCHEMA}}, FEATURES["JSON schema"]),
        ({"guided_regex": FEATURES["regex"].guided_decoding.regex}, FEATURES["regex"]),
        ({"guided_choice": FEATURES["choice"].guided_decoding.choice}, FEATURES["choice"]),
        ({"guided_grammar": FEATURES["grammar"].guided_decoding.grammar}, FEATURES["grammar"]),
        ({"use_beam_search": True}, completion(seeded_sampling(temperature=0))),
        (
            {"use_beam_search": True, "n": 3, "length_penalty": 2},
            completion(seeded_sampling(beam_width=3, length_penalty=2)),
        ),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
@pytest.mark.parametrize("stream", [False, True])
def test_an_http_field_means_what_its_python_one_does(api, client, fields, same, stream):
    results = results_of(client, same)
    texts = [each.text for each in results[0].beams or results]
    assert texts != [results_of(client, completion())[0].text]
    options = SEEDED | {
        "max_tokens": same.max_tokens,
        "stream": stream,
        "stream_options": {"include_usage": True},
    }
    reply = api.completions.create(prompt=[PROMPT, PROMPT], extra_body=fields, **options)
    parts = list(reply) if stream else [reply]
    choices = [choice for part in parts for choice in part.choices]
    assert [
        "".join(each.text for each in choices if each.index == at) for at in range(2 * len(texts))
    ] == 2 * texts
    assert sorted(each.index for each in choices if each.finish_reason) == list(
        range(2 * len(texts))
    )
    usage = parts[-1].usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (
        2 * len(PROMPT),
        2 * results[-1].usage.output_tokens,
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 1, 6])
def test_echo_gives_the_prompt_with_its_log_probs(api, client, stream, max_tokens):
    prompt = "the naïve runner 接力"
    letters = {"guided_regex": "[a-z ]{99}"}
    output = OutputConfig(log_probs=2, prompt_log_probs=2)
    guidance = GuidedDecoding(regex=letters["guided_regex"])
    [result] = results_of(
        client,
        Request(
            prompt=prompt,
            max_tokens=6,
            sampling=seeded_sampling(),
            output=output,
            guided_decoding=guidance,
        ),
    )
    expected = result.prompt_log_probs + result.log_probs[0][:max_tokens]
    options = SEEDED | {
        "max_tokens": max_tokens,
        "stream": stream,
        "stream_options": {"include_usage": True},
    }
    reply = api.completions.create(
        prompt=prompt, echo=True, logprobs=2, extra_body=letters, **options
    )
    parts = list(reply) if stream else [reply]
    choices = [choice for part in parts for choice in part.choices]

    def concatenate(name):
        return [value for choice in choices for value in getattr(choice.logprobs, name)]

    text = "".join(choice.text for choice in choices)
    assert (choices[-1].finish_reason, parts[-1].usage.completion_tokens) == ("length", max_tokens)
    assert text == prompt + "".join(concatenate("tokens")[result.usage.prompt_tokens :])
    assert concatenate("token_logprobs") == [None, *(each.log_prob for each in expected)]
    for top, each in zip(concatenate("top_logprobs")[1:], expected, strict=True):
        assert sorted(top.values()) == sorted((each.top | {each.token_id: each.log_prob}).values())
    for token, offset in zip(concatenate("tokens"), concatenate("text_offset"), strict=True):
        assert "\\x" in token or text[offset:].startswith(token)


def test_prompt_logprobs_have_vllms_shape(api, client):
    [result] = results_of(client, FEATURES["prompt log-probs"])
    fields = {"prompt_logprobs": 2, "return_tokens_as_token_ids": True}
    first, *rest = (
        api.completions.create(prompt=PROMPT, extra_body=fields, **SEEDED)
        .choices[0]
        .prompt_logprobs
    )
    assert first is None
    for entries, each in zip(rest, result.prompt_log_probs, strict=True):
        assert set(map(int, entries)) == {each.token_id, *each.top}
        name = f"token_id:{each.token_id}"
        assert entries[str(each.token_id)] == {
            "logprob": each.log_prob,
            "rank": each.rank,
            "decoded_token": name,
        }


@pytest.mark.parametrize("stream", [False, True])
def test_chat_log_probs_have_each_tokens_bytes(api, client, tiny_model, stream):
    request = Request(
        messages=QUESTION,
        max_tokens=14,
        sampling=seeded_sampling(),
        output=OutputConfig(log_probs=3),
    )
    [result] = results_of(client, request)
    reply = api.chat.completions.create(
        messages=QUESTION, logprobs=True, top_logprobs=3, stream=stream, **SEEDED
    )
    parts = (
        [ChatCompletionChunk.model_validate(each.to_dict()) for each in reply]
        if stream
        else [reply]
    )
    entries = [entry for part in parts for entry in part.choices[0].logprobs.content]
    assert [each.logprob for each in entries] == [each.log_prob for each in result.log_probs[0]]
    assert [top.logprob for top in entries[0].top_logprobs] == list(
        result.log_probs[0][0].top.values()
    )
    data = bytes(byte for each in entries for byte in each.bytes)
    assert data.decode(errors="replace") == AutoTokenizer.from_pretrained(tiny_model).decode(
        result.output_token_ids[0]
    )


def test_the_openai_client_parses_an_output_into_its_model(api):
    class Lap(BaseModel):
        lane: int = Field(ge=1, le=8)
        is_last: bool

    reply = api.chat.completions.parse(
        messages=QUESTION, response_format=Lap, **SEEDED | {"max_tokens": 400}
    )
    assert 1 <= reply.choices[0].message.parsed.lane <= 8


def test_tool_calls_whole_streamed_and_sent_back(api, cluster):
    fields = saying('<think>a</think>Go.<tool_call>{"name":"run","arguments":{"a":2}}')
    fields |= {"seed": 1, "tools": [{"type": "function", "function": {"name": "run"}}]}
    [choice] = ChatCompletion.model_validate(
        api.chat.completions.create(**fields).to_dict()
    ).choices
    message = choice.message
    [call] = choice.message.tool_calls
    assert (message.reasoning, message.reasoning_content, message.content) == ("a", "a", "Go.")
    assert (call.function.name, call.function.arguments, choice.finish_reason) == (
        "run",
        '{"a":2}',
        "tool_calls",
    )

    with api.chat.completions.stream(**fields) as stream:
        deltas = [
            each.arguments_delta
            for each in stream
            if each.type == "tool_calls.function.arguments.delta"
        ]
        [streamed] = stream.get_final_completion().choices
    assert len(deltas) > 3
    assert (streamed.message.content, streamed.message.reasoning, streamed.finish_reason) == (
        "Go.",
        "a",
        "tool_calls",
    )
    assert [(each.id, each.function.arguments) for each in streamed.message.tool_calls] == [
        (call.id, '{"a":2}')
    ]

    for sent_back in (message, streamed.message):
        messages = [
            *QUESTION,
            sent_back.model_dump(),
            {"role": "tool", "tool_call_id": call.id, "content": "done"},
        ]
        tokens = api.post(
            f"{cluster.http_url}/tokenize", cast_to=object, body={"messages": messages}
        )["tokens"]
        prompt = api.post(
            f"{cluster.http_url}/detokenize", cast_to=object, body={"tokens": tokens}
        )["prompt"]
        assert '{"name": "run", "arguments": {"a": 2}}' in prompt
        assert "<tool_response>\ndone" in prompt


@pytest.mark.parametrize(
    "choice", ["none", "required", {"type": "function", "function": {"name": "stop"}}], ids=str
)
def test_tool_choice(api, choice):
    tools = [{"type": "function", "function": {"name": name}} for name in ("run", "stop")]
    options = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
    if choice == "none":
        [only] = api.chat.completions.create(**saying(CALL), **options).choices
        assert (only.message.content, only.message.tool_calls, only.finish_reason) == (
            CALL,
            None,
            "stop",
        )
        return
    choices = api.chat.completions.create(
        messages=QUESTION, n=8, **options, **SEEDED | {"max_tokens": 200}
    ).choices
    assert {(each.message.content, each.finish_reason) for each in choices} == {
        (None, "tool_calls")
    }
    calls = [call for each in choices for call in each.message.tool_calls]
    assert len({call.id for call in calls}) == len(calls) == 8
    assert {call.function.name for call in calls} == (
        {"run", "stop"} if choice == "required" else {"stop"}
    )


def test_a_typed_agent_gets_an_allowed_call_or_its_format(api):
    tools = [
        {"type": "function", "function": {"name": name, "strict": True}} for name in ("run", "stop")
    ]
    choices = api.chat.completions.create(
        messages=QUESTION,
        tools=tools,
        tool_choice={
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto", "tools": tools[1:]},
        },
        parallel_tool_calls=False,
        response_format={
            "type": "json_schema",
            "json_schema": {"name": "lane", "schema": {"const": 1}},
        },
        logit_bias={"72": -100},  # "h", so that this random model does not begin to <think>
        n=8,
        **SEEDED | {"max_tokens": 200},
    ).choices
    said = [each.message.content or each.message.tool_calls[0].function.name for each in choices]
    assert set(zip(said, (each.finish_reason for each in choices), strict=True)) == {
        ("1", "stop"),
        ("stop", "tool_calls"),
    }


def test_a_call_that_a_stop_string_cuts_off_is_not_offered_as_whole(api):
    fields = saying('<tool_call>{"name":"run","arguments":{"a":2}}')
    [choice] = api.chat.completions.create(
        **fields, tools=[{"type": "function", "function": {"name": "run"}}], stop="2"
    ).choices
    assert (choice.finish_reason, choice.message.tool_calls[0].function.arguments) == (
        "stop",
        '{"a":',
    )


def test_reasoning_can_be_left_out(api):
    reply = api.chat.completions.create(**saying("<think>a</think>b", include_reasoning=False))
    assert reply.choices[0].message.to_dict() == {
        "role": "assistant",
        "content": "b",
        "refusal": None,
    }


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("script", "shown"),
    [
        ("<think>secret</think> open", "open"),
        ("<think></think>open", "open"),
        ("a </think> b", "a </think> b"),
    ],
)
def test_reasoning_that_is_left_out_is_in_neither_log_probs_nor_token_ids(
    api, tiny_model, stream, script, shown
):
    fields = saying(script, include_reasoning=False, return_token_ids=True)
    reply = api.chat.completions.create(**fields, logprobs=True, top_logprobs=1, stream=stream)
    choices = [part.choices[0] for part in (reply if stream else [reply])]
    tokens = [entry.token for each in choices if each.logprobs for entry in each.logprobs.content]
    token_ids = [token_id for each in choices for token_id in each.token_ids]
    assert (
        "".join(tokens[:-1])
        == AutoTokenizer.from_pretrained(tiny_model).decode(token_ids[:-1])
        == shown
    )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"n": 0}, "^n must be from 1 to 128"),
        ({"n": 17, "use_beam_search": True}, "^n must be from 1 to the cluster's max_beam_width"),
        ({"n": 2, "use_beam_search": True, "guided_regex": "a"}, "use_beam_search.*guided_regex"),
        ({"guided_regex": "(a"}, "guided_regex cannot be followed"),
        (
            {"guided_regex": "a", "guided_choice": ["a"]},
            "`guided_regex` cannot be combined with `guided_choice`",
        ),
        ({"guided_json": "{"}, "`guided_json`.*not a valid JSON"),
        ({"response_format": {"type": "json_schema"}}, "`response_format`"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}},
            "response_format.*not",
        ),
        (
            {"structured_outputs": {"regex": "a", "whitespace_pattern": " "}},
            "`whitespace_pattern` is not supported",
        ),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"bad_words": ["a" * 257]}, "each entry of bad_words"),
        ({"logits_processors": ["log_probs"]}, "logits_processors names 'log_probs'"),
        ({"use_beam_search": True, "temperature": 0.5}, "`use_beam_search`.*`temperature`"),
        ({"top_logprobs": 2}, "`top_logprobs` needs `logprobs`"),
        ({"logprobs": True, "top_logprobs": 101}, "top_logprobs must be"),
        ({"prompt_logprobs": 1, "stream": True}, "`prompt_logprobs`.*`stream`"),
        ({"tool_choice": "required"}, "`tool_choice`.*no `tools`"),
        (
            {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "walk"}}},
            "tool_choice.*walk",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field_as_it_was_sent(api, fields, cause):
    with pytest.raises(openai.BadRequestError) as raised:
        api.chat.completions.create(messages=QUESTION, extra_body=fields, **SEEDED)
    assert re.search(cause, raised.value.body["message"])
