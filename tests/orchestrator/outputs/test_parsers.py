"""The parsers split an output into reasoning, text and tool calls, however it is chunked."""

import gc
import json
import random
import time
from typing import get_args, get_type_hints

import pytest

from baton.config import ClusterConfig
from baton.response import ToolCall
from orchestrator.outputs.parsers.chat_output_parser import ChatOutputParser
from orchestrator.outputs.parsers.parsed_output import ParsedDelta, merge_tool_call_deltas
from orchestrator.outputs.parsers.reasoning import ReasoningRules
from orchestrator.outputs.parsers.tool_formats import TOOL_CALL_FORMATS
from orchestrator.outputs.parsers.tool_parser import ToolCallRules

HERMES = TOOL_CALL_FORMATS["hermes"]
LLAMA3 = TOOL_CALL_FORMATS["llama3"]
SEPARATE = ReasoningRules(is_open=False, is_separate=True)
OPEN = ReasoningRules(is_open=True, is_separate=True)
INLINE = ReasoningRules(is_open=False, is_separate=False)
ADD = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
BARE_ADD = '{"name": "add", "parameters": {"a": 1}}'
ADDED = ("add", '{"a": 1}')
TRICKY = json.dumps({"a": ['</tool_call> }] " \\', {"name": "now"}], "é": None})
FRAGMENTS = [
    *(ADD, BARE_ADD),
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "<|python_tag|>", "<tool", "</"),
    *("null", '{"name": "add"', '"name": "now"', '{"arguments": ', ', "arguments": ', '"type": 1'),
    *('"a"', "word", "\n\n"),
    *'{}[]",:;\\< \né',
]


def new_parser(call_format=HERMES, reasoning=None, several=True, seed="seed"):
    call_rules = call_format and ToolCallRules(call_format, frozenset({"add", "now"}), several)
    return ChatOutputParser(reasoning, call_rules, seed)


def parse_chunks(parser, chunks):
    deltas = [*map(parser.push, chunks), parser.flush()]
    return ParsedDelta(
        text="".join(delta.text for delta in deltas),
        reasoning="".join(delta.reasoning for delta in deltas),
        tool_calls=merge_tool_call_deltas([call for delta in deltas for call in delta.tool_calls]),
    )


def read(text, *rules, **named_rules):
    parsed = parse_chunks(new_parser(*rules, **named_rules), [text])
    assert parse_chunks(new_parser(*rules, **named_rules), text) == parsed
    assert [call.index for call in parsed.tool_calls] == list(range(len(parsed.tool_calls)))
    return (
        parsed.text,
        parsed.reasoning,
        [(call.name, call.arguments) for call in parsed.tool_calls],
    )


def cut(text, rng):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(12)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def test_the_setting_names_exactly_the_registered_formats():
    choices = get_args(get_type_hints(ClusterConfig)["tool_call_format"])
    assert set(choices) == {"auto", *TOOL_CALL_FORMATS}


@pytest.mark.parametrize(
    ("output", "text", "calls"),
    [
        (ADD, "", [ADDED]),
        (f"Let me see.\n\n{ADD}\n{ADD}\n", "Let me see.", [ADDED, ADDED]),
        (f"Before {ADD} after", "Before after", [ADDED]),
        (f"<tool_call> {ADD}", "<tool_call>", [ADDED]),
        (f'<tool_call>{{"name":"add","arguments":{TRICKY}}}</tool_call>', "", [("add", TRICKY)]),
        ('<tool_call>{"arguments": {"a": 1}, "name": "add"}</tool_call>', "", [ADDED]),
        ('<tool_call>{"name": "add", "why": [1], "parameters": {"a": 1}}</tool_call>', "", [ADDED]),
        (r'<tool_call>{"name": "add", "arguments": "{\"a\": 1}"}</tool_call>', "", [ADDED]),
        (
            r'<tool_call>{"name": "add", "arguments": "\ud800"}</tool_call>',
            "",
            [("add", r"\ud800")],
        ),
        ('<tool_call>{"name": "now"}</tool_call>', "", [("now", "{}")]),
        ('<tool_call>{"name": "now", "arguments": null}</tool_call>', "", [("now", "{}")]),
        ('<tool_call>{"name": "add", "arguments": {"a": 1}}}</tool_call>', "", [ADDED]),
        ('<tool_call>{"name": "add", "arguments": {"a": 1}}', "", [ADDED]),
        ('<tool_call>{"name": "add", "arguments": {"a": "cut sh', "", [("add", '{"a": "cut sh')]),
        ('<tool_call>{"name": "add", "argu', "", [("add", "")]),
        (
            '<tool_call>{"name": "add", "arguments": {"a": [1</tool_call>' + ADD,
            "",
            [("add", '{"a": [1'), ADDED],
        ),
    ],
)
def test_hermes_calls(output, text, calls):
    assert read(output) == (text, "", calls)


@pytest.mark.parametrize(
    ("output", "text", "calls"),
    [
        (BARE_ADD, "", [ADDED]),
        (f"\n<|python_tag|>{BARE_ADD}; {BARE_ADD}\n{BARE_ADD}", "", [ADDED] * 3),
        ('{"type": "function", "name": "add", "parameters": {"a": 1}}', "", [ADDED]),
        (f"{BARE_ADD}\nDone.", "Done.", [ADDED]),
    ],
)
def test_llama_calls(output, text, calls):
    assert read(output, LLAMA3) == (text, "", calls)


@pytest.mark.parametrize(
    ("call_format", "output"),
    [
        (HERMES, "  a < b, <tool> and <tool_cal \n"),
        (HERMES, ADD.replace("add", "unknown")),
        (HERMES, "<tool_call>{'name': 'add'}</tool_call>"),
        (HERMES, '<tool_call>{"name": ["add"]}</tool_call>'),
        (HERMES, '<tool_call>{"arguments": {"a": 1}}</tool_call>'),
        (HERMES, '<tool_call>\n{"name": "ad'),
        (HERMES, BARE_ADD),
        (LLAMA3, f"You could write {BARE_ADD}"),
        (LLAMA3, ' {"name": "add", "age": 3} '),
        (LLAMA3, '{"name": "Ada", "parameters": {}}'),
        (LLAMA3, "<|python_tag|>print(1)"),
    ],
)
def test_what_only_looks_like_a_call_stays_text(call_format, output):
    assert read(output, call_format) == (output, "", [])


@pytest.mark.parametrize(("call_format", "call"), [(HERMES, ADD), (LLAMA3, BARE_ADD)])
def test_a_second_call_is_dropped_if_one_is_allowed(call_format, call):
    output = f"{call}\n{call.replace('add', 'now')}"
    assert read(output, call_format, several=False) == ("", "", [ADDED])


@pytest.mark.parametrize(
    ("call_format", "reasoning", "output", "expected"),
    [
        (None, SEPARATE, "\n<think>\na\n\n<b\n</think>\n\nYes. ", ("Yes. ", "a\n\n<b", [])),
        (None, SEPARATE, "<think>never closed </thi", ("", "never closed </thi", [])),
        (None, SEPARATE, " Write <think>a</think>", (" Write <think>a</think>", "", [])),
        (None, SEPARATE, "<thin", ("<thin", "", [])),
        (None, OPEN, " a</think>b</think>", ("b</think>", " a", [])),
        (None, OPEN, "<think>a</think>b", ("b", "a", [])),
        (HERMES, SEPARATE, f"<think>{ADD}</think>{ADD}", ("", ADD, [ADDED])),
        (
            HERMES,
            INLINE,
            f"<think>\n{ADD}\n</think>\n{ADD}",
            (f"<think>\n{ADD}\n</think>", "", [ADDED]),
        ),
        (LLAMA3, OPEN, f"a</think>\n{BARE_ADD}", ("", "a", [ADDED])),
    ],
)
def test_reasoning(call_format, reasoning, output, expected):
    assert read(output, call_format, reasoning) == expected


def test_everything_is_given_as_soon_as_it_is_certain():
    parser = new_parser(HERMES, SEPARATE)
    assert parser.push("<think>Hm</th") == ("", "Hm", [])
    assert parser.push("ink>So <tool") == ("So", "", [])
    assert parser.push('_call>{"name": "add') == ("", "", [])
    [first] = parser.push('", "argum').tool_calls
    assert (first.name, first.arguments, first.id[:5]) == ("add", "", "call_")
    assert parser.push('ents": {"a": "x').tool_calls == [ToolCall(index=0, arguments='{"a": "x')]
    assert parser.push('y"}}').tool_calls == [ToolCall(index=0, arguments='y"}')]
    assert parser.flush() == ("", "", [])
    assert new_parser(LLAMA3).push('{"city": "Os').text == '{"city": "Os'


def test_ids_depend_on_the_seed_and_the_index_alone():
    def ids(seed, output):
        return [call.id for call in parse_chunks(new_parser(seed=seed), [output]).tool_calls]

    assert ids("a", ADD * 2) == ids("a", "Well. " + ADD.replace("add", "now") * 2)
    assert len({*ids("a", ADD * 2), *ids("b", ADD * 2)}) == 4


@pytest.mark.parametrize(
    "call_format", [HERMES, LLAMA3, None], ids=["hermes", "llama3", "no tools"]
)
@pytest.mark.parametrize(
    "reasoning", [None, SEPARATE, OPEN, INLINE], ids=["none", "separate", "open", "inline"]
)
def test_cuts_change_nothing_and_plain_text_is_never_lost(call_format, reasoning):
    rng = random.Random(0)
    for _ in range(300):
        output = "".join(rng.choices(FRAGMENTS, k=rng.randrange(14)))
        several = rng.random() < 0.7
        parsed = parse_chunks(new_parser(call_format, reasoning, several), [output])
        assert (
            parse_chunks(new_parser(call_format, reasoning, several), cut(output, rng)) == parsed
        ), output
        assert several or len(parsed.tool_calls) <= 1
        if not parsed.tool_calls and reasoning in (None, INLINE):
            assert parsed.text == output


@pytest.mark.parametrize(
    ("start", "repeated"),
    [
        ("", " "),
        ("<think>", "\n"),
        ("", "<tool_call>"),
        ('<tool_call>{"name": "', "a"),
        ('<tool_call>{"arguments": ', "["),
        ('<tool_call>{"name": "add", "arguments": {"', "a"),
    ],
)
def test_a_push_costs_no_more_after_a_long_text(start, repeated):
    def seconds_after(characters):
        parser = new_parser(HERMES, SEPARATE)
        parser.push(start + repeated * (characters // len(repeated)))
        times = []
        for _ in range(100):
            began = time.perf_counter()
            parser.push(repeated)
            times.append(time.perf_counter() - began)
        return min(times)

    assert seconds_after(50_000) < 5 * seconds_after(20)


def test_an_abandoned_parser_leaves_no_cycle():
    gc.collect(0)
    gc.disable()
    try:
        new_parser(HERMES, SEPARATE).push(ADD[:45])
        assert gc.collect(0) == 0
    finally:
        gc.enable()
