"""Chat messages and `tool_choice` are accepted in the shapes that real clients send."""

import pytest
from openai.types.chat import ChatCompletionMessage

from baton import protobuf
from baton.errors import InvalidRequestError
from baton.request import Request, ToolConfig
from orchestrator.frontends.openai.chat_messages import (
    build_tool_config,
    find_image_urls,
    normalize_message,
)
from tests.support.chat_tokenizers import prompt_tokenizer, reference

QUESTION = {"role": "user", "content": "q"}
FUNCTION = {"name": "f", "arguments": {"a": 1}}
TOOLS = [{"type": "function", "function": {"name": name}} for name in "fg"]


def calling(call, **fields):
    return {"role": "assistant", "tool_calls": [call], **fields}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def result(content, **fields):
    return {"role": "tool", "content": content, **fields}


def rendered(request):
    return prompt_tokenizer("byte level").chat.render(request)


def expected_text(message):
    return reference("byte level").apply_chat_template(
        [QUESTION, message], add_generation_prompt=True, tokenize=False
    )


CALLED = calling({"function": FUNCTION}, content="")
CALLED_BARE = calling({"function": {"name": "f", "arguments": {}}}, content="")
IN_EVERY_INTERFACE = [
    (calling({"id": "", "type": "function", "function": FUNCTION}), CALLED),
    (calling({"id": None, "type": None, "index": 0, "function": FUNCTION}, content=None), CALLED),
    (
        calling({"function": {"name": "f", "arguments": '{"a":1}', "parsed_arguments": {"a": 1}}}),
        CALLED,
    ),
    (calling({"function": {"name": "f", "arguments": None}}), CALLED_BARE),
    (calling({"function": {"name": "f"}}, content=[]), CALLED_BARE),
    (calling({"function": {"name": "f", "index": 1, "parsed_arguments": {}}}), CALLED_BARE),
    (result(None), result("")),
    (result([], name="f", tool_call_id=None), result("", name="f")),
    (
        QUESTION | {"tool_calls": [], "tool_call_id": "", "reasoning_content": "", "name": ""},
        QUESTION,
    ),
    (
        ChatCompletionMessage(role="assistant", content="a", annotations=[]).model_dump(),
        assistant("a"),
    ),
]
OVER_HTTP = [
    (assistant(None, function_call={"name": "f", "arguments": '{"a": 1}'}), CALLED),
    ({"role": "function", "name": "f", "content": "1"}, result("1", name="f")),
    (result({"é": [1]}), result('{"é": [1]}')),
    (result(0), result("0")),
    (
        result([{"type": "text", "text": "a", "url": "u"}]),
        result('[{"type": "text", "text": "a", "url": "u"}]'),
    ),
    (result([{"type": "image", "title": "cat"}]), result('[{"type": "image", "title": "cat"}]')),
    (result("", error=False), result("")),
    (result([1, 2]), result("[1, 2]")),
    (result(["a", "b"]), result('["a", "b"]')),
    (result([{"text": "doc", "score": 0.9}]), result('[{"text": "doc", "score": 0.9}]')),
    (result([{"type": "file", "name": "a"}]), result('[{"type": "file", "name": "a"}]')),
    (result([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]), result("a\nb")),
    (result(None, tool_name="f", is_error=False, output=""), result("")),
    (calling({"function": FUNCTION}, sender="agent"), CALLED),
    (assistant("a", thinking=False, reasoning={}, text="a"), assistant("a")),
    (assistant(None, refusal="No."), assistant("No.")),
    (assistant([{"type": "refusal", "refusal": "No."}]), assistant("No.")),
    (assistant(["a", {"type": "output_text", "text": "b", "annotations": []}]), assistant("a\nb")),
    (
        assistant(
            [
                {"type": "thinking", "thinking": "t"},
                {"type": "redacted_thinking", "data": "x"},
                {"text": "a"},
            ]
        ),
        assistant("a", reasoning_content="t"),
    ),
    (assistant("a", thinking="t"), assistant("a", reasoning_content="t")),
    (
        assistant(
            "a",
            parsed={"a": 1},
            provider_specific_fields={"refusal": None},
            images=[],
            function_call={},
        ),
        assistant("a"),
    ),
]


@pytest.mark.parametrize(("sent", "meant"), IN_EVERY_INTERFACE + OVER_HTTP)
def test_a_replayed_message_over_http(sent, meant):
    request = Request(messages=[QUESTION, normalize_message(sent, "messages[1]")])
    assert rendered(request) == expected_text(meant)
    assert find_image_urls([sent]) == {}


@pytest.mark.parametrize(("sent", "meant"), IN_EVERY_INTERFACE)
def test_a_replayed_message_over_grpc(sent, meant):
    proto = protobuf.request_to_proto(Request(messages=[QUESTION, sent]))
    request = protobuf.request_from_proto(proto)
    assert rendered(request) == expected_text(meant)


@pytest.mark.parametrize(
    ("sent", "complaint"),
    [
        (QUESTION | {"images": ["AAAA"]}, "`images`"),
        (assistant("a", prefix=True), "`prefix`"),
        (QUESTION | {"content": {"a": 1}}, "`content` must be a string or a list of parts"),
        ({"role": "tool", "output": "42"}, "no `content`, and its 'output'"),
        (result([{"type": "document", "source": {"data": "AAAA"}}]), "parts of type 'document'"),
        (result("", result=0), "no `content`, and its 'result'"),
        ({"role": "assistant", "parts": [{"text": "a"}]}, "no `content`, and its 'parts'"),
        ({"role": "assistant", "contnet": "a"}, "no `content`, and its 'contnet'"),
        (calling({"function": FUNCTION}, text="a"), "no `content`, and its 'text'"),
        (
            result(["a", {"type": "input_audio", "input_audio": {}}]),
            r"content\[1\]: parts of type 'input_audio'",
        ),
        (QUESTION | {"content": [{"text": "a", "image_url": "b"}]}, r"content\[0\] must be a part"),
        (QUESTION | {"content": [1]}, r"content\[0\] must be a part"),
        (QUESTION | {"content": [{"type": "text"}]}, r"content\[0\]: `text` must be a string"),
        (QUESTION | {"content": [{"type": "file"}]}, r"content\[0\]: parts of type 'file'"),
    ],
)
def test_what_would_be_lost_is_refused(sent, complaint):
    with pytest.raises(InvalidRequestError, match=r"messages\[1\].*" + complaint):
        normalize_message(sent, "messages[1]")


def allowed(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}


@pytest.mark.parametrize(
    ("choice", "settings"),
    [
        (allowed("auto", TOOLS[1]), {"allowed_names": ["g"]}),
        (allowed("required", *TOOLS), {"choice": "required", "allowed_names": ["f", "g"]}),
        (allowed("auto"), {"choice": "none"}),
        (
            {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "g"}]},
            {"allowed_names": ["g"]},
        ),
        (TOOLS[0], {"name": "f"}),
        ({"type": "function", "name": "f"}, {"name": "f"}),
        ("any", {"choice": "required"}),
    ],
)
def test_tool_choices(choice, settings):
    assert build_tool_config(TOOLS, choice, parallel_calls=True) == ToolConfig(
        tools=TOOLS, **settings
    )


@pytest.mark.parametrize(
    ("choice", "complaint"),
    [
        ("f", '`tool_choice` must be "auto"'),
        ({"type": "function"}, "`tool_choice` must have the form"),
        ({"type": "allowed_tools"}, "a list of `tools`"),
        (allowed("never", TOOLS[0]), "mode` must be"),
        (allowed("required"), "allow none"),
        (allowed("auto", {"type": "custom", "name": "f"}), r"tools\[0\]` must have the form"),
    ],
)
def test_bad_tool_choices_are_refused(choice, complaint):
    with pytest.raises(InvalidRequestError, match=complaint):
        build_tool_config(TOOLS, choice, parallel_calls=True)
