"""Turns a request's `guided_decoding` into a grammar in llguidance's Lark, within size limits."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import llguidance

from baton.errors import InvalidRequestError
from baton.request import GuidedDecoding
from model_engine.structured_outputs.grammar import CHOICE_START, GrammarError
from model_engine.structured_outputs.unique_items import build_marked_rule
from orchestrator.inputs.structured_outputs.schema_errors import INDISTINCT_CASES, SchemaError
from orchestrator.inputs.structured_outputs.schema_rewriter import SchemaRewriter

MAX_GRAMMAR_CHARS = 128 << 10
MAX_SCHEMA_DEPTH = 64  # of objects and arrays in its JSON
_MAX_CAUSE_CHARS = 400
# White space is bounded, because a model that is kept from what it wants to write may write nothing
# but white space.
_JSON_OPTIONS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,24}"}
# Without \u, a string has one spelling. With it, "\u0061ge" passes for an unknown key, and
# overrides "age" unchecked.
_SHORT_ESCAPES_ONLY = {"json_allowed_escapes": 'nrbtf\\"'}
_TOO_LARGE = (
    "it is too large for the grammar engine; "
    "use fewer or shorter alternatives, and smaller repetitions"
)
# This finds the message that `SchemaRewriter._require_value` plants in llguidance's error.
_EMPTY_CASE = re.compile(f"required property '(at .*, {re.escape(INDISTINCT_CASES)})'", re.DOTALL)
# These are the faults that only llguidance finds: a part of its error, and what to tell the caller.
_CAUSES = {
    "nsatisfiable": (
        "no value fits it, or one of its definitions; look for limits that contradict each other"
    ),
    "circular references": (
        "a recursive `$ref` has other keywords beside it; move them into its definition"
    ),
    "disjoint": (
        "one key could match two of its `patternProperties`; make the patterns exclude each other"
    ),
    "min/maxProperties": (
        "`minProperties` and `maxProperties` cannot count optional properties from another part"
    ),
    "Unable to determine if regex is empty": (
        "a string's `pattern`, `format` and length are too complex together"
    ),
    "too many digits": "a `multipleOf` has too many digits; use a rounder one",
    "schema too large": _TOO_LARGE,
    "stack level exceeded": _TOO_LARGE,
    "too big": _TOO_LARGE,
    "fuel": _TOO_LARGE,
}


def get_guided_field(guidance: GuidedDecoding) -> str:
    """Returns the name of the one field of `guidance` that is set, or refuses the request."""
    given = [
        name for name, value in vars(guidance).items() if value is not None and value is not False
    ]
    if len(given) != 1:
        raise InvalidRequestError(
            f"guided_decoding needs exactly one of {', '.join(vars(guidance))}, and not empty"
        )
    return given[0]


def build_guided_grammar(guidance: GuidedDecoding, to_lark: Callable[[str], str]) -> str:
    """Builds the Lark grammar for a request's guided decoding, without compiling it.

    `to_lark` translates a grammar that the caller wrote.
    """
    field = get_guided_field(guidance)
    if guidance.json_object or guidance.json_schema is not None:
        schema = {"type": "object"} if guidance.json_schema is None else guidance.json_schema
        return f"start: {build_json_rule(schema, field)}"
    if guidance.choice is not None:
        if not guidance.choice:
            raise InvalidRequestError("choice must have at least one entry")
        literals = "|".join(json.dumps(choice, ensure_ascii=False) for choice in guidance.choice)
        _check_length(literals, field)
        return CHOICE_START + literals.replace("\x7f", r"\u007f")  # Lark allows no raw DEL
    text = getattr(guidance, field)
    _check_length(text, field)
    with translate_grammar_errors(field):
        if field == "grammar":
            return to_lark(text)
        num_trailing_backslashes = len(text) - len(text.rstrip("\\"))
        if num_trailing_backslashes % 2:  # llguidance would drop the last one
            raise GrammarError("it ends with a backslash that escapes nothing")
        return f"start: /{llguidance.regex_to_lark(text, use_ascii='')}/"


def build_json_rule(schema: dict[str, Any], field: str) -> str:
    """Builds the body of a Lark rule for JSON that fits `schema`.

    The body must end its line, since a rule of its own may follow it. That rule's name comes from
    `field`, so each use within one grammar needs a different `field`.
    """
    _check_depth(schema, field)
    try:
        text = json.dumps(schema, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    except ValueError:
        raise InvalidRequestError(
            f"{field} has a number that is not finite, which JSON cannot hold"
        ) from None
    _check_length(text, field)
    try:
        rewriter = SchemaRewriter(json.loads(text))
        rewritten = rewriter.rewrite()
    except SchemaError as error:
        location = f"at {error.pointer[-_MAX_CAUSE_CHARS:]}, " if error.pointer else ""
        raise InvalidRequestError(
            f"{field} cannot be followed: {location}{str(error)[:_MAX_CAUSE_CHARS]}"
        ) from None
    except RecursionError:
        raise InvalidRequestError(
            f"{field} cannot be followed: its references or groups are chained too deeply"
        ) from None
    options = _JSON_OPTIONS
    if not rewriter.needs_control_escapes:
        options = options | _SHORT_ESCAPES_ONLY
    schema_json = json.dumps(rewritten | {"x-guidance": options}, separators=(",", ":"))
    if rewriter.has_distinct_marks:
        return build_marked_rule(schema_json, field)
    return f"%json {schema_json}"


def _check_depth(schema: dict[str, Any], field: str) -> None:
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        children: list[Any] = []
        for container in level:
            children += container.values() if isinstance(container, dict) else container
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise InvalidRequestError(f"{field} is nested more than {MAX_SCHEMA_DEPTH} levels deep")


def _check_length(text: str, field: str) -> None:
    if len(text) > MAX_GRAMMAR_CHARS:
        raise InvalidRequestError(
            f"{field} has {len(text)} characters, and the limit is {MAX_GRAMMAR_CHARS}"
        )


@contextmanager
def translate_grammar_errors(field: str) -> Iterator[None]:
    """Turns a GrammarError into an InvalidRequestError that blames the request's `field`."""
    try:
        yield
    except GrammarError as error:
        # The message drops llguidance's quoted lines, which the caller may never have written, and
        # its advice on options that the caller cannot set.
        cause = re.split(r"\n +\d+ \| | Enable '", str(error))[0]
        if field != "grammar":
            cause = re.sub(r"^at \d+\(\d+\): ", "", cause)
        if found := _EMPTY_CASE.search(cause):
            cause = found[1]
        elif field not in ("grammar", "regex"):  # whose errors quote the caller's own text
            cause = next((ours for theirs, ours in _CAUSES.items() if theirs in str(error)), cause)
        raise InvalidRequestError(
            f"{field} cannot be followed: {' '.join(cause.split())[:_MAX_CAUSE_CHARS]}"
        ) from None
