"""Turns a `oneOf` into an `anyOf`, by narrowing each case until it fits no other."""

from typing import NamedTuple

from orchestrator.requests.schema_errors import WorkBudget
from orchestrator.requests.schema_logic import TYPES, Possible, Schema, SchemaLogic, absent

_EVERY_TYPE = frozenset(TYPES)


class ExclusiveCases(NamedTuple):
    cases: list[Schema]
    tag: str | None  # the property that tells the objects apart, and that each must therefore have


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


def exclusive_cases(schemas: list[Schema], logic: SchemaLogic, budget: WorkBudget) -> ExclusiveCases:
    if _are_apart([logic.values(schema) for schema in schemas]):
        return ExclusiveCases(schemas, None)
    cases = [_Case(schema, logic) for schema in schemas]
    tag = _find_tag([case.schema for case in cases if "object" in case.types], logic)
    narrowed: list[Schema] = []
    for case in cases:
        shared_types = case.types
        if tag is not None:  # the rewriter makes an untyped case with a tag an object
            shared_types = frozenset() if case.is_untyped else case.types - {"object"}
        exclusions = []
        for other in cases if shared_types else ():
            budget.spend(1)
            if other is not case and shared_types & other.types and not _are_apart([case.values, other.values]):
                budget.spend(10)
                exclusions.append(_exclusion(case, other, logic))
        narrowed.append({"allOf": [case.schema, *exclusions]} if exclusions else case.schema)
    return ExclusiveCases(narrowed, tag)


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


def _exclusion(case: _Case, other: _Case, logic: SchemaLogic) -> Schema:
    """What keeps `case` from matching `other`. Full negations multiply, so a missing property is tried first."""
    if case.is_untyped or case.types == {"object"}:
        for name in other.required:
            if name not in case.declared and name not in case.required:
                return absent(name)
    negation = logic.negation(other.schema)
    types = logic.types(negation)
    return negation if types is None or types & case.types else False
