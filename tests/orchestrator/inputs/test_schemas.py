"""What a schema's token masks allow, checked against jsonschema, pydantic and Python's `re`."""

import datetime
import enum
import ipaddress
import itertools
import json
import re
import uuid
from collections import Counter
from pathlib import Path
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field, TypeAdapter

from baton import InvalidRequestError
from benchmarks.pydantic_models import random_model, validate_output
from model_engine.structured_outputs.grammar import GrammarError
from model_engine.structured_outputs.unique_items import DuplicateFilter
from orchestrator.inputs.chat.tool_grammar import ToolGrammarBuilder
from orchestrator.inputs.structured_outputs.grammars import build_json_rule
from orchestrator.inputs.structured_outputs.regex_lookaround import to_plain_patterns
from orchestrator.inputs.structured_outputs.schema_errors import WorkBudget
from orchestrator.outputs.parsers.tool_formats import TOOL_CALL_FORMATS
from tests.support.mask_walk import MaskWalker, small_vocabulary

STRING = {"type": "string"}
INTEGER = {"type": "integer"}


class Colour(enum.Enum):
    RED = "red"
    ROSE = "rose"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 10


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"


class Branch(BaseModel):
    kind: Literal["branch"] = "branch"
    parts: "list[Annotated[Leaf | Branch, Field(discriminator='kind')]]"


@pytest.fixture(scope="module")
def walker():
    return MaskWalker(small_vocabulary())


def finished_outputs(walker, start, count):
    samples = [walker.sample(start, seed) for seed in range(count)]
    outputs = [output for output in samples if output is not None]
    assert outputs
    return outputs


def unique(items, **limits):
    return {"type": "array", "items": items, "uniqueItems": True, **limits}


def record(**limits):
    return {"type": "object", "additionalProperties": INTEGER, **limits}


def closed(**properties):
    return {"type": "object", "properties": properties, "additionalProperties": False}


def test_varied_pydantic_models_are_served_and_their_outputs_validate(walker):
    """These are the first 24 of the benchmark's 200 models."""
    verdicts = Counter()
    for seed in range(24):
        model = random_model(seed)
        schema = model.model_json_schema()
        output = walker.sample(walker.start(json_schema=schema), seed)
        if output is not None:
            verdict = validate_output(output, schema, model)
            assert verdict.kind != "Invalid", verdict.cause
            verdicts[verdict.kind] += 1
    assert verdicts.total() >= 20, "too few outputs finished"


@pytest.mark.parametrize(
    ("annotation", "usual"),
    [
        (Path, "/tmp/a b.txt"),
        (pydantic.UUID4, "9b1deb4d-3b7d-4bad-9bdd-2b0d7b3dcb6d"),
        (datetime.date, "2024-02-29"),
        (datetime.datetime, "2024-05-01T09:30:00.5+02:00"),
        (datetime.timedelta, "P3DT4H"),
        (pydantic.HttpUrl, "https://www.example.com:8443/a/b?c=d#e"),
        (pydantic.AnyUrl, "mailto:a@example.com"),
        (pydantic.IPvAnyNetwork, "10.64.0.0/10"),
        (ipaddress.IPv6Network, "2001:db8::/32"),
        (pydantic.IPvAnyInterface, "fe80::1/64"),
        (pydantic.Base64Bytes, "aGk="),
        (pydantic.Json[dict[str, list[int]]], '{"a": [1, 2]}'),
        (re.Pattern, r"^(a|[0-9]+)\.b{2}$"),
        (ZoneInfo, "UTC"),
        (set[str], ["a", "ab", ""]),
        (dict[Colour, int], {"red": 1, "blue": 2}),
        (Annotated[dict[Colour, int], Field(min_length=3)], {"blue": 1, "red": 2, "rose": 3}),
        (dict[Level, int], {"1": 5, "10": 6}),
        (Annotated[dict[Level, int], Field(min_length=2)], {"10": 5, "1": 6}),
        (dict[uuid.UUID, int], {"9b1deb4d-3b7d-4bad-9bdd-2b0d7b3dcb6d": 1}),
        (dict[Annotated[str, Field(pattern="^a", max_length=3)], int], {"abc": 1}),
        (Branch, {"parts": [{"kind": "leaf"}, {"kind": "branch", "parts": []}]}),
        (Annotated[float, Field(gt=0, lt=1)], 0.9),
        (tuple[int, str], [1, "a"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_pydantic_type_allows_its_usual_values_and_only_valid_ones(walker, annotation, usual):
    adapter = TypeAdapter(annotation)
    schema = adapter.json_schema()
    start = walker.start(json_schema=schema)
    assert walker.accepts(start, json.dumps(usual))
    for output in finished_outputs(walker, start, 4):
        assert validate_output(output, schema).kind == "Valid", output
        adapter.validate_json(output)


ORDINARY_VALUES = {
    pydantic.HttpUrl: [
        "https://xn--mnchen-3ya.de/",
        "https://deploy-preview-12--site.netlify.app/",
        "https://my-project-git-feature-login-page-acme-team.vercel.app/",
        "http://my_service:8080/?a[]=1",
        "http://[::1]/",
        "https://de.wikipedia.org/wiki/Köln",
    ],
    pydantic.AnyUrl: [
        "redis://:p%40ss@cache/0",
        "sqlite:///a.db",
        "chrome-extension://abc/",
        "file://host/a",
    ],
    pydantic.PostgresDsn: ["postgres://me@one:5432,two:5432/db"],
    datetime.timedelta: ["PT1H30S", "P1Y3D", "PT1.5S", "-P1D", "PT2592000S"],
    ipaddress.IPv6Address: ["::ffff:192.0.2.1"],
    ipaddress.IPv6Network: ["fe80::/10", "fc00::/7", "2001:db8:0:ab00::/56"],
    re.Pattern: [r"\b[a-z-]{2,5}.*?"],
}


@pytest.mark.parametrize("annotation", ORDINARY_VALUES)
def test_a_format_allows_ordinary_values_that_pydantic_accepts(walker, annotation):
    adapter = TypeAdapter(annotation)
    start = walker.start(json_schema=adapter.json_schema())
    for value in ORDINARY_VALUES[annotation]:
        text = json.dumps(value, ensure_ascii=False)
        adapter.validate_json(text)
        assert walker.accepts(start, text), value


def quoted(*strings):
    return [f'"{string}"' for string in strings]


NULL = {"type": "null"}
DATE = STRING | {"format": "date"}
DATE_TIME = STRING | {"format": "date-time"}
ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
    r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)
ZOD_LOCAL_DATE_TIME = (
    r"^(?:(?:\d\d[2468][048]|\d\d[13579][26]|\d\d0[48]|[02468][048]00|[13579][26]00)-02-29"
    r"|\d{4}-(?:(?:0[13578]|1[02])-"
    r"(?:0[1-9]|[12]\d|3[01])|(?:0[469]|11)-(?:0[1-9]|[12]\d|30)|(?:02)-(?:0[1-9]|1\d|2[0-8])))"
    r"T(?:[01]\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d+)?)?$"
)
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
DECIMAL_OF_PYDANTIC_2_12 = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"
CASES = {  # a schema, outputs that it must allow, and outputs that it must not
    "any names": (record(propertyNames=STRING), ['{"a": 1, "b": 2}'], ['{"a": "b"}']),
    "listed names": (
        record(propertyNames={"enum": ["a", "b"]}, required=["b"]),
        ['{"b": 1}'],
        ["{}", '{"b":1,"c":1}'],
    ),
    "banned names": (record(propertyNames={"not": {"const": "id"}}), ['{"ids": 1}'], ['{"id": 1}']),
    "keys that count": (record(minProperties=2), ['{"a": 1, "b": 1}'], ['{"a": 1, "a": 2}']),
    "one optional": (closed(a={}, b={}) | {"minProperties": 1}, ['{"b": 1}'], ["{}"]),
    "patterned keys": (
        record(patternProperties={"^x-": STRING}),
        ['{"x-a": "b", "c": 1}'],
        ['{"x-a": 1}'],
    ),
    "an escaped key": (
        {"properties": {"age": INTEGER}},
        ['{"age": 1, "b": ""}'],
        [r'{"age": 1, "\u0061ge": ""}'],
    ),
    "controls": (
        {"properties": {"a": {"const": "\0\x7f"}}},
        [r'{"a": "\u0000\u007f", "b": 1}'],
        [r'{"\u0061": 1}'],
    ),
    "odd text": (
        {"enum": ["a\ufffdb", "<end>", "🏃"]},
        ['"a\ufffdb"', '"<end>"', '"🏃"'],
        ['"ab"'],
    ),
    "unique strings": (
        unique(STRING),
        ['["red","re","red "]', r'["\"", ","]'],
        ['["red","red"]', '["a","b", "a"]'],
    ),
    "unique labels": (
        unique({"enum": ["red", "rose", "blue"]}),
        ['["rose","blue","red"]'],
        ['["red","red"]'],
    ),
    "unique numbers": (
        unique({"type": "number"}),
        ["[1, 10, 1.5]"],
        ["[1, 1.0]", "[10,1e1]", "[0, -0]"],
    ),
    "few numbers": (
        unique({"enum": [1, 10, 1.5, True]}, minItems=4),
        ["[10,1,true,1.5]"],
        ["[1,1,10,true]"],
    ),
    "unique pairs": (
        unique(unique({"type": "boolean"})),
        ["[[true],[],[true,false]]"],
        ["[[],[ ]]", "[[true,true]]"],
    ),
    "unique objects": (unique(record()), ['[{"a":1},{"a":2}]'], ['[{"a":1,"b":2},{"b":2,"a":1}]']),
    "a set and a list": (
        closed(a=unique(INTEGER), b={"items": INTEGER}),
        ['{"a":[1],"b":[1,1]}'],
        ['{"a":[1,1]}'],
    ),
    "a recursive set": (
        closed(a=unique({"$ref": "#"})),
        ['{"a":[{},{"a":[{}]}]}'],
        ['{"a":[{"a":[{},{}]}]}'],
    ),
    "never": (
        closed(a={"not": {}}, b={"anyOf": [{"not": {}}, STRING]}),
        ['{"b": ""}'],
        ['{"a": 1}'],
    ),
    "not": (
        {"type": ["string", "integer"], "not": {"enum": ["no", 0]}},
        ['"not"', "-1", "1"],
        ['"no"', "0"],
    ),
    "overlap": (
        {"oneOf": [INTEGER | {"maximum": 5}, INTEGER | {"minimum": 3}]},
        ["2", "6"],
        ["3", "5"],
    ),
    "one of two lists": (
        {"oneOf": [{"type": "array", "items": STRING}, {"type": "array", "items": INTEGER}, NULL]},
        ['["a"]', "[1, 2]", "null"],
        ["[]", '["a", 1]'],
    ),
    "one of two lists of objects": (
        {
            "type": "array",
            "oneOf": [
                {"items": closed(a={}) | {"required": ["a"]}},
                {"items": closed(b={}) | {"required": ["b"]}},
            ],
        },
        ['[{"a": 1}]', '[{"b": 1}]'],
        ["[]"],
    ),
    "one of two formats": (
        {"oneOf": [DATE, STRING | {"format": "uuid"}, NULL]},
        ['"2024-01-01"', '"9b1deb4d-3b7d-4bad-9bdd-2b0d7b3dcb6d"', "null"],
        ['"a"'],
    ),
    "one of two bare formats": (
        STRING | {"oneOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
        quoted("1.2.3.4", "::1"),
        ['""'],
    ),
    "one of two closed objects": (
        {
            "oneOf": [
                closed(a=NULL) | {"required": ["a"]},
                closed(a=NULL, b=NULL) | {"required": ["a", "b"]},
            ]
        },
        ['{"a":null}', '{"a":null,"b":null}'],
        ["{}"],
    ),
    "an ID or a word": (
        {"oneOf": [STRING | {"format": "uuid"}, {"enum": ["me"]}]},
        quoted("9b1deb4d-3b7d-4bad-9bdd-2b0d7b3dcb6d", "me"),
        ['"you"'],
    ),
    "an email address at one domain": (
        closed(a=STRING | {"format": "email", "pattern": r"@example\.com$"}),
        ['{"a":"jo.ann@example.com"}'],
        ['{"a":"jo..ann@example.com"}', '{"a":"jo@example.org"}'],
    ),
    "zod's email address with a length": (
        closed(a=STRING | {"format": "email", "pattern": ZOD_EMAIL, "maxLength": 20}),
        ['{"a":"jo.ann@example.com"}'],
        [
            '{"a":"jo..ann@example.com"}',
            '{"a":".jo@example.com"}',
            '{"a":"jo.ann.smith@example.com"}',
        ],
    ),
    "a relative reference": (
        STRING | {"format": "uri-reference"},
        quoted("", "/", "/a//b?c#d", "../a", "//a.com/b", "?a", "#a"),
        quoted("//a:b:c/", "//a@b@c"),
    ),
    "a case within another": ({"oneOf": [{"const": 0}, INTEGER, NULL]}, ["1", "-1", "null"], ["0"]),
    "counted patterned keys": (
        closed(b={}, c={})
        | {"patternProperties": {"^a": {}}, "minProperties": 2, "maxProperties": 2},
        ['{"b":1,"c":1}'],
        ['{"b":1,"c":1,"a1":1}'],
    ),
    "number keys": (record(propertyNames={"type": "number"}), ['{"-12": 1}'], ['{"a": 1}']),
    "one of two keys": (
        closed(a=INTEGER, b=INTEGER) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        ['{"a": 1}', '{"b": 1}'],
        ["{}", '{"a": 1, "b": 1}'],
    ),
    "if": (
        closed(a=INTEGER, b=STRING)
        | {"if": {"properties": {"a": {"const": 1}}}, "then": {"required": ["b"]}},
        ['{"a": 2}', '{"a": 1, "b": ""}'],
        ['{"a": 1}'],
    ),
    "dependent": (
        closed(a={}, b={}) | {"dependentRequired": {"a": ["b"]}},
        ['{"b":1}', '{"a":1,"b":1}'],
        ['{"a":1}'],
    ),
    "contains": (
        {"type": "array", "contains": {"const": 1}, "maxContains": 1},
        ["[1, 2]"],
        ["[2]", "[1, 1]"],
    ),
    "draft 7": (
        DRAFT_7
        | {
            "items": [{"$ref": "#/definitions/a~1b"}],
            "additionalItems": False,
            "definitions": {"a/b": STRING},
        },
        ['["a"]'],
        ["[1]", '["a", "b"]'],
    ),
    "a sibling's schema": (
        closed(a=INTEGER, b={"$ref": "#/properties/a"}),
        ['{"b": 1}'],
        ['{"b": ""}'],
    ),
    "an anchor": (
        {"$id": "urn:a", "$ref": "#n", "$defs": {"n": INTEGER | {"$anchor": "n"}}},
        ["1"],
        ['""'],
    ),
    "open bounds": (
        {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 100},
        ["99", "99.9", "0.5", "0.000000000001"],
        ["0", "0.0", "100", "99.99999999999999999"],
    ),
    "near bounds": (
        {"type": "number", "exclusiveMinimum": 0, "maximum": 0.001},
        ["0.0005", "0.001"],
        ["0", "0.00"],
    ),
    "every double": (
        {"type": "number", "minimum": -1.7e308, "maximum": 1.7e308},
        ["-2.5"],
        ["1e999"],
    ),
    "cents": ({"type": "number", "multipleOf": 0.01}, ["0.07", "-12"], ["0.001"]),
    "a leap day": (
        STRING | {"format": "date"},
        ['"2000-02-29"'],
        ['"2023-02-29"', '"1900-02-29"', '"0000-01-01"'],
    ),
    "email": (
        STRING | {"format": "email"},
        ['"a.b+c@mail.example.org"'],
        ['"a@b"', '"a..b@c.de"', '"a@b.test"'],
    ),
    "real emails": (
        STRING | {"format": "email"},
        quoted(
            "JOHN@EXAMPLE.COM",
            "christopher.alexander.montgomery-smith@a--b.com",
            "a=b@xn--p1ai.ru",
            "a" * 64 + "@b.de",
        ),
        quoted("a" * 65 + "@b.de", "a@b-.de", "a@b.TEST", f"a@{'b' * 64}.de"),
    ),
    "host names": (
        STRING | {"format": "hostname"},
        quoted("a--b.com", "a-" * 31 + "a"),
        quoted("-a.com", "a" * 64),
    ),
    "world host names": (
        STRING | {"format": "idn-hostname"},
        quoted("münchen.de", "xn--p1ai"),
        quoted("ab--c.de"),
    ),
    "a long number": (
        STRING | {"format": "int64"},
        quoted(2**63 - 1, 1234567890123456789),
        quoted(2**63, "01"),
    ),
    "zod's format": (STRING | {"format": "starts_with", "pattern": "^a.*"}, ['"ab"'], ['"b"']),
    "not a digit": (STRING | {"pattern": r"^\D$"}, ['"é"'], ['"1"', '"٣"']),
    "a decimal": (
        STRING | {"pattern": DECIMAL_OF_PYDANTIC_2_12},
        ['"-123.45"'],
        ['"."', '"1 apple"'],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_schema_allows_what_it_should_and_nothing_invalid(walker, name):
    schema, allowed, banned = CASES[name]
    start = walker.start(json_schema=schema)
    assert [output for output in allowed + banned if walker.accepts(start, output)] == allowed
    for output in finished_outputs(walker, start, 6):
        assert validate_output(output, schema).kind == "Valid", output


def test_one_of_a_date_and_a_date_time_allows_both(walker):
    start = walker.start(json_schema={"oneOf": [DATE, DATE_TIME, NULL]})
    assert all(
        walker.accepts(start, text) for text in ('"2024-01-01"', '"2024-01-01T10:00:00Z"', "null")
    )


@pytest.mark.parametrize(
    ("name", "pattern", "allowed", "banned"),
    [
        ("time", r"^\d\d:\d\d$", "10:00", "25:00"),
        (
            "date-time",
            r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d$",
            "2024-01-01T10:00:00",
            "2023-02-29T10:00:00",
        ),
        ("date-time", ZOD_LOCAL_DATE_TIME, "2024-02-29T10:00", "2024-02-29T10:00Z"),
        ("date-time", "^2024", "2024-01-01T10:00:00Z", "2024-01-01T10:00:00"),
        ("date", r"^\d\d/\d\d$", "31/12", "2024-12-31"),
    ],
)
def test_the_format_of_a_time_yields_to_its_pattern_only_as_far_as_it_must(
    walker, name, pattern, allowed, banned
):
    start = walker.start(json_schema=closed(a=STRING | {"format": name, "pattern": pattern}))
    assert walker.accepts(start, json.dumps({"a": allowed}))
    assert not walker.accepts(start, json.dumps({"a": banned}))


def test_a_property_can_say_that_it_is_required_as_in_draft_3(walker):
    schema = closed(a=STRING | {"required": True}, b=STRING | {"required": False})
    start = walker.start(json_schema=schema)
    for value in ({}, {"a": ""}, {"b": ""}, {"a": "", "b": ""}):
        is_valid = jsonschema.Draft3Validator(schema).is_valid(value)
        assert walker.accepts(start, json.dumps(value)) == is_valid


def test_a_set_that_runs_out_of_values_fails(walker):
    start = walker.start(json_schema=unique(STRING | {"pattern": "^a$"}, minItems=2))
    with pytest.raises(GrammarError, match="more different items or keys than it allows"):
        walker.accepts(start, '["a"' + " " * 24)


@pytest.mark.parametrize(
    ("items", "text"),
    [
        (STRING, '["red", "re", "a b","a",  "\\""]'),
        ({"enum": ["red", "re", " 1", 1.1, 1.101, 10]}, '["red", 1.1, "re", 10, 1.101, " 1"]'),
        (record(additionalProperties=STRING), '[{"a":"x","b":"re"},{"b":"re","a":"xy"}]'),
    ],
)
def test_a_set_bans_the_same_tokens_as_if_it_read_every_one(items, text, monkeypatch):
    def masks():
        cursor = walker.start(json_schema=unique(items))
        for token_id in walker.tokenizer.greedy_tokenize(text):
            cursor.consume([token_id])
            yield cursor.allowed

    def every_token(self, mask):
        return [
            [token_id]
            for token_id in range(walker.tokenizer.vocab_size)
            if mask[token_id >> 3] >> (token_id & 7) & 1
        ]

    walker = MaskWalker(
        small_vocabulary(['a",', 'd",', 'ed",', 'ed","', 'x"}', 'y"}', '"re', "00", "01", "100"])
    )
    grouped = list(masks())
    monkeypatch.setattr(DuplicateFilter, "_groups_to_read", every_token)
    assert grouped == list(masks())


def test_a_set_is_unique_only_where_its_rule_stands_in_a_larger_grammar(walker):
    rules = [
        build_json_rule(closed(a=unique(INTEGER)), "first"),
        build_json_rule(closed(a={}), "second"),
    ]
    grammar = f'start: (/[^<]+/? ("<set>" set | "<list>" list))+\nset: {rules[0]}\nlist: {rules[1]}'
    start = walker.compile(grammar)
    assert walker.accepts(start, '"{"a":[1,1]}<set>{"a":[1,2]}<list>{"a":[1,1]} <set>{"a":[1]}')
    assert not walker.accepts(start, '<set>{"a":[1,2]} "[ <set>{"a":[1,1]}')


@pytest.mark.parametrize("call_format", TOOL_CALL_FORMATS.values(), ids=list(TOOL_CALL_FORMATS))
def test_sets_are_unique_both_in_calls_and_in_the_text_that_may_replace_them(walker, call_format):
    schema = closed(a=unique(INTEGER))
    text_grammar = f"start: {build_json_rule(schema, 'json_schema')}"
    body, rules = ToolGrammarBuilder(call_format, {}).build_calls_or_text(
        {"f": build_json_rule(schema, "tools[0]")}, text_grammar, allows_several=True
    )
    start = walker.compile(f"start: {body}\n{rules}")
    for items in ([1, 2], [1, 1]):
        calls = call_format.separator.join(
            call_format.write("f", {"a": array}) for array in ([1], items)
        )
        assert (
            walker.accepts(start, calls)
            == walker.accepts(start, json.dumps({"a": items}))
            == (items == [1, 2])
        )


@pytest.mark.parametrize(
    "pattern",
    [
        r"^(?=.*[A-Z])(?=.*\d)(?!.*\s).{3,}$",
        r"^(?!-)(?!.*--)[a1-]+(?<!-)$",
        r"^a(?!1)\w(?=-|$)",
        r"^(?:(?!a1).)*$",
        r"(?<=a)1|^-$",
        r"\ba1?\b",
        r"(?i)^a(?-i:a)[^a]$",
        r"^(a|1)-?\1$",
        r"(?x) ^ a+? [\w-] {2} $  # a comment",
        r"^(a*)*(?<!aa)[]1]{0,2}$",
    ],
)
def test_a_pattern_without_its_look_around_matches_the_same_strings(pattern):
    def for_python(plain):
        return re.compile(re.sub(r"\\x\{(\w+)\}", lambda code: f"\\U{code[1]:0>8}", plain))

    plains = [for_python(plain) for plain in to_plain_patterns(pattern, WorkBudget())]
    texts = [
        "".join(chars) for length in range(5) for chars in itertools.product("aA1- ", repeat=length)
    ]
    expected = [text for text in texts if re.search(pattern, text)]
    assert expected
    assert [text for text in texts if all(plain.search(text) for plain in plains)] == expected


def doubling(length):
    """Returns a chain of definitions in which each refers to the next one twice."""
    chain = {
        str(index): {"anyOf": [{"$ref": f"#/$defs/{index + 1}"}] * 2} for index in range(length)
    }
    return chain | {str(length): {}}


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (STRING | {"pattern": r"^(.+)\1$"}, "at #/properties/a, the pattern refers back"),
        (
            STRING | {"pattern": "(a"},
            "at #/properties/a, the pattern has a `\\(` that is never closed",
        ),
        (
            STRING | {"format": "isbn"},
            "at #/properties/a, the format 'isbn' is unknown; give a `pattern`",
        ),
        (
            {"items": {"not": {"multipleOf": 2}}},
            "at #/properties/a/items, `multipleOf` cannot be enforced inside `not`",
        ),
        (
            {"oneOf": [STRING, STRING]},
            "at #/properties/a, the cases of `oneOf` cannot be told apart",
        ),
        (
            {"oneOf": [STRING, INTEGER, {"type": "number"}]},
            "at #/properties/a, the cases of `oneOf` cannot be told",
        ),
        (
            {"oneOf": [STRING, DATE, NULL]},
            "at #/properties/a, the cases of `oneOf` cannot be told apart",
        ),
        (
            {"oneOf": [closed(b=DATE), closed(b=STRING), NULL]},
            "at #/properties/a, the cases of `oneOf` cannot be told",
        ),
        (
            STRING | {"oneOf": [{"minLength": 1}, DATE, {"const": ""}]},
            "at #/properties/a, the cases of `oneOf`",
        ),
        (
            unique(INTEGER | {"minimum": 1, "exclusiveMaximum": 4}, minItems=4),
            "`minItems` is 4, but there are only 3",
        ),
        (
            unique({"type": ["null", "boolean"]}, minItems=4),
            "`minItems` is 4, but there are only 3",
        ),
        (record(propertyNames=INTEGER | {"minimum": 5}), "cannot limit them as numbers"),
        (unique({"enum": [1, 2]}, minItems=3), "`minItems` is 3, but there are only 2"),
        ({"const": 2**53 + 1}, "too many digits"),
        ({"minLength": "1"}, "at #/properties/a, `minLength` must be a number"),
        ({"type": "text"}, "`type` must be among"),
        ({"$ref": "#/$defs/missing"}, "is not in the schema"),
        (INTEGER | {"minimum": 2, "maximum": 1}, "no value fits the required property 'a'"),
        ({"allOf": [STRING, INTEGER]}, "no value fits it"),
        ({"patternProperties": {"a": {}, "b": {}}}, "one key could match two"),
        ({"not": {"$ref": "#/$defs/0"}}, "too complex by this point"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused_with_its_location(walker, part, cause):
    with pytest.raises(InvalidRequestError, match=f"^json_schema cannot be followed: .*{cause}"):
        walker.start(json_schema=closed(a=part) | {"required": ["a"], "$defs": doubling(40)})


def test_references_are_not_expanded():
    assert len(build_json_rule({"$ref": "#/$defs/0", "$defs": doubling(40)}, "schema")) < 5000


def test_a_choice_may_have_thousands_of_labels(walker):
    start = walker.start(choice=[f"label {index}" for index in range(5000)] + [""])
    texts = ("label 1", "label 4999", "", "label 5000")
    assert [walker.accepts(start, text) for text in texts] == [True, True, True, False]


def test_an_object_may_have_a_thousand_optional_properties(walker):
    start = walker.start(
        json_schema=closed(a=closed(**{f"p{index}": INTEGER for index in range(1000)}))
    )
    assert walker.accepts(start, '{"a":{"p0":1,"p999":2}}')
