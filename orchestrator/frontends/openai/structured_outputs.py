"""Converts a body's structured output fields to Baton's `GuidedDecoding`.

There are three spellings: OpenAI's `response_format`, vLLM's `structured_outputs`, and vLLM's older
`guided_*` fields.
"""

from typing import Any, ClassVar, Literal

import msgspec

from baton.errors import InvalidRequestError
from baton.request import GuidedDecoding
from orchestrator.frontends.openai.field_names import NeutralValues
from orchestrator.frontends.openai.json_errors import decode_object
from orchestrator.frontends.openai.json_fields import JsonObject, parse_object

STRUCTURED_OUTPUT_FIELDS = (
    "response_format",
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
)


class JsonSchemaResponseFormat(JsonObject):
    """The `json_schema` object of a `response_format`."""

    schema: dict[str, Any]
    # These are accepted and ignored: the output always follows the schema.
    name: Any = None
    description: Any = None
    strict: Any = None


class ResponseFormat(JsonObject):
    """OpenAI's `response_format`."""

    neutral_values: ClassVar[NeutralValues] = dict.fromkeys(
        ["regex", "ebnf", "grammar", "value"], ()
    )

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaResponseFormat | None = None
    schema: dict[str, Any] | None = None  # llama.cpp and SGLang take it here too


class StructuredOutputs(JsonObject):
    """vLLM's `structured_outputs`. Each `guided_x` field is read as this object's field `x`."""

    neutral_values: ClassVar[NeutralValues] = {
        "disable_additional_properties": (False,),
        "disable_any_whitespace": (False,),
        "ebnf": (),
        "json_schema": (),
        "schema": (),
        "structural_tag": (),
        "whitespace_pattern": (),
    }

    json: str | dict[str, Any] | None = None
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


def build_guided_decoding(fields: dict[str, Any]) -> GuidedDecoding | None:
    """Converts the STRUCTURED_OUTPUT_FIELDS that a body sets. Only one may constrain the output."""
    constraints = {name: _convert_field(name, value) for name, value in fields.items()}
    active = [name for name, constraint in constraints.items() if constraint != GuidedDecoding()]
    if len(active) > 1:
        raise InvalidRequestError(
            f"`{active[0]}` cannot be combined with `{active[1]}`; give one of them"
        )
    return constraints[active[0]] if active else None


def _convert_field(name: str, value: Any) -> GuidedDecoding:
    """Converts one field. The result is an empty `GuidedDecoding` if it constrains nothing."""
    if isinstance(value, ResponseFormat):
        return _convert_response_format(value)
    if not isinstance(value, StructuredOutputs):
        value = parse_object({name.removeprefix("guided_"): value}, StructuredOutputs, name)
    kwargs = msgspec.structs.asdict(value)
    schema = kwargs.pop("json")
    if isinstance(schema, str):
        schema = decode_object(schema.encode(), f"the schema in `{name}`")
    return GuidedDecoding(json_schema=schema, **kwargs)


def _convert_response_format(given: ResponseFormat) -> GuidedDecoding:
    if given.json_schema is not None and given.schema not in (None, given.json_schema.schema):
        raise InvalidRequestError(
            "`response_format` has two schemas, in `json_schema` and in `schema`; give one"
        )
    schema = given.schema if given.json_schema is None else given.json_schema.schema
    if given.type == "json_schema" and schema is None:
        raise InvalidRequestError("`response_format` of the type json_schema needs a `json_schema`")
    if given.type == "text" and schema is not None:
        raise InvalidRequestError(
            '`response_format` of the type text takes no schema; set its `type` to "json_schema"'
        )
    if given.type == "json_object" and not schema:
        return GuidedDecoding(json_object=True)
    return GuidedDecoding(json_schema=schema)
