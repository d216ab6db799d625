"""The HTTP front end, on a real cluster, and on a scripted service for the failures."""

import asyncio
import http.client
import json
import logging
import socket
import sys
import time
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock
from urllib.parse import urlsplit

import aiohttp
import openai
import psutil
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from baton import (
    FinishReason,
    OverloadedError,
    Request,
    Response,
    Result,
    SamplingConfig,
    UnavailableError,
    Usage,
)
from orchestrator.frontends import limits
from orchestrator.frontends.access import AccessPolicy
from orchestrator.frontends.http import bodies, listener
from orchestrator.frontends.http import server as http_server
from orchestrator.frontends.openai import json_fields, requests
from tests.support.clusters import (
    cancels_must_reach,
    frozen,
    num_requests,
    wait_for,
    wait_until_clean,
    workers_of,
)

# The openai package calls its completions API deprecated.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
PROMPT = "the runner hands the baton on"
MESSAGES = [{"role": "user", "content": PROMPT}]
WITH_IMAGE = [
    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:;base64,AAAA"}}]}
]
GREEDY = SamplingConfig(temperature=0)
# These arguments for the openai package make an output repeatable and as long as its limit.
FIXED = {"model": "tiny", "temperature": 0, "extra_body": {"ignore_eos": True}}


def send(cluster, path, body=None, headers=None, method=None):
    """Sends a plain HTTP request, and returns its open connection."""
    connection = http.client.HTTPConnection(urlsplit(cluster.http_url).netloc, timeout=60)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
    return connection


def call(cluster, *args, **kwargs):
    with closing(send(cluster, *args, **kwargs)) as connection:
        response = connection.getresponse()
        return response, response.read().decode()


def json_of(cluster, path, body=None):
    response, text = call(cluster, path, body)
    assert response.status == 200, text
    return json.loads(text)


def error_of(cluster, status, *args, **kwargs):
    response, text = call(cluster, *args, **kwargs)
    assert (response.status, response.headers["Content-Type"]) == (status, "application/json"), text
    error = json.loads(text)["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def events_of(text):
    return [
        json.loads(line.removeprefix("data: "))
        for line in text.split("\n\n")
        if line.startswith("data: {")
    ]


def reference(client, **fields):
    """Returns the result of the same request over gRPC."""
    [response] = client.generate(Request(**{"sampling": GREEDY, "ignore_eos": True} | fields))
    return response.result


def test_completion_equals_the_grpc_output(api, client):
    expected = reference(client, prompt=PROMPT, max_tokens=16)
    raw = api.completions.with_raw_response.create(prompt=PROMPT, **FIXED)
    completion = Completion.model_validate_json(raw.text)
    assert [(each.text, each.finish_reason) for each in completion.choices] == [
        (expected.text, "length")
    ]
    usage = completion.usage
    prompt_tokens = expected.usage.prompt_tokens
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (
        prompt_tokens,
        16,
        prompt_tokens + 16,
    )


def test_chat_equals_the_grpc_output(api, client):
    raw = api.chat.completions.with_raw_response.create(
        messages=MESSAGES, max_completion_tokens=12, **FIXED
    )
    [choice] = ChatCompletion.model_validate_json(raw.text).choices
    assert choice.message.content == reference(client, messages=MESSAGES, max_tokens=12).text


@pytest.mark.parametrize("max_tokens", [1, 2, 3, 40])
def test_a_chat_stream_has_a_chunk_for_each_token(api, client, max_tokens):
    stream = api.chat.completions.create(
        messages=MESSAGES,
        max_tokens=max_tokens,
        stream=True,
        stream_options={"include_usage": True},
        **FIXED,
    )
    *chunks, last = [ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in stream]
    choices = [chunk.choices[0] for chunk in chunks]
    expected = reference(client, messages=MESSAGES, max_tokens=max_tokens)
    assert "".join(choice.delta.content for choice in choices) == expected.text
    assert [choice.delta.role for choice in choices] == ["assistant"] + [None] * (max_tokens - 1)
    assert [choice.finish_reason for choice in choices] == [None] * (max_tokens - 1) + ["length"]
    assert [chunk.usage for chunk in chunks] == [None] * max_tokens
    assert (last.choices, last.usage.completion_tokens) == ([], max_tokens)


@pytest.mark.parametrize(
    ("path", "prompt"), [(CHAT, {"messages": MESSAGES}), (COMPLETIONS, {"prompt": [5, 6, 7]})]
)
def test_continuous_usage_counts_up_to_the_final_usage(cluster, path, prompt):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = prompt | {"max_tokens": 4, "ignore_eos": True, "stream": True, "stream_options": options}
    response, text = call(cluster, path, body)
    usages = [event["usage"] for event in events_of(text)]
    assert response.headers["Content-Type"] == "text/event-stream"
    assert [usage["completion_tokens"] for usage in usages] == [1, 2, 3, 4, 4]
    assert len({usage["prompt_tokens"] for usage in usages}) == 1
    assert text.endswith("\n\ndata: [DONE]\n\n")


@pytest.mark.parametrize("stream", [False, True])
def test_each_prompt_of_a_list_gets_its_own_choice(api, client, stream):
    expected = [
        reference(client, prompt=PROMPT, max_tokens=8),
        reference(client, input_token_ids=[9, 8], max_tokens=8),
    ]
    reply = api.completions.create(
        prompt=[PROMPT, [9, 8]],
        max_tokens=8,
        stream=stream,
        stream_options={"include_usage": True},
        **FIXED,
    )
    parts = list(reply) if stream else [reply]
    texts = [
        "".join(each.text for part in parts for each in part.choices if each.index == index)
        for index in (0, 1)
    ]
    assert texts == [result.text for result in expected]
    assert parts[-1].usage.total_tokens == sum(
        result.usage.prompt_tokens + 8 for result in expected
    )


def test_without_a_limit_an_output_fills_the_context(api):
    completion = api.completions.create(prompt=[7] * 480, max_tokens=None, **FIXED)
    chat = api.chat.completions.create(messages=[{"role": "user", "content": "z" * 460}], **FIXED)
    assert (completion.usage.total_tokens, chat.usage.total_tokens) == (512, 512)


def test_a_stop_says_what_matched(api, client):
    whole = reference(client, prompt=PROMPT, max_tokens=40)
    letter = next(each for each in whole.text if each.isascii() and each.isalnum())
    [choice] = api.completions.create(prompt=PROMPT, max_tokens=41, stop=letter, **FIXED).choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (
        whole.text.split(letter)[0],
        "stop",
        letter,
    )

    token = whole.output_token_ids[0][0]
    [choice] = api.completions.create(
        prompt=PROMPT, **FIXED | {"extra_body": {"stop_token_ids": [token]}}
    ).choices
    assert (choice.finish_reason, choice.stop_reason) == ("stop", token)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "prompt"), [(CHAT, {"messages": MESSAGES}), (COMPLETIONS, {"prompt": PROMPT})]
)
def test_token_ids_come_back_where_vllm_puts_them(cluster, client, path, prompt, stream):
    fields = {
        "max_tokens": 5,
        "temperature": 0,
        "ignore_eos": True,
        "n": 2,
        "return_token_ids": True,
        "stream": stream,
    }
    _, text = call(cluster, path, prompt | fields)
    parts = events_of(text) if stream else [json.loads(text)]
    whole = reference(
        client, **prompt, max_tokens=5, include_input_in_output=True
    ).output_token_ids[0]
    for index in (0, 1):
        choices = [each for part in parts for each in part["choices"] if each["index"] == index]
        assert [token_id for each in choices for token_id in each["token_ids"]] == whole[-5:]
        first, *later = parts if path == CHAT else choices
        assert first["prompt_token_ids"] == whole[:-5]
        assert not any("prompt_token_ids" in each for each in later)


def test_a_seed_of_minus_one_is_no_seed(cluster):
    def tokens_of(seed):
        body = {
            "prompt": PROMPT,
            "seed": seed,
            "temperature": 50,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        return json_of(cluster, COMPLETIONS, body)["choices"][0]["token_ids"]

    assert tokens_of(-1) != tokens_of(-1)
    assert tokens_of(-2) == tokens_of(-2)


def test_cached_tokens_are_reported_for_each_salt(cluster):
    def cached_tokens(salt):
        body = {"prompt": list(range(1, 41)), "max_tokens": 2, "cache_salt": salt}
        return json_of(cluster, COMPLETIONS, body)["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    assert [cached_tokens(salt) for salt in ("http a", "http a", "http b")] == [0, 32, 0]


def test_nulls_and_neutral_and_harmless_fields_change_nothing(cluster):
    plain = {"messages": MESSAGES, "max_tokens": 6, "temperature": 0}
    nulls = dict.fromkeys(
        [
            "model",
            "stop",
            "seed",
            "stream",
            "stream_options",
            "presence_penalty",
            "logprobs",
            "audio",
        ]
    )
    neutral = {
        "n": 1,
        "tools": [],
        "tool_choice": "none",
        "logit_bias": {},
        "response_format": {"type": "text"},
    }
    harmless = {
        "user": "me",
        "metadata": {"a": "b"},
        "store": False,
        "priority": 0,
        "length_penalty": 1.0,
    }
    reply = json_of(cluster, CHAT, plain | nulls | neutral | harmless)
    assert reply["choices"] == json_of(cluster, CHAT, plain)["choices"]


def test_tokenize_and_detokenize_round_trip(cluster, client):
    text = "déjà vu 🏃"
    reply = json_of(cluster, "/tokenize", {"model": "tiny", "prompt": text})
    assert (
        reply["count"]
        == len(reply["tokens"])
        == reference(client, prompt=text, max_tokens=1).usage.prompt_tokens
    )
    assert reply["max_model_len"] == 512
    assert json_of(cluster, "/detokenize", {"tokens": reply["tokens"]}) == {"prompt": text}


@pytest.mark.parametrize(
    ("fields", "start", "end"),
    [
        ({}, "user: ", "assistant:"),
        ({"chat_template_kwargs": {"greeting": "hello"}}, "hello\nuser: ", "assistant:"),
        ({"add_generation_prompt": False, "continue_final_message": True}, "user: ", PROMPT),
        (
            {"messages": [{"role": "developer", "content": [{"type": "text", "text": "a"}] * 2}]},
            "system: a\na",
            ":",
        ),
    ],
)
def test_messages_reach_the_chat_template(cluster, fields, start, end):
    tokens = json_of(cluster, "/tokenize", {"messages": MESSAGES} | fields)["tokens"]
    rendered = json_of(cluster, "/detokenize", {"tokens": tokens})["prompt"]
    assert rendered.startswith(start)
    assert rendered.endswith(end)


def test_models_health_and_cluster(api, cluster):
    [model] = api.models.list().data
    assert Model.model_validate(model.to_dict()).id == "tiny"
    assert api.models.retrieve("tiny").max_model_len == 512
    with pytest.raises(openai.NotFoundError, match="'some/other' does not exist"):
        api.models.retrieve("some/other")
    assert json_of(cluster, "/health") == json_of(cluster, "/live") == {"status": "ok"}
    assert sorted(each["role"] for each in json_of(cluster, "/v1/cluster")["workers"]) == [
        "context",
        "generation",
    ]


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (COMPLETIONS, b'{"prompt": ', "JSON"),
        (COMPLETIONS, b"[]", "JSON object"),
        (COMPLETIONS, b'{"prompt": "\xff"}', "JSON"),
        (COMPLETIONS, b'{"prompt": "a", "temperature": NaN}', "JSON"),
        pytest.param(COMPLETIONS, b'{"user": ' + b"[" * 100_000, "JSON", id="deep"),
        pytest.param(COMPLETIONS, b'{"user": [' + b"[]," * 1_000_000, "brackets", id="wide"),
        (COMPLETIONS, {}, "prompt"),
        (COMPLETIONS, {"prompt": ""}, "empty"),
        (COMPLETIONS, {"prompt": []}, "empty"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt"),
        (COMPLETIONS, {"prompt": ["a"] * 1025}, "limit is 1024"),
        (COMPLETIONS, {"prompt": [300]}, "vocabulary"),
        (COMPLETIONS, {"prompt": [10**30]}, "vocabulary"),
        (COMPLETIONS, {"prompt": "a", "max_tokens": "5"}, "max_tokens"),
        (COMPLETIONS, {"prompt": "a", "max_tokens": 0, "stream": True}, "max_tokens"),
        (COMPLETIONS, {"prompt": "a", "temperature": -1}, "temperature"),
        (COMPLETIONS, {"prompt": "a", "top_k": -2}, "top_k"),
        (COMPLETIONS, {"prompt": "a", "stream_options": {"include_usage": 1}}, "include_usage"),
        (COMPLETIONS, {"prompt": "a", "priority": 0.5}, "priority"),
        (COMPLETIONS, {"prompt": "a", "priority": 2**31 + 1}, "priority"),
        (COMPLETIONS, {"prompt": "a", "allotted_time_ms": 0}, "allotted_time_ms"),
        (COMPLETIONS, {"prompt": "a", "logprobs": True}, "logprobs"),
        (COMPLETIONS, {"prompt": "a", "tools": [{"type": "function"}]}, "`tools` is not supported"),
        (COMPLETIONS, {"prompt": ["a"] * 1024, "n": 5}, "at most 4096"),
        (
            COMPLETIONS,
            {"prompt": [1] * 500, "n": 10, "echo": True, "logprobs": 100},
            "500000 prompt tokens and log-probs",
        ),
        (CHAT, {"messages": MESSAGES, "echo": True}, "`echo` is not supported"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": MESSAGES * 10_001}, "more than 10000"),
        (CHAT, {"messages": [{"content": "a"}]}, "role"),
        (CHAT, {"messages": [{"role": "user", "content": None}]}, "content"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{"id": "a"}]}]}, "tool_calls"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        (CHAT, {"messages": WITH_IMAGE}, "content[0].image_url: the model 'tiny' takes no images"),
        ("/tokenize", {"messages": WITH_IMAGE}, "takes no images"),
        ("/v1/embeddings", {"input": "a"}, "is a decoder, so it cannot answer /v1/embeddings"),
        ("/tokenize", {}, "exactly one"),
        ("/tokenize", {"messages": MESSAGES, "add_special_tokens": True}, "add_special_tokens"),
        ("/tokenize", {"prompt": "a", "chat_template_kwargs": {"a": 1}}, "chat_template_kwargs"),
        ("/detokenize", {"tokens": [-1]}, "vocabulary"),
    ],
)
def test_a_bad_body_is_a_400_that_names_the_cause(cluster, path, body, cause):
    assert cause in error_of(cluster, 400, path, body)["message"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("best_of", 2),
        ("suffix", "a"),
        ("functions", [{"name": "f"}]),
        ("allowed_token_ids", [1]),
        ("include_stop_str_in_output", True),
    ],
)
def test_what_is_not_built_is_refused_by_name(cluster, name, value):
    for path, prompt in [(COMPLETIONS, {"prompt": PROMPT}), (CHAT, {"messages": MESSAGES})]:
        assert (
            f"`{name}` is not supported"
            in error_of(cluster, 400, path, prompt | {name: value})["message"]
        )


def test_an_over_long_prompt_is_recognisable(api):
    with pytest.raises(openai.BadRequestError, match="maximum context length") as raised:
        api.completions.create(prompt=[[1], [1] * 600], **FIXED)
    assert raised.value.code == "context_length_exceeded"


def test_other_mistakes_have_their_own_status(cluster):
    assert (
        error_of(cluster, 404, CHAT, {"model": "other", "messages": MESSAGES})["code"]
        == "model_not_found"
    )
    assert "/v1/nothing" in error_of(cluster, 404, "/v1/nothing")["message"]
    assert "use POST" in error_of(cluster, 405, CHAT)["message"]
    assert (
        "gzip"
        in error_of(cluster, 400, CHAT, b"not compressed", {"Content-Encoding": "gzip"})["message"]
    )


def test_the_body_limit_is_16_mib(cluster):
    largest = b'{"prompt": "a"}'.ljust(16 << 20)
    assert json_of(cluster, "/tokenize", largest)["count"] == 1
    assert "16 MiB" in error_of(cluster, 413, "/tokenize", largest + b" ")["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_blocks(cluster, client, stream):
    wait_until_clean(client)
    body = {"prompt": [[1, 2]] * 1000, "max_tokens": None, "ignore_eos": True, "stream": stream}
    with (
        cancels_must_reach(cluster, "generation-0"),
        closing(send(cluster, COMPLETIONS, body)) as connection,
    ):
        wait_for(lambda: workers_of(client)["generation-0"]["kv_blocks"]["in_use"])
        with frozen(client, "generation-0"):  # from here on, only a cancellation ends a request
            assert num_requests(client)
            connection.close()
            wait_for(lambda: not num_requests(client))
    wait_until_clean(client)


@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"n": 0}])
def test_the_request_id_is_echoed_as_short_printable_ascii(cluster, fields):
    response, _ = call(
        cluster, COMPLETIONS, {"prompt": "a"} | fields, {"X-Request-Id": "a\tb\xe9" + "c" * 500}
    )
    assert response.headers["X-Request-Id"] == "a?b?" + "c" * 196


class ScriptedService:
    """A service that gives its one request these batches of responses or errors, then nothing."""

    model_name = "org/scripted"
    served_names = ("org/scripted",)
    model_names = frozenset({"org/scripted", "alias"})
    max_seq_len = 64
    global_ids = (7,)
    prompt_lengths = (1,)
    is_live = True
    token_bytes = None
    adapters = SimpleNamespace(by_name={})
    limits = SimpleNamespace(kind="decoder")

    def __init__(self, *script, refusal=None):
        self.script = list(script)
        self.refusal = refusal
        self.entered = asyncio.Event()
        self.left = asyncio.Event()

    def can_serve(self):
        return self.refusal is None

    def require_capacity(self):
        if self.refusal:
            raise self.refusal

    @asynccontextmanager
    async def stream(self, requests):
        self.requests = requests
        self.entered.set()
        try:
            yield self
        finally:
            self.left.set()

    async def next(self, will_keep=False):
        if not self.script:
            await asyncio.Future()
        step = self.script.pop(0)
        if isinstance(step, Exception):
            raise step
        return step


def tokens(token_ids, text, finish_reason=None):
    result = Result(output_token_ids=[token_ids], text=text, is_final=False)
    if finish_reason:
        usage = Usage(
            prompt_tokens=1,
            cached_tokens=0,
            output_tokens=len(token_ids),
            kv_bytes_moved=0,
            context_worker="context-0",
            generation_worker="",
        )
        result = replace(result, is_final=True, finish_reason=finish_reason, usage=usage)
    return Response(global_id=7, result=result)


FAILED = Response(global_id=7, error="the worker died")
FINISHED = ([tokens([1], "a", FinishReason.END_ID)], [])


@asynccontextmanager
async def serving(service, **options):
    server = await http_server.start_http_server(service, "127.0.0.1", 0, **options)
    try:
        async with aiohttp.ClientSession(f"http://127.0.0.1:{server.port}") as session:
            yield server, session
    finally:
        await server.stop()


@pytest.mark.parametrize(
    ("access", "headers", "status"),
    [
        (AccessPolicy(), {}, 200),
        (AccessPolicy(), {"Host": "localhost:8000"}, 200),
        (AccessPolicy(), {"Host": "localhost.example:8000"}, 403),
        (AccessPolicy(is_exposed=True), {}, 401),
        (AccessPolicy("key", is_exposed=True), {}, 401),
        (
            AccessPolicy("key", is_exposed=True),
            {"Host": "baton.example", "Authorization": "Bearer key"},
            200,
        ),
    ],
)
def test_debug_tensors_are_administration(access, headers, status):
    async def run():
        service = ScriptedService()
        service.debug_tensors = AsyncMock(side_effect=str.encode)
        async with serving(service, access=access) as (_, session):
            response = await session.get("/v1/debug_tensors?worker=mixed-0", headers=headers)
            assert (response.status, await response.read() == b"mixed-0") == (status, status == 200)

    asyncio.run(run())


def exchange(service, fields=None, path=COMPLETIONS, method="POST", headers=None):
    async def run():
        async with serving(service) as (_, session):
            response = await session.request(
                method, path, json={"prompt": "a"} | (fields or {}), headers=headers
            )
            return response, await response.text()

    return asyncio.run(run())


def test_every_setting_reaches_the_request():
    sampling = {"temperature": 0.5, "top_p": 0.9, "min_p": 0.1, "seed": 3, "min_tokens": 2}
    sampling |= {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.3}
    others = {"ignore_eos": True, "stop": ["x", "y"], "stop_token_ids": [4], "cache_salt": "salt"}
    others |= {"allotted_time_ms": 250}
    service = ScriptedService(*FINISHED)
    exchange(
        service,
        sampling
        | others
        | {"model": "alias", "top_k": -1, "max_tokens": 9, "max_completion_tokens": 5},
    )
    expected = Request(
        prompt="a", max_tokens=5, sampling=SamplingConfig(top_k=0, **sampling), **others
    )
    assert service.requests == [expected]


def test_absent_settings_are_left_to_the_model():
    service = ScriptedService(*FINISHED)
    exchange(service)
    assert service.requests == [Request(prompt="a", max_tokens=16)]


def test_a_model_name_may_have_a_slash():
    _, text = exchange(ScriptedService(), path="/v1/models/org/scripted", method="GET")
    assert json.loads(text)["id"] == "org/scripted"


def test_several_tokens_in_one_response_become_several_chunks():
    service = ScriptedService([tokens([1, 2, 3], "abc"), tokens([4], "", FinishReason.END_ID)], [])
    _, text = exchange(service, {"stream": True})
    choices = [event["choices"][0] for event in events_of(text)]
    assert [each["text"] for each in choices] == ["", "", "abc", ""]
    assert [each["finish_reason"] for each in choices] == [None, None, None, "stop"]


def test_an_output_that_ends_in_its_hidden_reasoning_shows_no_token():
    response = tokens([1, 2], "", FinishReason.LENGTH)
    service = ScriptedService(
        [replace(response, result=replace(response.result, reasoning="secret"))], []
    )
    service.tokenize = AsyncMock(return_value=[9])
    service.token_bytes = {1: b"sec", 2: b"ret"}.get
    fields = {
        "prompt": None,
        "messages": MESSAGES,
        "include_reasoning": False,
        "return_token_ids": True,
    }
    _, text = exchange(service, fields, CHAT)
    assert json.loads(text)["choices"][0]["token_ids"] == []
    assert "secret" not in text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("step", "status", "cause"),
    [
        ([FAILED], 503, "the worker died"),
        ([tokens([], "", FinishReason.CANCELLED)], 503, "cancelled"),
        ([tokens([], "", FinishReason.TIMED_OUT)], 503, "timed_out"),
        (KeyError("secret"), 500, "KeyError"),
    ],
)
def test_a_failure_before_the_first_byte_has_its_status(stream, step, status, cause):
    response, text = exchange(ScriptedService(step), {"stream": stream})
    assert response.status == status
    assert cause in json.loads(text)["error"]["message"]
    assert "secret" not in text


def test_a_failure_after_the_first_byte_is_the_last_event():
    async def run():
        async with (
            serving(ScriptedService([tokens([1], "a")], [tokens([2], "b"), FAILED])) as (server, _),
            openai.AsyncOpenAI(
                base_url=f"http://127.0.0.1:{server.port}/v1", api_key="unused"
            ) as api,
        ):
            stream = await api.completions.create(model="alias", prompt="a", stream=True)
            texts = [(await anext(stream)).choices[0].text for _ in range(2)]
            with pytest.raises(openai.APIError, match="the worker died"):
                await anext(stream)
        return texts

    assert asyncio.run(run()) == ["a", "b"]


def test_a_full_or_broken_cluster_says_so():
    response, _ = exchange(ScriptedService(refusal=OverloadedError("full")))
    assert (response.status, response.headers["Retry-After"]) == (429, "1")
    broken = ScriptedService(refusal=UnavailableError("no worker"))
    assert exchange(broken)[0].status == 503
    assert exchange(broken, path="/health", method="GET")[0].status == 503
    assert exchange(broken, path="/live", method="GET")[0].status == 200
    broken.is_live = False
    assert exchange(broken, path="/live", method="GET")[0].status == 503


def test_a_refusal_does_not_wait_for_the_body():
    response, _ = exchange(
        ScriptedService(refusal=OverloadedError("full")), headers={"Content-Length": "1000"}
    )
    assert response.status == 429


def test_priorities_keep_their_order_with_no_ties():
    ranks = [-(2**31), 1 - 2**31, -1000, -2, -1, 0, 1, 2, 1000, 2**31 - 1, 2**31]
    priorities = [1, *map(requests.convert_vllm_priority, ranks), 0]
    assert all(earlier > later for earlier, later in pairwise(priorities))
    service = ScriptedService(*FINISHED)
    exchange(service, {"priority": -1})
    assert service.requests[0].priority == requests.convert_vllm_priority(-1) > 0.5
    assert requests.convert_vllm_priority(0) == 0.5


@pytest.mark.parametrize("stream", [False, True])
def test_an_allotted_time_ends_an_output_as_a_limit_does(api, stream):
    options = {"model": "tiny", "extra_body": {"ignore_eos": True, "allotted_time_ms": 0.01}}
    reply = api.completions.create(prompt=PROMPT, max_tokens=480, stream=stream, **options)
    [choice] = (list(reply)[-1] if stream else reply).choices
    assert (choice.finish_reason, choice.stop_reason) == ("length", "timed_out")


def test_a_quiet_stream_gets_comments_until_the_server_stops():
    async def run():
        service = ScriptedService()
        async with serving(service, keep_alive_s=0.01) as (server, session):
            response = await session.post(COMPLETIONS, json={"prompt": "a", "stream": True})
            assert [await response.content.readuntil(b"\n\n") for _ in range(2)] == [
                b": keep-alive\n\n"
            ] * 2
            await server.stop()
            await service.left.wait()
            with pytest.raises(aiohttp.ClientPayloadError):
                await response.read()

    asyncio.run(run())


@pytest.mark.timeout(30)
@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_is_noticed_while_nothing_is_being_sent(stream):
    async def run():
        service = ScriptedService()
        async with serving(service, keep_alive_s=3600) as (_, session):
            post = asyncio.ensure_future(
                session.post(COMPLETIONS, json={"prompt": "a", "stream": stream})
            )
            await service.entered.wait()
            assert not service.left.is_set()
            post.cancel()
            await service.left.wait()

    asyncio.run(run())


def test_a_body_that_never_ends_is_a_408(monkeypatch):
    monkeypatch.setattr(bodies, "BODY_TIMEOUT_S", 0.01)
    response, _ = exchange(ScriptedService(), headers={"Content-Length": "1000"})
    assert response.status == 408


def raw_post(body):
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


@asynccontextmanager
async def sent(server, data):
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    with closing(writer):
        writer.write(data)
        yield reader


@pytest.mark.timeout(30)
def test_headers_that_never_end_close_the_connection(monkeypatch):
    monkeypatch.setattr(http_server, "HEADERS_TIMEOUT_S", 0.05)

    async def run():
        async with (
            serving(ScriptedService()) as (server, _),
            sent(server, b"POST / HTTP/1.1\r\nX-Slow: ") as reader,
        ):
            assert await reader.read() == b""

    asyncio.run(run())


@pytest.mark.timeout(30)
def test_large_bodies_share_a_budget_that_small_ones_are_outside(monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_BYTES", 100_000 - limits.UNCOUNTED_BYTES)
    large = json.dumps({"prompt": "a"}).ljust(100_000)

    async def run():
        service = ScriptedService()
        async with serving(service) as (server, session):
            async with sent(server, raw_post(large)):
                await service.entered.wait()
                refused = await session.post(COMPLETIONS, data=large)
                assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
                service.script += FINISHED
                assert (await session.post(COMPLETIONS, json={"prompt": "a"})).status == 200
            while server.has_pending_responses:
                await asyncio.sleep(0.01)
            service.script += FINISHED
            assert (await session.post(COMPLETIONS, data=large)).status == 200

    asyncio.run(run())


@pytest.mark.timeout(30)
@pytest.mark.skipif(sys.platform != "linux", reason="needs TCP_USER_TIMEOUT")
def test_a_reader_that_stays_stalled_is_cut_off(monkeypatch):
    monkeypatch.setattr(limits, "STALL_LIMIT_S", 0.2)

    async def run():
        service = ScriptedService(*[[tokens([1], "a" * 100_000)]] * 10_000)
        async with serving(service) as (server, _):
            with socket.create_connection(("127.0.0.1", server.port)) as stalled:
                stalled.sendall(raw_post('{"prompt": "a", "stream": true}'))
                await service.left.wait()
        assert len(service.script) > 9000

    asyncio.run(run())


async def wait_until_healthy(session, path="/health"):
    """Probes until the status is 200. The test's timeout fails it if that never comes."""
    while True:
        with suppress(aiohttp.ClientConnectionError):
            if (await session.get(path)).status == 200:
                return


@pytest.fixture
def patient_acceptor(monkeypatch, tmp_path):
    """Has the acceptor wait minutes for a connection's first bytes, and for a health report."""
    script = tmp_path / "patient_acceptor.py"
    script.write_text(
        "import sys\n"
        f"sys.path.append({str(Path(listener.acceptor.__file__).parent)!r})\n"
        "import acceptor\n"
        "acceptor._FIRST_BYTES_WAIT_S *= 10_000\n"
        "acceptor._FIRST_BYTES_WAIT_WHEN_FULL_S *= 10_000\n"
        "acceptor.main()\n"
    )
    monkeypatch.setattr(listener.acceptor, "__file__", str(script))
    monkeypatch.setattr(listener, "SILENCE_LIMIT_S", 3600)


@pytest.mark.timeout(30)
def test_beyond_the_connection_limit_only_probes_get_in(monkeypatch, patient_acceptor):
    """The process has more files open than the limit, as it would with a crowd on the gRPC port."""
    monkeypatch.setattr(limits, "max_connections", lambda: 1)

    async def run():
        service = ScriptedService()
        async with serving(service) as (server, session):
            async with sent(server, raw_post('{"prompt": "a"}')):
                await service.entered.wait()
                with pytest.raises(aiohttp.ClientConnectionError):
                    await session.get("/v1/models")
                assert (await session.get("/health")).status == 200
            await service.left.wait()
            assert (await session.get("/v1/models")).status == 200

    asyncio.run(run())


def probe(server, path):
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=20)) as connection:
        connection.connect()
        time.sleep(0.02)  # so that it is accepted before it speaks
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, json.load(response)


def test_probes_are_answered_while_the_loop_is_busy(monkeypatch):
    monkeypatch.setattr(listener, "SILENCE_LIMIT_S", 3600)

    async def run():
        async with serving(ScriptedService()) as (server, session):
            assert (await session.get("/health")).status == 200
            # These calls block the server's loop.
            assert probe(server, "/health") == probe(server, "/live") == (200, {"status": "ok"})

    asyncio.run(run())


@pytest.mark.timeout(60)
def test_probes_fail_for_as_long_as_the_loop_is_stuck(monkeypatch):
    monkeypatch.setattr(listener, "SILENCE_LIMIT_S", 1)

    async def run():
        async with serving(ScriptedService()) as (server, session):
            await wait_until_healthy(session)
            # These calls block the server's loop.
            wait_for(lambda: probe(server, "/live")[0] == 503)
            assert "does not answer" in probe(server, "/health")[1]["error"]["message"]
            await wait_until_healthy(session, "/live")

    asyncio.run(run())


@pytest.mark.timeout(30)
@pytest.mark.parametrize(
    ("fault", "status"), [("kill", psutil.STATUS_ZOMBIE), ("suspend", psutil.STATUS_STOPPED)]
)
def test_an_acceptor_that_fails_is_replaced_and_none_outlives_the_server(
    monkeypatch, fault, status
):
    monkeypatch.setattr(listener, "ACCEPTOR_TIMEOUT_S", 3)

    async def run():
        others = set(psutil.Process().children())
        async with serving(ScriptedService()) as (_, session):
            assert (await session.get("/health")).status == 200
            [acceptor] = set(psutil.Process().children()) - others
            getattr(acceptor, fault)()
            wait_for(lambda: acceptor.status() == status)
            assert (await session.get("/v1/models")).status == 200
        assert set(psutil.Process().children()) <= others

    asyncio.run(run())


def test_a_port_in_use_is_an_os_error():
    async def run():
        async with serving(ScriptedService()) as (server, _):
            with pytest.raises(OSError, match="in use"):
                await http_server.start_http_server(ScriptedService(), "127.0.0.1", server.port)

    asyncio.run(run())


def test_the_global_id_is_in_the_reply_and_logged_with_the_request_id(caplog):
    with caplog.at_level(logging.INFO, logger="baton"):
        _, text = exchange(ScriptedService(*FINISHED), headers={"X-Request-Id": "trace-1"})
    assert json.loads(text)["id"] == "cmpl-7"
    assert caplog.messages == ["X-Request-Id 'trace-1' has global ID 7"]


def test_unknown_fields_are_logged_once_and_only_so_many(caplog, monkeypatch):
    monkeypatch.setattr(json_fields, "_logged_fields", set())
    for _ in range(2):
        response, _ = exchange(ScriptedService(*FINISHED), {"odd\nfield": 1, "user": "me"})
        assert response.status == 200
    assert caplog.messages == ["Ignoring the unknown HTTP request field 'odd\\nfield'"]
    exchange(ScriptedService(*FINISHED), {f"field {number}": 1 for number in range(1000)})
    assert len(caplog.messages) == json_fields.MAX_LOGGED_FIELDS


def test_a_stop_is_not_lost_when_the_acceptor_asks_at_that_moment(monkeypatch):
    async def stops():
        loop = asyncio.get_running_loop()
        receive = loop.sock_recv
        async with serving(ScriptedService()) as (server, _):
            acceptor_task = server._listener._acceptor_task

            async def receive_and_stop(*arguments):
                queries = await receive(*arguments)
                monkeypatch.undo()
                acceptor_task.cancel()
                return queries

            monkeypatch.setattr(loop, "sock_recv", receive_and_stop)
            await asyncio.wait([acceptor_task], timeout=20)
            return acceptor_task.cancelled()

    assert asyncio.run(stops())
