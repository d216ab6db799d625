"""The three spellings of guided decoding: OpenAI's, and vLLM's old and new ones."""

from typing import Any, ClassVar, Literal

import msgspec

from baton.errors import InvalidRequestError
from baton.request import GuidedDecoding
from orchestrator.frontends.openai_fields import JsonObject, NeutralValues, convert

GUIDANCE_FIELDS = (
    "response_format",
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
)


class NamedSchema(msgspec.Struct):
    schema: dict[str, Any]


class ResponseFormat(msgspec.Struct):
    type: Literal["json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(JsonObject):
    neutral: ClassVar[NeutralValues] = {
        "disable_additional_properties": (False,),
        "disable_any_whitespace": (False,),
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
    if not given:
        return None
    (field, value), *others = given.items()
    if others:
        raise InvalidRequestError(f"`{field}` cannot be combined with `{others[0][0]}`")
    if isinstance(value, ResponseFormat):
        if value.type == "json_object":
            return GuidedDecoding(json_object=True)
        if value.json_schema is None:
            raise InvalidRequestError("`response_format` of the type json_schema needs a `json_schema`")
        return GuidedDecoding(json_schema=value.json_schema.schema)
    fields = value if field == "structured_outputs" else {field.removeprefix("guided_"): value}
    forms = msgspec.structs.asdict(convert(fields, StructuredOutputs, field))
    return GuidedDecoding(json_schema=_schema(forms.pop("json"), field), **forms)


def _schema(given: str | dict[str, Any] | None, field: str) -> dict[str, Any] | None:
    try:
        return msgspec.json.decode(given, type=dict[str, Any]) if isinstance(given, str) else given
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidRequestError(f"`{field}` has a schema that is not a valid JSON object: {error}") from None
