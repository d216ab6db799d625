"""Turns a `oneOf` into an `anyOf`, by narrowing each case until it fits no other."""

from typing import Any, NamedTuple

from orchestrator.inputs.structured_outputs.schema_errors import WorkBudget
from orchestrator.inputs.structured_outputs.schema_formats import (
    are_formats_disjoint,
    lacks_a_format,
)
from orchestrator.inputs.structured_outputs.schema_logic import (
    TYPES,
    PossibleSet,
    Schema,
    SchemaLogic,
    is_closed,
    listed_values,
    without_property,
)

_EVERY_TYPE = frozenset(TYPES)


class ExclusiveCases(NamedTuple):
    """The cases of a `oneOf`, narrowed so that no value matches two of them."""

    cases: list[Schema]
    tag: str | None  # the property that tells the objects apart, and that each must therefore have
    overnarrowed: set[int]  # the cases that may have lost values which they alone match


class _Case:
    """What is known of the values that one case matches."""

    def __init__(self, schema: Schema, logic: SchemaLogic) -> None:
        self.schema = schema
        types = logic.possible_types(schema)
        self.is_untyped = types is None
        self.types = _EVERY_TYPE if types is None else types
        self.values = logic.possible_values(schema)
        parts = list(logic.iter_parts(schema))
        self.required = [name for part in parts for name in part.get("required", ())]
        self.declared = {name for part in parts for name in part.get("properties", ())}
        # Each closed part allows only the keys in its set.
        self.closed_key_sets = [
            set(part.get("properties", ())) for part in parts if is_closed(part)
        ]
        value_lists = (listed_values(part) for part in parts)
        self.listed = next((values for values in value_lists if values is not None), None)
        self.formats = [part["format"] for part in parts if "format" in part]
        self.items = {"allOf": [part["items"] for part in parts if _has_uniform_items(part)]}
        self.has_only_integers = any(map(_has_only_integers, parts))


class _Exclusion(NamedTuple):
    """A schema that, applied beside one case, keeps it from matching another."""

    schema: Schema
    is_exact: bool  # whether it keeps every value that the other case does not match


def make_cases_exclusive(
    schemas: list[Schema], logic: SchemaLogic, budget: WorkBudget
) -> ExclusiveCases:
    """Narrows the cases of a `oneOf` until an `anyOf` of them allows no value that fits two."""
    if _are_disjoint([logic.possible_values(schema) for schema in schemas]):
        return ExclusiveCases(schemas, tag=None, overnarrowed=set())
    cases = [_Case(schema, logic) for schema in schemas]
    tag = _find_tag([case.schema for case in cases if "object" in case.types], logic)
    narrowed: list[Schema] = []
    overnarrowed = set()
    for index, case in enumerate(cases):
        shared_types = case.types
        if tag is not None:  # the rewriter makes an untyped case with a tag an object
            shared_types = frozenset() if case.is_untyped else case.types - {"object"}
        exclusions = []
        others = cases if shared_types else []
        for other in others:
            budget.spend(1)
            if other is case or not shared_types & other.types:
                continue
            if _are_disjoint([case.values, other.values]):
                continue
            budget.spend(10)
            exclusion = _build_exclusion(case, other, logic)
            exclusions.append(exclusion.schema)
            if not exclusion.is_exact:
                overnarrowed.add(index)
        narrowed.append({"allOf": [case.schema, *exclusions]} if exclusions else case.schema)
    return ExclusiveCases(narrowed, tag, overnarrowed)


def _has_uniform_items(limits: dict[str, Any]) -> bool:
    return isinstance(limits.get("items"), dict | bool) and "prefixItems" not in limits


def _has_only_integers(limits: dict[str, Any]) -> bool:
    values = listed_values(limits)
    if values is None:
        return limits.get("type") == "integer"
    return all(isinstance(value, int) for value in values)


def _are_disjoint(sets: list[PossibleSet]) -> bool:
    """Returns whether all of the sets are known, and no two of them share a member."""
    known = [values for values in sets if values is not None]
    return len(known) == len(sets) and len(frozenset().union(*known)) == sum(map(len, known))


def _find_tag(schemas: list[Schema], logic: SchemaLogic) -> str | None:
    """Finds a discriminator: a property whose value is different in each of the schemas.

    It need not be in `required`, where pydantic leaves it out if it has a default.
    """
    if not schemas:
        return None
    parts = logic.iter_parts(schemas[0], ("allOf", "anyOf", "oneOf"))
    for name in dict.fromkeys(name for part in parts for name in part.get("properties", ())):
        if logic.possible_property_values(schemas[0], name) is None:
            continue
        if _are_disjoint([logic.possible_property_values(schema, name) for schema in schemas]):
            return name
    return None


def _build_exclusion(case: _Case, other: _Case, logic: SchemaLogic) -> _Exclusion:
    """Builds the schema that keeps `case` from matching `other`.

    Full negations multiply a schema's size, so simpler differences are tried first.
    """
    if case.types == {"object"} and any(
        set(case.required) - keys for keys in other.closed_key_sets
    ):
        return _Exclusion(schema=True, is_exact=True)
    if case.listed is not None and all(
        lacks_a_format(value, other.formats) for value in case.listed
    ):
        return _Exclusion(schema=True, is_exact=True)
    if case.is_untyped or case.types == {"object"}:
        for name in other.required:
            if name not in case.declared and name not in case.required:
                return _Exclusion(without_property(name), is_exact=False)
    if case.types == {"string"} and are_formats_disjoint(case.formats, other.formats):
        return _Exclusion(schema=True, is_exact=True)
    ways = [logic.negate(other.schema)]
    if are_formats_disjoint(case.formats, other.formats):
        ways.append({"type": "string"})
    if "array" in case.types & other.types and other.items["allOf"]:
        item = _Case(case.items, logic)
        other_item = _Case(other.items, logic)
        ways.append(_with_other_first_item(item, other_item, logic))
    possible_ways = []
    for way in ways:
        types = logic.possible_types(way)
        if types is None or types & case.types:
            possible_ways.append(way)
    is_exact = logic.is_negation_exact(other.schema, case.has_only_integers)
    return _Exclusion({"anyOf": possible_ways}, is_exact)


def _with_other_first_item(item: _Case, other: _Case, logic: SchemaLogic) -> Schema:
    """Builds the schema of an array whose first item does not fit `other`.

    The array may not be empty, since an empty one fits both cases.
    """
    shared_types = item.types & other.types
    if are_formats_disjoint(item.formats, other.formats):
        shared_types -= {"string"}
    if not shared_types or _are_disjoint([item.values, other.values]):
        return {"type": "array", "minItems": 1}
    return {"type": "array", "minItems": 1, "prefixItems": [logic.negate(other.schema)]}
