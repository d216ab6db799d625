"""Analyses one JSON schema: where a `$ref` leads, what a part can match, and what it cannot.

Here and in the other `schema_*` modules, a *part* is a schema or any subschema of it. Its *limits*
are its own validation keywords, as `parse_limits` returns them.
"""

import math
import re
from collections.abc import Callable, Hashable, Iterator
from itertools import pairwise
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from model_engine.structured_outputs.unique_items import comparison_key
from orchestrator.inputs.structured_outputs.schema_errors import SchemaError, WorkBudget

Schema = dict[str, Any] | bool
# This is a superset of the types or values that a schema allows, or None if none is known.
PossibleSet = frozenset[Hashable] | None

TYPES = ("null", "boolean", "number", "string", "array", "object")
_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
}
_OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
_COUNTED_TYPES = {"Length": "string", "Items": "array", "Properties": "object"}
_DATA_KEYWORDS = ("const", "enum", "default", "examples")

# For these keywords, `SchemaLogic.negate` can express only some of the ways to fail, or none.
_PARTLY_NEGATED = frozenset(
    {"multipleOf", "format", "contentSchema", "oneOf", "if"}
    | {"dependencies", "dependentRequired", "dependentSchemas"}
    | {"items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "uniqueItems"}
    | {"additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames"}
)

_NUMBER = (int, float)
_SCHEMA = (dict, bool)
# These keywords limit a value, and must have these Python types. Any other is an annotation.
KEYWORDS: dict[str, tuple[type, ...]] = {
    "type": (str, list),
    "const": (object,),
    "uniqueItems": (bool,),
    "items": (dict, bool, list),
    **dict.fromkeys(("$ref", "$dynamicRef", "$recursiveRef", "pattern", "format"), (str,)),
    **dict.fromkeys(("enum", "allOf", "anyOf", "oneOf", "required", "prefixItems"), (list,)),
    **dict.fromkeys(("properties", "patternProperties"), (dict,)),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), (dict,)),
    **dict.fromkeys(
        ("not", "if", "then", "else", "contains", "propertyNames", "contentSchema"), _SCHEMA
    ),
    **dict.fromkeys(
        ("additionalItems", "additionalProperties", "unevaluatedItems", "unevaluatedProperties"),
        _SCHEMA,
    ),
    **dict.fromkeys((*_OPPOSITE_BOUNDS, "multipleOf"), _NUMBER),
    **dict.fromkeys(
        (end + what for end in ("min", "max") for what in (*_COUNTED_TYPES, "Contains")), _NUMBER
    ),
}
_KIND_NAMES = {
    str: "a string",
    list: "an array",
    dict: "an object",
    bool: "true or false",
    int: "a number",
}


def parse_limits(schema: object) -> dict[str, Any]:
    """Validates and returns a schema's own validation keywords, without its annotations.

    The keywords of drafts 3 and 4 are converted to today's form.
    """
    if isinstance(schema, bool):
        return {} if schema else {"enum": []}
    if not isinstance(schema, dict):
        raise SchemaError("a schema must be an object, true or false")
    limits = {keyword: value for keyword, value in schema.items() if keyword in KEYWORDS}
    for keyword, value in list(limits.items()):
        kinds = KEYWORDS[keyword]
        if isinstance(value, bool) and keyword.startswith("exclusive"):
            inclusive = keyword.removeprefix("exclusive").lower()
            del limits[keyword]
            if value and isinstance(limits.get(inclusive), _NUMBER):
                limits[keyword] = limits[inclusive]
        elif isinstance(value, bool) and keyword == "required":
            # Draft 3's flag is about the enclosing object, whose `required` gets it below.
            del limits[keyword]
        elif not isinstance(value, kinds) or (kinds is _NUMBER and isinstance(value, bool)):
            raise SchemaError(f"`{keyword}` must be {_KIND_NAMES[kinds[0]]}")
        elif kinds is _NUMBER and keyword[3].isupper():  # minItems and its like
            limits[keyword] = int(limits[keyword])
            if limits[keyword] < 0 or limits[keyword] != value:
                raise SchemaError(f"`{keyword}` must be a whole number, 0 or more")
    if not all(isinstance(name, str) for name in limits.get("required", ())):
        raise SchemaError("`required` must be an array of names")
    properties = limits.get("properties", {})
    flagged = [
        name
        for name, subschema in properties.items()
        if isinstance(subschema, dict) and subschema.get("required") is True
    ]
    if flagged:
        limits["required"] = list(dict.fromkeys([*limits.get("required", ()), *flagged]))
    if any(name != "integer" and name not in TYPES for name in type_names(limits)):
        raise SchemaError(f"`type` must be among integer, {', '.join(TYPES)}")
    return limits


def type_names(limits: dict[str, Any]) -> list[str]:
    """Returns the names in `type` as a list, or every type if there is no `type`."""
    names = limits.get("type", list(TYPES))
    return [names] if isinstance(names, str) else names


def listed_values(limits: dict[str, Any]) -> list[Any] | None:
    """Returns the values in `const` or `enum`, or None if there is neither."""
    return [limits["const"]] if "const" in limits else limits.get("enum")


def is_closed(limits: dict[str, Any]) -> bool:
    """Returns whether an object may have no keys but its named properties."""
    return limits.get("additionalProperties") is False and "patternProperties" not in limits


def without_property(name: str) -> Schema:
    """Returns the schema of an object that lacks this property."""
    return {"type": "object", "properties": {name: False}}


def regex_for_any_of(strings: list[str]) -> str:
    """Returns a regex for exactly these strings. With none, it matches nothing."""
    return rf"^(?:{'|'.join(map(re.escape, strings))})\Z" if strings else r"[^\s\S]"


def regex_matching_none(patterns: list[str]) -> str:
    """Returns a regex for the strings in which none of the patterns is found."""
    return "^" + "".join(f"(?!{_anywhere(pattern)})" for pattern in patterns)


def regex_matching_all(patterns: list[str]) -> str:
    """Returns a regex for the strings in which all of the patterns are found."""
    if len(patterns) == 1:
        return patterns[0]
    return "^" + "".join(f"(?={_anywhere(pattern)})" for pattern in patterns)


def _anywhere(pattern: str) -> str:
    return rf"[\s\S]*(?:{pattern})"


class SchemaLogic:
    """An analyser for the parts of one root schema, which follows their `$ref`s.

    All of its work is charged to the budget.
    """

    def __init__(self, root: dict[str, Any], budget: WorkBudget) -> None:
        self._budget = budget
        self._parts_by_uri: dict[str, Any] = {"": root}  # as `$id` or `$anchor` names them
        # For each part with a `$ref`, by its id(), this is the URI that the `$ref` is relative to.
        self._bases: dict[int, str] = {}
        self._visiting: set[int] = set()  # the id() of each `$ref` target that is being examined
        # Up to draft 7, an `$id` beside a `$ref` means nothing.
        self._is_old_draft = "/draft-0" in str(root.get("$schema"))
        self._index(root, "")

    def resolve_ref(self, schema: Any) -> Schema:
        """Returns the part that a part's `$ref` points to."""
        reference = schema["$ref"]
        self._budget.spend(4)
        uri = _join_uri(self._bases.get(id(schema), ""), reference)
        document, _, fragment = uri.partition("#")
        try:
            if fragment and not fragment.startswith("/"):
                return self._parts_by_uri[uri]
            target = self._parts_by_uri[document]
            for step in unquote(fragment).split("/")[1:]:
                if isinstance(target, list):
                    target = target[int(step)]
                else:
                    target = target[step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise SchemaError(
                f"`$ref` {reference!r} is not in the schema, and nothing is fetched"
            ) from None
        return target

    def possible_types(self, schema: Schema) -> PossibleSet:
        """Returns the names of the types that a schema may allow. An integer counts as a number."""
        return self._collect_possible(schema, _own_types)

    def possible_values(self, schema: Schema) -> PossibleSet:
        """Returns the values that a schema may allow, if `const` or `enum` bounds them."""
        return self._collect_possible(schema, _own_values)

    def enumerate_values(self, schema: Schema, limit: int) -> PossibleSet:
        """Returns `possible_values`, but also lists null, booleans and up to `limit` integers."""
        return self._collect_possible(
            schema, lambda limits: self._enumerate_own_values(limits, limit)
        )

    def possible_property_values(self, schema: Schema, name: str) -> PossibleSet:
        """Returns the `possible_values` of one property of the objects that a schema allows."""
        return self._collect_possible(
            schema,
            lambda limits: self.possible_values(limits.get("properties", {}).get(name, True)),
        )

    def iter_parts(
        self, schema: Schema, keywords: tuple[str, ...] = ("allOf",)
    ) -> Iterator[dict[str, Any]]:
        """Yields the limits of a schema, and of all that it includes by `$ref` and `keywords`."""
        pending = [schema]
        seen = set()
        while pending:
            part = pending.pop()
            if id(part) in seen:
                continue
            seen.add(id(part))
            limits = self._parse_limits(part)
            yield limits
            pending += [inner for keyword in keywords for inner in limits.get(keyword, ())]
            if "$ref" in limits:
                pending.append(self.resolve_ref(part))

    def negate(self, schema: Schema) -> Schema:
        """Builds a schema for values that fail this one.

        It leaves out the ways of failing that no keyword can express.
        """
        limits = self._parse_limits(schema)
        ways = [
            way
            for keyword in limits
            for way in self._ways_to_fail(schema, limits, keyword)
            if way is not False
        ]
        return {"anyOf": ways} if ways else False

    def is_negation_exact(self, schema: Schema, among_integers: bool = False) -> bool:
        """Returns whether `negate` is sure to lose no value, or no integer if `among_integers`."""
        limits = self._parse_limits(schema)
        types = type_names(limits)
        if limits.keys() & _PARTLY_NEGATED:
            return False
        # No keyword asks for a number that is not an integer.
        if "integer" in types and "number" not in types and not among_integers:
            return False
        if any(isinstance(value, list | dict) for value in listed_values(limits) or ()):
            return False
        if "$ref" in limits and not self._through_ref(
            schema, self.is_negation_exact, if_circular=False
        ):
            return False
        inner = [
            *limits.get("allOf", ()),
            *limits.get("anyOf", ()),
            *limits.get("properties", {}).values(),
        ]
        return all(map(self.is_negation_exact, inner))

    def _enumerate_own_values(self, limits: dict[str, Any], limit: int) -> PossibleSet:
        if listed_values(limits) is not None:
            return _own_values(limits)
        values: list[Any] = []
        for name in type_names(limits):
            if name == "null":
                values.append(None)
            elif name == "boolean":
                values += [False, True]
            elif name == "integer":
                integers = _integers_within(limits, limit)
                if integers is None:
                    return None
                self._budget.spend(len(integers))
                values += integers
            else:
                return None
        return frozenset(map(comparison_key, values))

    def _parse_limits(self, schema: Schema) -> dict[str, Any]:
        limits = parse_limits(schema)
        self._budget.spend(6 + len(limits.get("enum", ())) + len(limits.get("required", ())))
        self._budget.spend(len(limits.get("properties", ())) // 16)
        return limits

    def _index(self, part: Any, base: str, holds_names: bool = False) -> None:
        """Records the `$id`s, `$anchor`s and `$ref` bases in a part and everything inside it.

        The keys of an object that `holds_names` are the caller's own names, and not keywords.
        """
        if isinstance(part, list):
            for item in part:
                self._index(item, base)
        if not isinstance(part, dict):
            return
        identifier = part.get("$id", part.get("id"))
        is_id_ignored = self._is_old_draft and "$ref" in part and part is not self._parts_by_uri[""]
        if isinstance(identifier, str) and not is_id_ignored:
            self._budget.spend(20)
            uri = _join_uri(base, identifier)
            self._parts_by_uri.setdefault(uri.removesuffix("#"), part)
            base = urldefrag(uri).url
        if isinstance(part.get("$anchor"), str):
            self._parts_by_uri[f"{base}#{part['$anchor']}"] = part
        if "$ref" in part:
            self._bases[id(part)] = base
        for key, value in part.items():
            if holds_names:
                self._index(value, base)
            elif key not in _DATA_KEYWORDS:
                self._index(value, base, holds_names=key in ("properties", "$defs", "definitions"))

    def _collect_possible(
        self, schema: Schema, own: Callable[[dict[str, Any]], PossibleSet]
    ) -> PossibleSet:
        """Combines what `own` says of each part's limits, across `allOf`, unions and `$ref`."""
        limits = self._parse_limits(schema)
        bounds = [own(limits)]
        bounds += [self._collect_possible(part, own) for part in limits.get("allOf", ())]
        for keyword in ("anyOf", "oneOf"):
            if keyword in limits:
                cases = [self._collect_possible(case, own) for case in limits[keyword]]
                bounds.append(None if None in cases else frozenset().union(*filter(None, cases)))
        if "$ref" in limits:
            bounds.append(
                self._through_ref(
                    schema, lambda target: self._collect_possible(target, own), if_circular=None
                )
            )
        known = [bound for bound in bounds if bound is not None]
        return frozenset.intersection(*known) if known else None

    def _through_ref(
        self, schema: Schema, examine: Callable[[Schema], Any], if_circular: Any
    ) -> Any:
        """Examines the target of a `$ref`, or returns `if_circular` if that is under way."""
        target = self.resolve_ref(schema)
        if id(target) in self._visiting:
            return if_circular
        self._visiting.add(id(target))
        result = examine(target)
        self._visiting.remove(id(target))
        return result

    def _ways_to_fail(
        self, schema: Schema, limits: dict[str, Any], keyword: str
    ) -> Iterator[Schema]:
        """Yields a schema for each way in which a value can fail one keyword."""
        value = limits[keyword]
        if keyword == "type":
            yield _other_types(_own_types({"type": value}) or frozenset())
        elif keyword in ("const", "enum"):
            yield from _other_values([value] if keyword == "const" else value)
        elif keyword == "required":
            yield from map(without_property, value)
        elif keyword == "properties":
            for name, subschema in value.items():
                other = self.negate(subschema)
                if other is not False:
                    yield {"type": "object", "properties": {name: other}, "required": [name]}
        elif keyword == "pattern":
            yield {"type": "string", "pattern": regex_matching_none([value])}
        elif keyword in _OPPOSITE_BOUNDS:
            yield {"type": "number", _OPPOSITE_BOUNDS[keyword]: value}
        elif keyword.startswith("max") and keyword[3:] in _COUNTED_TYPES:
            yield {"type": _COUNTED_TYPES[keyword[3:]], f"min{keyword[3:]}": value + 1}
        elif keyword.startswith("min") and keyword[3:] in _COUNTED_TYPES and value:
            yield {"type": _COUNTED_TYPES[keyword[3:]], f"max{keyword[3:]}": value - 1}
        elif keyword == "not":
            yield value
        elif keyword == "allOf":
            yield from map(self.negate, value)
        elif keyword in ("anyOf", "oneOf"):
            yield {"allOf": [self.negate(subschema) for subschema in value]}
        elif keyword == "$ref":
            yield self._through_ref(schema, self.negate, if_circular=False)


def _join_uri(base: str, reference: str) -> str:
    if reference.startswith("#"):  # urljoin drops a base such as urn:example
        return base + reference
    try:
        return urljoin(base, reference)
    except ValueError:
        raise SchemaError(f"{reference!r} is not a URI") from None


def _type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "object")


def _own_types(limits: dict[str, Any]) -> PossibleSet:
    values = listed_values(limits)
    if values is not None:
        return frozenset(map(_type_of, values))
    if "type" in limits:
        return frozenset("number" if name == "integer" else name for name in type_names(limits))
    return None


def _own_values(limits: dict[str, Any]) -> PossibleSet:
    values = listed_values(limits)
    return None if values is None else frozenset(map(comparison_key, values))


def _integers_within(limits: dict[str, Any], limit: int) -> range | None:
    """Returns the integers that the bounds and a whole `multipleOf` allow.

    Returns None if there are more than `limit` of them.
    """
    lows = [math.ceil(limits["minimum"])] if "minimum" in limits else []
    highs = [math.floor(limits["maximum"])] if "maximum" in limits else []
    if "exclusiveMinimum" in limits:
        lows.append(math.floor(limits["exclusiveMinimum"]) + 1)
    if "exclusiveMaximum" in limits:
        highs.append(math.ceil(limits["exclusiveMaximum"]) - 1)
    if not lows or not highs:
        return None
    step = limits.get("multipleOf", 1)
    step = int(step) if step >= 1 and step == int(step) else 1
    first = max(lows) + -max(lows) % step  # rounded up to a multiple of the step
    integers = range(first, min(highs) + 1, step)
    return None if integers[limit:] else integers


def _other_types(types: frozenset[Hashable]) -> Schema:
    others = [name for name in TYPES if name not in types]
    return {"type": others} if others else False


def _other_values(values: list[Any]) -> Iterator[Schema]:
    """Yields schemas for values that are not among these."""
    yield _other_types(frozenset(map(_type_of, values)))
    if strings := [value for value in values if isinstance(value, str)]:
        yield {"type": "string", "pattern": regex_matching_none([regex_for_any_of(strings)])}
    booleans = {value for value in values if isinstance(value, bool)}
    if len(booleans) == 1:
        yield {"const": not booleans.pop()}
    if numbers := sorted(value for value in values if _type_of(value) == "number"):
        yield {"type": "number", "exclusiveMaximum": numbers[0]}
        yield {"type": "number", "exclusiveMinimum": numbers[-1]}
        for low, high in pairwise(numbers):
            yield {"type": "number", "exclusiveMinimum": low, "exclusiveMaximum": high}
