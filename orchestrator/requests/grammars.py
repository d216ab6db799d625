"""Turns what a request says about its answer's form into a grammar for llguidance, within the limits."""

import json
import re
from typing import Any

import llguidance

from baton.errors import InvalidRequestError
from baton.request import GuidedDecoding

MAX_GRAMMAR_CHARS = 128 << 10
MAX_SCHEMA_DEPTH = 64  # of objects and arrays in its JSON
_MAX_CAUSE_CHARS = 400
# They replace a schema's own options, with which it could have keywords ignored.
# White space is bounded, because a model that is kept from what it wants to write may write nothing else.
_JSON_OPTIONS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,24}"}


def grammar_of(guidance: GuidedDecoding) -> tuple[str, str]:
    """The field that is given, and its grammar."""
    given = [name for name, value in vars(guidance).items() if value is not None and value is not False]
    if len(given) != 1:
        raise InvalidRequestError(f"guided_decoding needs exactly one of {', '.join(vars(guidance))}, and not empty")
    [field] = given
    if guidance.json_object or guidance.json_schema is not None:
        schema = {"type": "object"} if guidance.json_schema is None else guidance.json_schema
        return field, f"start: {json_rule(schema, field)}"
    if guidance.choice is not None:
        if not guidance.choice:
            raise InvalidRequestError("choice must have at least one entry")
        literals = " | ".join(json.dumps(each, ensure_ascii=False) for each in guidance.choice)
        return field, "start: " + _within_limit(literals, field).replace("\x7f", r"\u007f")  # Lark allows no raw DEL
    text = _within_limit(getattr(guidance, field), field)
    if field == "regex":
        return field, f"start: /{llguidance.regex_to_lark(text, use_ascii='')}/"
    try:
        return field, llguidance.grammar_from("ebnf", text)
    except ValueError as error:
        raise grammar_refusal(field, str(error)) from None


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


def grammar_refusal(field: str, fault: str) -> InvalidRequestError:
    # Left out: quoted lines of a grammar that the caller may never have written, and advice on options it cannot set.
    cause = re.split(r"\n +\d+ \| | Enable '", fault)[0]
    if field != "grammar":
        cause = re.sub(r"^at \d+\(\d+\): ", "", cause)
    return InvalidRequestError(f"{field} cannot be followed: {' '.join(cause.split())[:_MAX_CAUSE_CHARS]}")
