"""Reasons about the parts of one JSON schema: where a `$ref` leads, what a part can match, and what it cannot."""

import math
import re
from collections.abc import Callable, Hashable, Iterator
from itertools import pairwise
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from model_engine.structured_outputs.unique_items import comparable
from orchestrator.inputs.structured_outputs.schema_errors import SchemaError, WorkBudget

Schema = dict[str, Any] | bool
Possible = frozenset[Hashable] | None  # at least all that can occur, or None if that is not known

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

# The keywords of which `negation` can ask for only some ways of failing, or none.
_PARTLY_NEGATED = frozenset(
    {
        "multipleOf",
        "format",
        "contentSchema",
        "oneOf",
        "if",
        "dependencies",
        "dependentRequired",
        "dependentSchemas",
    }
    | {"items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "uniqueItems"}
    | {"additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames"}
)

_NUMBER = (int, float)
_SCHEMA = (dict, bool)
# The keywords that limit a value, and what each must be. Any other is an annotation.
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


def limits_of(schema: object) -> dict[str, Any]:
    """A schema's own keywords, checked, without annotations, and with those of drafts 3 and 4 in today's form."""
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
        # it is about the object that has this property
        elif isinstance(value, bool) and keyword == "required":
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
        for name, each in properties.items()
        if isinstance(each, dict) and each.get("required") is True
    ]
    if flagged:
        limits["required"] = list(dict.fromkeys([*limits.get("required", ()), *flagged]))
    if any(name != "integer" and name not in TYPES for name in type_names(limits)):
        raise SchemaError(f"`type` must be among integer, {', '.join(TYPES)}")
    return limits


def type_names(limits: dict[str, Any]) -> list[str]:
    names = limits.get("type", list(TYPES))
    return [names] if isinstance(names, str) else names


def listed_values(limits: dict[str, Any]) -> list[Any] | None:
    return [limits["const"]] if "const" in limits else limits.get("enum")


def is_closed(limits: dict[str, Any]) -> bool:
    """Whether an object may have no keys but its named properties."""
    return limits.get("additionalProperties") is False and "patternProperties" not in limits


def absent(name: str) -> Schema:
    return {"type": "object", "properties": {name: False}}


def one_of_strings(strings: list[str]) -> str:
    return rf"^(?:{'|'.join(map(re.escape, strings))})\Z" if strings else r"[^\s\S]"


def matching_none(patterns: list[str]) -> str:
    return "^" + "".join(f"(?!{_anywhere(pattern)})" for pattern in patterns)


def matching_all(patterns: list[str]) -> str:
    return (
        patterns[0]
        if len(patterns) == 1
        else "^" + "".join(f"(?={_anywhere(pattern)})" for pattern in patterns)
    )


def _anywhere(pattern: str) -> str:
    return rf"[\s\S]*(?:{pattern})"


class SchemaLogic:
    def __init__(self, root: dict[str, Any], budget: WorkBudget) -> None:
        self._budget = budget
        self._named: dict[str, Any] = {"": root}  # by the URI that `$id` or `$anchor` gives
        # for each part with a `$ref`, by its id(), the URI that it is relative to
        self._bases: dict[int, str] = {}
        self._entered: set[int] = set()  # the targets that the present question has come through
        # in which an `$id` beside a `$ref` means nothing
        self._is_old_draft = "/draft-0" in str(root.get("$schema"))
        self._index(root, "")

    def target_of(self, schema: Any) -> Schema:
        """What the `$ref` of a part leads to."""
        reference = schema["$ref"]
        self._budget.spend(4)
        uri = _joined(self._bases.get(id(schema), ""), reference)
        document, _, fragment = uri.partition("#")
        try:
            if fragment and not fragment.startswith("/"):
                return self._named[uri]
            target = self._named[document]
            for step in unquote(fragment).split("/")[1:]:
                target = target[
                    int(step)
                    if isinstance(target, list)
                    else step.replace("~1", "/").replace("~0", "~")
                ]
        except (LookupError, TypeError, ValueError):
            raise SchemaError(
                f"`$ref` {reference!r} is not in the schema, and nothing is fetched"
            ) from None
        return target

    def types(self, schema: Schema) -> Possible:
        """An integer counts as a number."""
        return self._possible(schema, _own_types)

    def values(self, schema: Schema) -> Possible:
        return self._possible(schema, _own_values)

    def few_values(self, schema: Schema, limit: int) -> Possible:
        """Like `values`, but it also spells out null, booleans, and ranges of up to `limit` integers."""
        return self._possible(schema, lambda limits: self._own_few_values(limits, limit))

    def property_values(self, schema: Schema, name: str) -> Possible:
        return self._possible(
            schema, lambda limits: self.values(limits.get("properties", {}).get(name, True))
        )

    def parts(
        self, schema: Schema, keywords: tuple[str, ...] = ("allOf",)
    ) -> Iterator[dict[str, Any]]:
        """The limits of a schema, and of all that it includes through `$ref` and these keywords."""
        pending = [schema]
        seen = set()
        while pending:
            part = pending.pop()
            if id(part) in seen:
                continue
            seen.add(id(part))
            limits = self._limits(part)
            yield limits
            pending += [each for keyword in keywords for each in limits.get(keyword, ())]
            if "$ref" in limits:
                pending.append(self.target_of(part))

    def negation(self, schema: Schema) -> Schema:
        """A schema for values that fail this one. It leaves out the ways of failing that no keyword can ask for."""
        limits = self._limits(schema)
        ways = [
            way
            for keyword in limits
            for way in self._ways_to_fail(schema, limits, keyword)
            if way is not False
        ]
        return {"anyOf": ways} if ways else False

    def is_negation_whole(self, schema: Schema, among_integers: bool = False) -> bool:
        """Whether `negation` is sure to leave out no value, or no integer if only those matter."""
        limits = self._limits(schema)
        types = type_names(limits)
        if limits.keys() & _PARTLY_NEGATED or (
            "integer" in types and "number" not in types and not among_integers
        ):
            return False
        if any(isinstance(value, list | dict) for value in listed_values(limits) or ()):
            return False
        if "$ref" in limits and not self._through_ref(
            schema, self.is_negation_whole, if_circular=False
        ):
            return False
        inner = [
            *limits.get("allOf", ()),
            *limits.get("anyOf", ()),
            *limits.get("properties", {}).values(),
        ]
        return all(map(self.is_negation_whole, inner))

    def _own_few_values(self, limits: dict[str, Any], limit: int) -> Possible:
        if listed_values(limits) is not None:
            return _own_values(limits)
        values: list[Any] = []
        for name in type_names(limits):
            if name == "null":
                values.append(None)
            elif name == "boolean":
                values += [False, True]
            elif name == "integer" and (integers := _integers_within(limits, limit)) is not None:
                self._budget.spend(len(integers))
                values += integers
            else:
                return None
        return frozenset(map(comparable, values))

    def _limits(self, schema: Schema) -> dict[str, Any]:
        limits = limits_of(schema)
        self._budget.spend(6 + len(limits.get("enum", ())) + len(limits.get("required", ())))
        self._budget.spend(len(limits.get("properties", ())) // 16)
        return limits

    def _index(self, part: Any, base: str, holds_names: bool = False) -> None:
        """The keys of an object that `holds_names` are the user's own, and not keywords."""
        if isinstance(part, list):
            for each in part:
                self._index(each, base)
        if not isinstance(part, dict):
            return
        identifier = part.get("$id", part.get("id"))
        if isinstance(identifier, str) and not (
            self._is_old_draft and "$ref" in part and part is not self._named[""]
        ):
            self._budget.spend(20)
            uri = _joined(base, identifier)
            self._named.setdefault(uri.removesuffix("#"), part)
            base = urldefrag(uri).url
        if isinstance(part.get("$anchor"), str):
            self._named[f"{base}#{part['$anchor']}"] = part
        if "$ref" in part:
            self._bases[id(part)] = base
        for key, each in part.items():
            if holds_names or key not in _DATA_KEYWORDS:
                self._index(
                    each, base, not holds_names and key in ("properties", "$defs", "definitions")
                )

    def _possible(self, schema: Schema, own: Callable[[dict[str, Any]], Possible]) -> Possible:
        limits = self._limits(schema)
        bounds = [own(limits), *(self._possible(each, own) for each in limits.get("allOf", ()))]
        for keyword in ("anyOf", "oneOf"):
            if keyword in limits:
                cases = [self._possible(each, own) for each in limits[keyword]]
                bounds.append(None if None in cases else frozenset().union(*filter(None, cases)))
        if "$ref" in limits:
            bounds.append(
                self._through_ref(
                    schema, lambda target: self._possible(target, own), if_circular=None
                )
            )
        known = [bound for bound in bounds if bound is not None]
        return frozenset.intersection(*known) if known else None

    def _through_ref(self, schema: Schema, ask: Callable[[Schema], Any], if_circular: Any) -> Any:
        target = self.target_of(schema)
        if id(target) in self._entered:
            return if_circular
        self._entered.add(id(target))
        answer = ask(target)
        self._entered.remove(id(target))
        return answer

    def _ways_to_fail(
        self, schema: Schema, limits: dict[str, Any], keyword: str
    ) -> Iterator[Schema]:
        value = limits[keyword]
        if keyword == "type":
            yield _other_types(_own_types({"type": value}) or frozenset())
        elif keyword in ("const", "enum"):
            yield from _other_values([value] if keyword == "const" else value)
        elif keyword == "required":
            yield from map(absent, value)
        elif keyword == "properties":
            for name, each in value.items():
                if (other := self.negation(each)) is not False:
                    yield {"type": "object", "properties": {name: other}, "required": [name]}
        elif keyword == "pattern":
            yield {"type": "string", "pattern": matching_none([value])}
        elif keyword in _OPPOSITE_BOUNDS:
            yield {"type": "number", _OPPOSITE_BOUNDS[keyword]: value}
        elif keyword.startswith("max") and keyword[3:] in _COUNTED_TYPES:
            yield {"type": _COUNTED_TYPES[keyword[3:]], f"min{keyword[3:]}": value + 1}
        elif keyword.startswith("min") and keyword[3:] in _COUNTED_TYPES and value:
            yield {"type": _COUNTED_TYPES[keyword[3:]], f"max{keyword[3:]}": value - 1}
        elif keyword == "not":
            yield value
        elif keyword == "allOf":
            yield from map(self.negation, value)
        elif keyword in ("anyOf", "oneOf"):
            yield {"allOf": [self.negation(each) for each in value]}
        elif keyword == "$ref":
            yield self._through_ref(schema, self.negation, if_circular=False)


def _joined(base: str, reference: str) -> str:
    if reference.startswith("#"):  # urljoin drops a base such as urn:example
        return base + reference
    try:
        return urljoin(base, reference)
    except ValueError:
        raise SchemaError(f"{reference!r} is not a URI") from None


def _type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "object")


def _own_types(limits: dict[str, Any]) -> Possible:
    if (values := listed_values(limits)) is not None:
        return frozenset(map(_type_of, values))
    if "type" in limits:
        return frozenset("number" if name == "integer" else name for name in type_names(limits))
    return None


def _own_values(limits: dict[str, Any]) -> Possible:
    values = listed_values(limits)
    return None if values is None else frozenset(map(comparable, values))


def _integers_within(limits: dict[str, Any], limit: int) -> range | None:
    """The integers that the bounds and a whole `multipleOf` allow, or None if there are more than `limit`."""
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
    integers = range(max(lows) + -max(lows) % step, min(highs) + 1, step)
    return None if integers[limit:] else integers


def _other_types(types: frozenset[Hashable]) -> Schema:
    others = [name for name in TYPES if name not in types]
    return {"type": others} if others else False


def _other_values(values: list[Any]) -> Iterator[Schema]:
    yield _other_types(frozenset(map(_type_of, values)))
    if strings := [value for value in values if isinstance(value, str)]:
        yield {"type": "string", "pattern": matching_none([one_of_strings(strings)])}
    booleans = {value for value in values if isinstance(value, bool)}
    if len(booleans) == 1:
        yield {"const": not booleans.pop()}
    if numbers := sorted(value for value in values if _type_of(value) == "number"):
        yield {"type": "number", "exclusiveMaximum": numbers[0]}
        yield {"type": "number", "exclusiveMinimum": numbers[-1]}
        for low, high in pairwise(numbers):
            yield {"type": "number", "exclusiveMinimum": low, "exclusiveMaximum": high}
