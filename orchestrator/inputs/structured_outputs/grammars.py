"""Turns what a request says about its answer's form into a grammar for llguidance, within the limits."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import llguidance

from baton.errors import InvalidRequestError
from baton.request import GuidedDecoding
from model_engine.structured_outputs.grammar import CHOICE_START, GrammarError
from model_engine.structured_outputs.unique_items import marked_rule
from orchestrator.inputs.structured_outputs.schema_errors import INDISTINCT_CASES, SchemaError
from orchestrator.inputs.structured_outputs.schema_rewriter import SchemaRewriter

MAX_GRAMMAR_CHARS = 128 << 10
MAX_SCHEMA_DEPTH = 64  # of objects and arrays in its JSON
_MAX_CAUSE_CHARS = 400
# White space is bounded, because a model that is kept from what it wants to write may write nothing else.
_JSON_OPTIONS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,24}"}
# Without \u, a string has one spelling. With it, "\u0061ge" passes for an unknown key, and overrides "age" unchecked.
_SHORT_ESCAPES_ONLY = {"json_allowed_escapes": 'nrbtf\\"'}
_TOO_LARGE = "it is too large for the grammar engine; use fewer or shorter alternatives, and smaller repetitions"
# see _require_value
_EMPTY_CASE = re.compile(f"required property '(at .*, {re.escape(INDISTINCT_CASES)})'", re.DOTALL)
# For what only llguidance finds: a part of its message, and what to tell the caller.
_CAUSES = {
    "nsatisfiable": "no value fits it, or one of its definitions; look for limits that contradict each other",
    "circular references": "a recursive `$ref` has other keywords beside it; move them into its definition",
    "disjoint": "one key could match two of its `patternProperties`; make the patterns exclude each other",
    "min/maxProperties": "`minProperties` and `maxProperties` cannot count optional properties from another part",
    "Unable to determine if regex is empty": "a string's `pattern`, `format` and length are too complex together",
    "too many digits": "a `multipleOf` has too many digits; use a rounder one",
    "schema too large": _TOO_LARGE,
    "stack level exceeded": _TOO_LARGE,
    "too big": _TOO_LARGE,
    "fuel": _TOO_LARGE,
}


def field_of(guidance: GuidedDecoding) -> str:
    given = [
        name for name, value in vars(guidance).items() if value is not None and value is not False
    ]
    if len(given) != 1:
        raise InvalidRequestError(
            f"guided_decoding needs exactly one of {', '.join(vars(guidance))}, and not empty"
        )
    return given[0]


def grammar_of(guidance: GuidedDecoding, lark_of: Callable[[str], str]) -> str:
    field = field_of(guidance)
    if guidance.json_object or guidance.json_schema is not None:
        schema = {"type": "object"} if guidance.json_schema is None else guidance.json_schema
        return f"start: {json_rule(schema, field)}"
    if guidance.choice is not None:
        if not guidance.choice:
            raise InvalidRequestError("choice must have at least one entry")
        literals = "|".join(json.dumps(each, ensure_ascii=False) for each in guidance.choice)
        # Lark allows no raw DEL
        return CHOICE_START + _within_limit(literals, field).replace("\x7f", r"\u007f")
    text = _within_limit(getattr(guidance, field), field)
    with refusing_as(field):
        if field == "grammar":
            return lark_of(text)
        if (len(text) - len(text.rstrip("\\"))) % 2:  # llguidance would drop it
            raise GrammarError("it ends with a backslash that escapes nothing")
        return f"start: /{llguidance.regex_to_lark(text, use_ascii='')}/"


def json_rule(schema: dict[str, Any], field: str) -> str:
    """The body of a Lark rule for JSON that fits `schema`.

    It must end its line, since a rule of its own may follow. That is named after `field`, so give each use another.
    """
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        children = (
            child for each in level for child in (each.values() if isinstance(each, dict) else each)
        )
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise InvalidRequestError(f"{field} is nested more than {MAX_SCHEMA_DEPTH} levels deep")
    try:
        text = json.dumps(schema, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    except ValueError:
        raise InvalidRequestError(
            f"{field} has a number that is not finite, which JSON cannot hold"
        ) from None
    _within_limit(text, field)
    try:
        rewriter = SchemaRewriter(json.loads(text))
        rewritten = rewriter.rewrite()
    except SchemaError as error:
        place = f"at {error.place[-_MAX_CAUSE_CHARS:]}, " if error.place else ""
        raise InvalidRequestError(
            f"{field} cannot be followed: {place}{str(error)[:_MAX_CAUSE_CHARS]}"
        ) from None
    except RecursionError:
        raise InvalidRequestError(
            f"{field} cannot be followed: its references or groups are chained too deeply"
        ) from None
    options = (
        _JSON_OPTIONS if rewriter.needs_control_escapes else _JSON_OPTIONS | _SHORT_ESCAPES_ONLY
    )
    schema_json = json.dumps(rewritten | {"x-guidance": options}, separators=(",", ":"))
    return marked_rule(schema_json, field) if rewriter.has_distinct else f"%json {schema_json}"


def _within_limit(text: str, field: str) -> str:
    if len(text) > MAX_GRAMMAR_CHARS:
        raise InvalidRequestError(
            f"{field} has {len(text)} characters, and the limit is {MAX_GRAMMAR_CHARS}"
        )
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
        if found := _EMPTY_CASE.search(cause):
            cause = found[1]
        elif field not in ("grammar", "regex"):  # their errors quote the caller's own text
            cause = next((ours for theirs, ours in _CAUSES.items() if theirs in str(error)), cause)
        raise InvalidRequestError(
            f"{field} cannot be followed: {' '.join(cause.split())[:_MAX_CAUSE_CHARS]}"
        ) from None
