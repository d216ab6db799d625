"""Builds a regex for JSON inside a string, for `contentSchema` and pydantic's `Json[...]`."""

import json
import re
from typing import Any

from orchestrator.inputs.structured_outputs.schema_errors import SchemaError, WorkBudget
from orchestrator.inputs.structured_outputs.schema_logic import (
    Schema,
    SchemaLogic,
    listed_values,
    parse_limits,
    type_names,
)

# Where the schema allows any value, arrays and objects nest only this deep, since a regex cannot
# nest without end.
_MAX_FREE_DEPTH = 2
_INTEGER = r"-?(?:0|[1-9]\d*)"
_STRING = r'"(?:[^"\\\x00-\x1f\x7f]|\\["\\nt])*"'
_SCALARS = {
    "null": "null",
    "boolean": "true|false",
    "integer": _INTEGER,
    "number": rf"{_INTEGER}(?:\.\d+)?",
    "string": _STRING,
}
_SHAPE_KEYWORDS = {"type", "items", "properties", "required", "additionalProperties"}


def build_content_pattern(schema: Schema, logic: SchemaLogic, budget: WorkBudget) -> str:
    """Builds a regex for the text of a JSON value that fits `schema`.

    Only the keywords for a value's shape are supported, and every declared property is required.
    """

    def regex_for(part: Schema, free_depth: int = 0) -> str:
        limits = parse_limits(part)
        values = listed_values(limits)
        if limits.keys() == {"$ref"}:
            cases = [regex_for(logic.resolve_ref(part))]
        elif limits.keys() == {"anyOf"}:
            cases = [regex_for(case) for case in limits["anyOf"]]
        elif values is not None and len(limits.keys() - {"type"}) == 1:
            cases = [re.escape(json.dumps(value, ensure_ascii=False)) for value in values]
        elif others := sorted(limits.keys() - _SHAPE_KEYWORDS):
            raise SchemaError(
                f"`{others[0]}` cannot be enforced inside `contentSchema`; ask for the value itself"
            )
        else:
            names = [
                name
                for name in type_names(limits)
                if name in _SCALARS or free_depth < _MAX_FREE_DEPTH
            ]
            inner_depth = 0 if limits else free_depth + 1
            cases = [regex_for_type(name, limits, inner_depth) for name in names]
        regex = f"(?:{'|'.join(cases)})" if cases else r"[^\s\S]"
        budget.spend(10 + len(regex) // 8)
        return regex

    def regex_for_type(name: str, limits: dict[str, Any], free_depth: int) -> str:
        if name in _SCALARS:
            return _SCALARS[name]
        if name == "array":
            return rf"\[{_any_number_of(regex_for(limits.get('items', True), free_depth))}\]"
        other = limits.get("additionalProperties", True)
        declared = limits.get("properties", {})
        members = []
        for key in dict.fromkeys([*declared, *limits.get("required", ())]):
            key_regex = re.escape(json.dumps(key, ensure_ascii=False))
            members.append(f"{key_regex}: ?{regex_for(declared.get(key, other))}")
        if members:
            inside = ", ?".join(members)
        else:
            inside = _any_number_of(f"{_STRING}: ?{regex_for(other, free_depth)}")
        return rf"\{{{inside}\}}"

    return f"^{regex_for(schema)}$"


def _any_number_of(member: str) -> str:
    return f"(?:{member}(?:, ?{member})*)?"
