"""Turns a `oneOf` into an `anyOf`, by narrowing each case until it fits no other."""

from typing import Any, NamedTuple

from orchestrator.inputs.structured_outputs.schema_errors import WorkBudget
from orchestrator.inputs.structured_outputs.schema_formats import are_formats_apart, lacks_a_format
from orchestrator.inputs.structured_outputs.schema_logic import (
    TYPES,
    Possible,
    Schema,
    SchemaLogic,
    absent,
    is_closed,
    listed_values,
)

_EVERY_TYPE = frozenset(TYPES)


class ExclusiveCases(NamedTuple):
    cases: list[Schema]
    tag: str | None  # the property that tells the objects apart, and that each must therefore have
    overnarrowed: set[int]  # the cases that may have lost values which they alone match


class _Case:
    """What is known of the values that one case matches."""

    def __init__(self, schema: Schema, logic: SchemaLogic) -> None:
        self.schema = schema
        types = logic.types(schema)
        self.is_untyped = types is None
        self.types = _EVERY_TYPE if types is None else types
        self.values = logic.values(schema)
        parts = list(logic.parts(schema))
        self.required = [name for part in parts for name in part.get("required", ())]
        self.declared = {name for part in parts for name in part.get("properties", ())}
        # its only keys
        self.closed_to = [set(part.get("properties", ())) for part in parts if is_closed(part)]
        self.listed = next(
            (values for part in parts if (values := listed_values(part)) is not None), None
        )
        self.formats = [part["format"] for part in parts if "format" in part]
        self.items = {"allOf": [part["items"] for part in parts if _has_uniform_items(part)]}
        self.has_only_integers = any(map(_has_only_integers, parts))


class _Exclusion(NamedTuple):
    schema: Schema
    is_whole: bool  # whether it keeps every value that the other case does not match


def exclusive_cases(
    schemas: list[Schema], logic: SchemaLogic, budget: WorkBudget
) -> ExclusiveCases:
    if _are_apart([logic.values(schema) for schema in schemas]):
        return ExclusiveCases(schemas, None, set())
    cases = [_Case(schema, logic) for schema in schemas]
    tag = _find_tag([case.schema for case in cases if "object" in case.types], logic)
    narrowed: list[Schema] = []
    overnarrowed = set()
    for index, case in enumerate(cases):
        shared_types = case.types
        if tag is not None:  # the rewriter makes an untyped case with a tag an object
            shared_types = frozenset() if case.is_untyped else case.types - {"object"}
        exclusions = []
        for other in cases if shared_types else ():
            budget.spend(1)
            if (
                other is not case
                and shared_types & other.types
                and not _are_apart([case.values, other.values])
            ):
                budget.spend(10)
                exclusion = _exclusion(case, other, logic)
                exclusions.append(exclusion.schema)
                if not exclusion.is_whole:
                    overnarrowed.add(index)
        narrowed.append({"allOf": [case.schema, *exclusions]} if exclusions else case.schema)
    return ExclusiveCases(narrowed, tag, overnarrowed)


def _has_uniform_items(limits: dict[str, Any]) -> bool:
    return isinstance(limits.get("items"), dict | bool) and "prefixItems" not in limits


def _has_only_integers(limits: dict[str, Any]) -> bool:
    values = listed_values(limits)
    return (
        limits.get("type") == "integer"
        if values is None
        else all(isinstance(value, int) for value in values)
    )


def _are_apart(sets: list[Possible]) -> bool:
    known = [each for each in sets if each is not None]
    return len(known) == len(sets) and len(frozenset().union(*known)) == sum(map(len, known))


def _find_tag(schemas: list[Schema], logic: SchemaLogic) -> str | None:
    """A property whose value is different in each. pydantic leaves it out of `required` if it has a default."""
    if not schemas:
        return None
    parts = logic.parts(schemas[0], ("allOf", "anyOf", "oneOf"))
    for name in dict.fromkeys(name for part in parts for name in part.get("properties", ())):
        if logic.property_values(schemas[0], name) is None:
            continue
        if _are_apart([logic.property_values(schema, name) for schema in schemas]):
            return name
    return None


def _exclusion(case: _Case, other: _Case, logic: SchemaLogic) -> _Exclusion:
    """What keeps `case` from matching `other`. Full negations multiply, so simpler differences are tried first."""
    if case.types == {"object"} and any(set(case.required) - keys for keys in other.closed_to):
        return _Exclusion(True, is_whole=True)
    if case.listed is not None and all(
        lacks_a_format(value, other.formats) for value in case.listed
    ):
        return _Exclusion(True, is_whole=True)
    if case.is_untyped or case.types == {"object"}:
        for name in other.required:
            if name not in case.declared and name not in case.required:
                return _Exclusion(absent(name), is_whole=False)
    if case.types == {"string"} and are_formats_apart(case.formats, other.formats):
        return _Exclusion(True, is_whole=True)
    ways = [logic.negation(other.schema)]
    if are_formats_apart(case.formats, other.formats):
        ways.append({"type": "string"})
    if "array" in case.types & other.types and other.items["allOf"]:
        ways.append(
            _with_other_first_item(_Case(case.items, logic), _Case(other.items, logic), logic)
        )
    ways = [way for way in ways if (types := logic.types(way)) is None or types & case.types]
    return _Exclusion(
        {"anyOf": ways}, logic.is_negation_whole(other.schema, case.has_only_integers)
    )


def _with_other_first_item(item: _Case, other: _Case, logic: SchemaLogic) -> Schema:
    """An array whose first item is no item of the other case. The empty array fits both cases."""
    shared_types = item.types & other.types
    if are_formats_apart(item.formats, other.formats):
        shared_types -= {"string"}
    if not shared_types or _are_apart([item.values, other.values]):
        return {"type": "array", "minItems": 1}
    return {"type": "array", "minItems": 1, "prefixItems": [logic.negation(other.schema)]}
