"""The three spellings of guided decoding: OpenAI's, and vLLM's old and new ones."""

from typing import Any, ClassVar, Literal

import msgspec

from baton.errors import InvalidRequestError
from baton.request import GuidedDecoding
from orchestrator.frontends.openai.field_names import NeutralValues
from orchestrator.frontends.openai.json_errors import decode_object
from orchestrator.frontends.openai.json_fields import JsonObject, convert

GUIDANCE_FIELDS = (
    "response_format",
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
)


class NamedSchema(JsonObject):
    schema: dict[str, Any]
    # The answer follows the schema whatever these say.
    name: Any = None
    description: Any = None
    strict: Any = None


class ResponseFormat(JsonObject):
    neutral: ClassVar[NeutralValues] = dict.fromkeys(["regex", "ebnf", "grammar", "value"], ())

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: dict[str, Any] | None = None  # llama.cpp and SGLang take it here too


class StructuredOutputs(JsonObject):
    neutral: ClassVar[NeutralValues] = {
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


def guided_decoding(given: dict[str, Any]) -> GuidedDecoding | None:
    """From those of GUIDANCE_FIELDS that a body has."""
    forms = {field: _guidance_of(field, value) for field, value in given.items()}
    fields = [field for field, form in forms.items() if form != GuidedDecoding()]
    if len(fields) > 1:
        raise InvalidRequestError(
            f"`{fields[0]}` cannot be combined with `{fields[1]}`; give one of them"
        )
    return forms[fields[0]] if fields else None


def _guidance_of(field: str, value: Any) -> GuidedDecoding:
    """The result is blank if the value asks for nothing."""
    if isinstance(value, ResponseFormat):
        return _guidance_of_format(value)
    if not isinstance(value, StructuredOutputs):
        value = convert({field.removeprefix("guided_"): value}, StructuredOutputs, field)
    forms = msgspec.structs.asdict(value)
    schema = forms.pop("json")
    if isinstance(schema, str):
        schema = decode_object(schema.encode(), f"the schema in `{field}`")
    return GuidedDecoding(json_schema=schema, **forms)


def _guidance_of_format(given: ResponseFormat) -> GuidedDecoding:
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
