"""Turns what a request says about its answer's form into a grammar for llguidance, within the limits."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import llguidance

from baton.errors import InvalidRequestError
from baton.request import GuidedDecoding
from model_engine.sampling.grammar import GrammarError

MAX_GRAMMAR_CHARS = 128 << 10
MAX_SCHEMA_DEPTH = 64  # of objects and arrays in its JSON
_MAX_CAUSE_CHARS = 400
# They replace a schema's own options, with which it could have keywords ignored.
# White space is bounded, because a model that is kept from what it wants to write may write nothing else.
_JSON_OPTIONS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,24}"}


def field_of(guidance: GuidedDecoding) -> str:
    given = [name for name, value in vars(guidance).items() if value is not None and value is not False]
    if len(given) != 1:
        raise InvalidRequestError(f"guided_decoding needs exactly one of {', '.join(vars(guidance))}, and not empty")
    return given[0]


def grammar_of(guidance: GuidedDecoding, lark_of: Callable[[str], str]) -> str:
    field = field_of(guidance)
    if guidance.json_object or guidance.json_schema is not None:
        schema = {"type": "object"} if guidance.json_schema is None else guidance.json_schema
        return f"start: {json_rule(schema, field)}"
    if guidance.choice is not None:
        if not guidance.choice:
            raise InvalidRequestError("choice must have at least one entry")
        literals = " | ".join(json.dumps(each, ensure_ascii=False) for each in guidance.choice)
        return "start: " + _within_limit(literals, field).replace("\x7f", r"\u007f")  # Lark allows no raw DEL
    text = _within_limit(getattr(guidance, field), field)
    with refusing_as(field):
        if field == "grammar":
            return lark_of(text)
        if (len(text) - len(text.rstrip("\\"))) % 2:  # llguidance would drop it
            raise GrammarError("it ends with a backslash that escapes nothing")
        return f"start: /{llguidance.regex_to_lark(text, use_ascii='')}/"


def json_rule(schema: dict[str, Any], field: str) -> str:
    """The body of a Lark rule for the JSON that `schema` allows."""
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        children = (child for each in level for child in (each.values() if isinstance(each, dict) else each))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise InvalidRequestError(f"{field} is nested more than {MAX_SCHEMA_DEPTH} levels deep")
    _within_limit(json.dumps(schema, ensure_ascii=False, separators=(",", ":")), field)
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_OPTIONS})


def _within_limit(text: str, field: str) -> str:
    if len(text) > MAX_GRAMMAR_CHARS:
        raise InvalidRequestError(f"{field} has {len(text)} characters, and the limit is {MAX_GRAMMAR_CHARS}")
    return text


@contextmanager
def refusing_as(field: str) -> Iterator[None]:
    try:
        yield
    except GrammarError as error:
        # Left out: quoted lines that the caller may never have written, and advice on options that it cannot set.
        cause = re.split(r"\n +\d+ \| | Enable '", str(error))[0]
        if field != "grammar":
            cause = re.sub(r"^at \d+\(\d+\): ", "", cause)
        raise InvalidRequestError(f"{field} cannot be followed: {' '.join(cause.split())[:_MAX_CAUSE_CHARS]}") from None
