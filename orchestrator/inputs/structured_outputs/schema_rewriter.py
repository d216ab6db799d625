"""Rewrites a JSON schema into the part of JSON Schema that llguidance enforces.

It narrows: whatever fits the result fits the original, unless that contradicts itself, as with keys that must be
numbers or a time whose pattern has no zone. What no grammar can say, that the items of an array or the keys of an
object differ, is left as a mark for the worker's guide.
"""

import json
import math
import re
from typing import Any

from model_engine.structured_outputs.unique_items import DISTINCT_ITEMS, DISTINCT_KEYS
from orchestrator.inputs.structured_outputs.regex_lookaround import plain_pattern, plain_patterns
from orchestrator.inputs.structured_outputs.schema_content import content_pattern
from orchestrator.inputs.structured_outputs.schema_errors import (
    INDISTINCT_CASES,
    SchemaError,
    WorkBudget,
)
from orchestrator.inputs.structured_outputs.schema_formats import (
    MAX_LENGTHS,
    STANDARD_FORMATS,
    TIME_FORMATS,
    email_patterns,
    format_pattern,
    time_patterns,
)
from orchestrator.inputs.structured_outputs.schema_logic import (
    Schema,
    SchemaLogic,
    absent,
    is_closed,
    limits_of,
    listed_values,
    matching_all,
    matching_none,
    one_of_strings,
    type_names,
)
from orchestrator.inputs.structured_outputs.schema_numbers import MAX_EXACT_INTEGER, number_limits
from orchestrator.inputs.structured_outputs.schema_unions import exclusive_cases

MAX_ITEMS = 10_000  # where an array has a limit: llguidance makes a rule for each item up to it
_MAX_LENGTH = 1 << 30
_MAX_COUNTED_OPTIONAL = 64  # llguidance's rules for "at least one" grow with the square of this
_MAX_NUMBER_KEYS = 1000
_MAX_PLACE_CHARS = 300
_INTEGER_KEY = r"^(?:0|-?[1-9]\d{0,14})$"
_RANGES = {
    "minimum": "maximum",
    "minLength": "maxLength",
    "minItems": "maxItems",
    "minProperties": "maxProperties",
}
_APPLICATORS = (
    "$ref",
    "allOf",
    "anyOf",
    "oneOf",
    "not",
    "if",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
)
_NOT_NEGATABLE = {
    "multipleOf",
    "format",
    "items",
    "prefixItems",
    "contains",
    "uniqueItems",
    "propertyNames",
    "if",
}
# its patterns for a Decimal begin so, and some allow any text after the number
_PYDANTIC_DECIMAL = "^(?!^[-+.]*$)"
_CONTROL_ESCAPE = re.compile(r"\\u00[01]|\x7f")
_CONTROL = r"\\x\{(?:[0-7BEF]|1[0-9A-F]|7F)\}"
# alone, or a class of nothing else
_CONTROL_IN_PATTERN = re.compile(rf"(\[(?:{_CONTROL}-?)+\]|{_CONTROL})|\[[^\]]*\]")

Tags = frozenset[str]  # properties that must be present wherever they are declared


class SchemaRewriter:
    """Raises SchemaError. Each target of a `$ref` is rewritten once and stays a reference, so nothing multiplies."""

    def __init__(self, root: dict[str, Any]) -> None:
        self.has_distinct = False
        # whether it asks for a character that JSON can only write as \u00XX
        self.needs_control_escapes = False
        self._root = root
        self._budget = WorkBudget()
        self._logic = SchemaLogic(root, self._budget)
        self._definitions: dict[str, Schema] = {}
        self._names: dict[object, str] = {}  # of the definitions, by what each was made from
        self._pending: list[tuple[str, Schema, str, Tags]] = []
        self._patterns: dict[str, list[str]] = {}
        self._open_objects: list[dict[str, Any]] = []  # those with both named and other properties
        self._time_patterns: dict[tuple[str, str], list[str]] = {}  # by format and pattern
        self._probes: list[Schema] = []  # see _require_value

    def rewrite(self) -> dict[str, Any]:
        body = self._rewrite(self._root, "#")
        while self._pending:
            name, target, place, tags = self._pending.pop()
            self._definitions[name] = self._rewrite(target, place, tags)
        if body is False:
            raise SchemaError("no value fits it")
        # keys that match a pattern have one spelling, so none can pass for a named one
        if self.needs_control_escapes:
            for part in self._open_objects:
                part["allOf"] = [_keys_matching("")]
        # no array fits this, but llguidance compiles the definitions that it names
        if self._probes:
            unreachable = {
                "type": "array",
                "prefixItems": [*self._probes, False],
                "minItems": len(self._probes) + 1,
            }
            body = {"anyOf": [body, unreachable]}
        return {"allOf": [body], "$defs": self._definitions}

    def _rewrite(self, schema: Schema, place: str, tags: Tags = frozenset()) -> Schema:
        try:
            self._budget.spend(10)
            return self._conjunction(schema, place, tags)
        except SchemaError as error:
            error.place = error.place or place
            raise

    def _conjunction(self, schema: Schema, place: str, tags: Tags) -> Schema:
        limits = limits_of(schema)
        if not limits or limits.get("enum") == []:
            return not limits
        if limits.keys() & {"$dynamicRef", "$recursiveRef"}:
            raise SchemaError("`$dynamicRef` and `$recursiveRef` cannot be enforced; use `$ref`")
        if own_tags := sorted(tags.intersection(limits.get("properties", ()))):
            limits.setdefault("type", "object")
            limits["required"] = list(dict.fromkeys([*limits.get("required", ()), *own_tags]))
        own, *further = self._own_parts(limits, place)
        parts: list[Schema] = []
        union: Schema = True
        overnarrowed: list[Schema] = []
        # in the schema's order, which is the order of the answer's properties
        for keyword in limits:
            if keyword == "properties":
                parts.append(own)
            elif keyword == "oneOf":
                union, overnarrowed = self._one_of(limits[keyword], f"{place}/oneOf", tags)
                parts.append(union)
            elif keyword in _APPLICATORS:
                parts += self._applied_parts(schema, limits, keyword, place, tags)
        if "properties" not in limits and not self._is_implied(own, schema, limits):
            parts.insert(0, own)
        parts += further
        for case in overnarrowed:
            self._require_value(_all_of([case if part is union else part for part in parts]), place)
        return _all_of(parts)

    def _one_of(self, schemas: list[Schema], place: str, tags: Tags) -> tuple[Schema, list[Schema]]:
        """The union, and those of its cases that may have been narrowed to nothing although a value fits them alone."""
        cases, tag, overnarrowed = exclusive_cases(schemas, self._logic, self._budget)
        cases = self._each(cases, place, tags if tag is None else tags | {tag})
        union = _any_of(cases)
        if schemas and (union is False or any(cases[index] is False for index in overnarrowed)):
            raise SchemaError(INDISTINCT_CASES)
        return union, [cases[index] for index in sorted(overnarrowed)]

    def _require_value(self, case: Schema, place: str) -> None:
        """Has llguidance refuse the grammar if no value fits this case, which it would drop from a union in silence.

        It does refuse a definition that nothing fits, and names the property at fault. So that name is the message.
        """
        if case is False:  # the keywords beside the union leave it no value
            return
        self._budget.spend(len(json.dumps(case)) // 16)
        message = f"at {place[-_MAX_PLACE_CHARS:]}, {INDISTINCT_CASES}"
        name = f"probe{len(self._probes)}"
        self._definitions[name] = {
            "type": "object",
            "properties": {message: case},
            "required": [message],
        }
        self._probes.append({"$ref": f"#/$defs/{name}"})

    def _is_implied(self, own: Schema, schema: Schema, limits: dict[str, Any]) -> bool:
        """Whether `own` only repeats a type. llguidance refuses a recursive `$ref` that has anything beside it."""
        if own != {"type": "object"}:
            return False
        if "$ref" in limits:
            return self._logic.types(self._logic.target_of(schema)) == {"object"}
        applied = {
            keyword: value
            for keyword, value in limits.items()
            if keyword in ("allOf", "anyOf", "oneOf")
        }
        return bool(applied) and self._logic.types(applied) == {"object"}

    def _applied_parts(
        self, schema: Schema, limits: dict[str, Any], keyword: str, place: str, tags: Tags
    ) -> list[Schema]:
        value = limits[keyword]
        place = f"{place}/{keyword}"
        if keyword == "$ref":
            return [self._reference(self._logic.target_of(schema), value, tags)]
        if keyword == "allOf":
            return self._each(value, place, tags)
        if keyword == "anyOf":
            return [_any_of(self._each(value, place, tags))]
        if keyword == "not":
            return [self._rewrite(self._negation(value, keyword), place)]
        if keyword == "if":
            then = {"allOf": [value, limits.get("then", True)]}
            otherwise = {"allOf": [self._negation(value, keyword), limits.get("else", True)]}
            return [self._rewrite({"anyOf": [then, otherwise]}, place)]
        parts = []
        for name, needed in value.items():  # what an object with this property must also fit
            present = {
                "allOf": [
                    {"required": [name]},
                    {"required": needed} if isinstance(needed, list) else needed,
                ]
            }
            parts.append(self._rewrite({"anyOf": [absent(name), present]}, place))
        return parts

    def _each(self, schemas: list[Schema], place: str, tags: Tags = frozenset()) -> list[Schema]:
        return [
            self._rewrite(schema, f"{place}/{index}", tags) for index, schema in enumerate(schemas)
        ]

    def _negation(self, schema: Schema, keyword: str) -> Schema:
        for part in self._logic.parts(schema, ("allOf", "anyOf", "oneOf")):
            for inner in sorted(part.keys() & _NOT_NEGATABLE):
                raise SchemaError(
                    f"`{inner}` cannot be enforced inside `{keyword}`; say what is allowed instead"
                )
        return self._logic.negation(schema)

    def _reference(self, target: Schema, place: str, tags: Tags) -> Schema:
        if target is False or (isinstance(target, dict) and target.get("not") in ({}, True)):
            # llguidance refuses a definition that nothing fits, even that of an optional property
            return False
        source = (id(target), tags)
        if source not in self._names:
            self._names[source] = str(len(self._names))
            self._pending.append((self._names[source], target, place, tags))
        return {"$ref": f"#/$defs/{self._names[source]}"}

    def _own_parts(self, limits: dict[str, Any], place: str) -> list[Schema]:
        """For the keywords that are about the value itself. All but the first are for what one schema cannot hold."""
        own = {
            keyword: value
            for keyword, value in limits.items()
            if keyword in ("type", "const", "enum")
        }
        self._check_values(listed_values(limits) or [])
        types = type_names(limits)
        further: list[Schema] = []
        if "number" in types or "integer" in types:
            own |= number_limits(limits, is_integer="number" not in types)
        if "string" in types:
            further += self._add_string_limits(own, limits)
        if "array" in types:
            further += self._add_array_limits(own, limits, place)
        if "object" in types:
            further += self._add_object_limits(own, limits, place)
        if len(types) == 1 and any(
            own.get(low, -math.inf) > own.get(high, math.inf) for low, high in _RANGES.items()
        ):
            return [False]
        if "pattern" in own and types == ["string"]:
            return [self._shared(own), *further]
        return [own, *further]

    def _shared(self, schema: dict[str, Any]) -> Schema:
        """A reference to the one copy of a string's schema, since a format's regex is long."""
        source = json.dumps(schema)
        if source not in self._names:
            self._names[source] = str(len(self._names))
            self._definitions[self._names[source]] = schema
            self._budget.spend(len(source) // 4)
            return schema
        return {"$ref": f"#/$defs/{self._names[source]}"}

    def _check_values(self, values: list[Any]) -> None:
        if not values:
            return
        text = json.dumps(values, ensure_ascii=False)
        self._budget.spend(len(text) // 16)
        self.needs_control_escapes |= bool(_CONTROL_ESCAPE.search(text))
        json.loads(text, parse_int=_check_integer)

    def _add_string_limits(self, own: dict[str, Any], limits: dict[str, Any]) -> list[Schema]:
        if "minLength" in limits:
            own["minLength"] = limits["minLength"]
        max_length = limits.get("maxLength", _MAX_LENGTH)
        # counting a format's characters beside a pattern would be too complex
        if "pattern" not in limits:
            max_length = min(max_length, MAX_LENGTHS.get(limits.get("format", ""), _MAX_LENGTH))
        if max_length < _MAX_LENGTH:
            own["maxLength"] = max_length
        originals = self._patterns_of(limits)
        if "contentSchema" in limits:
            originals.append(content_pattern(limits["contentSchema"], self._logic, self._budget))
        patterns = [plain for pattern in originals for plain in self._plain_patterns(pattern)]
        if patterns:
            own["pattern"] = patterns.pop()
        if own.get("type") != "string":
            self._budget.spend(len(own.get("pattern", "")) // 4)
        self._budget.spend(sum(map(len, patterns)) // 4)
        return [{"pattern": pattern} for pattern in patterns]

    def _patterns_of(self, limits: dict[str, Any]) -> list[str]:
        """The regexes of a string's `pattern` and `format`."""
        patterns = [limits["pattern"]] if "pattern" in limits else []
        name = limits.get("format")
        if patterns and name in TIME_FORMATS:
            source = (name, patterns[0])
            if source not in self._time_patterns:
                self._time_patterns[source] = time_patterns(name, patterns[0], self._budget)
            return patterns + self._time_patterns[source]
        if patterns and name == "email":
            return email_patterns(patterns[0], "maxLength" in limits)
        if patterns and patterns[0].startswith(_PYDANTIC_DECIMAL):
            name = "decimal"
        elif name is None or (
            limits.keys() & {"pattern", "allOf"} and name not in STANDARD_FORMATS
        ):
            return patterns
        if pattern := format_pattern(name, limits.get("maxLength")):
            return [*patterns, pattern]
        # such as `double`, which is not about strings
        if "type" not in limits or listed_values(limits) is not None:
            return patterns
        raise SchemaError(f"the format {name!r} is unknown; give a `pattern` for it, or remove it")

    def _plain_patterns(self, pattern: str) -> list[str]:
        if pattern not in self._patterns:
            self._patterns[pattern] = plain_patterns(pattern, self._budget)
            self.needs_control_escapes |= any(
                _CONTROL_IN_PATTERN.findall("".join(self._patterns[pattern]))
            )
        return self._patterns[pattern]

    def _add_array_limits(
        self, own: dict[str, Any], limits: dict[str, Any], place: str
    ) -> list[Schema]:
        first = "prefixItems"
        rest = "items"
        if isinstance(limits.get("items"), list):  # a tuple before draft 2020-12
            first = "items"
            rest = "additionalItems"
        rest = _or_unevaluated(limits, rest, "unevaluatedItems")
        if first in limits:
            own["prefixItems"] = self._each(limits[first], f"{place}/{first}")
        if rest in limits:
            own["items"] = self._rewrite(limits[rest], f"{place}/{rest}")
        if max(limits.get("minItems", 0), limits.get("minContains", 0)) > MAX_ITEMS:
            raise SchemaError(f"an array can be made to have at most {MAX_ITEMS} items")
        if "minItems" in limits:
            own["minItems"] = limits["minItems"]
        if "maxItems" in limits:
            own["maxItems"] = min(limits["maxItems"], MAX_ITEMS)
        if limits.get("uniqueItems"):
            own[DISTINCT_ITEMS] = True
            self.has_distinct = True
            if "prefixItems" not in own:
                self._check_enough(limits.get(rest, True), limits.get("minItems", 0), "minItems")
        if "contains" not in limits:
            return []
        count = limits.get("minContains", 1)
        self._budget.spend(count)
        leading = {"prefixItems": [limits["contains"]] * count, "minItems": count}
        if "maxContains" in limits:
            leading["items"] = {"not": limits["contains"]}
            if limits["maxContains"] < count:
                raise SchemaError("`maxContains` is less than `minContains`, which is 1 by default")
        return [self._rewrite(leading, f"{place}/contains")]

    def _check_enough(self, schema: Schema, count: int, keyword: str) -> None:
        """Refuses a schema that allows fewer than `count` values, when so many different ones are needed."""
        values = self._logic.few_values(schema, count) if count > 1 else None
        if values is not None and len(values) < count:
            raise SchemaError(
                f"`{keyword}` is {count}, but there are only {len(values)} different values to choose"
            )

    def _add_object_limits(
        self, own: dict[str, Any], limits: dict[str, Any], place: str
    ) -> list[Schema]:
        if "propertyNames" in limits:
            limits = limits | {"propertyNames": self._as_strings(limits["propertyNames"])}
        rest = _or_unevaluated(limits, "additionalProperties", "unevaluatedProperties")
        if "properties" in limits:
            own["properties"] = {
                name: self._rewrite(each, f"{place}/properties/{name}")
                for name, each in limits["properties"].items()
            }
        if rest in limits:
            own["additionalProperties"] = self._rewrite(limits[rest], f"{place}/{rest}")
        own |= {
            key: limits[key]
            for key in ("required", "minProperties", "maxProperties")
            if key in limits
        }
        for name in own.get("required", ()):
            if own.get("properties", {}).get(name) is False and place == "#":
                raise SchemaError(f"no value fits the required property {name!r}")
        further = self._add_key_limits(own, limits, place)
        if "minProperties" in own or "maxProperties" in own:
            _fit_property_counts(own)
        # a key that is written twice counts once
        if own.get("minProperties", 0) > 1 and not is_closed(own):
            self._check_enough(
                limits.get("propertyNames", True), own["minProperties"], "minProperties"
            )
            own[DISTINCT_KEYS] = True
        self.has_distinct |= DISTINCT_KEYS in own
        if own.get("properties") and own.get("additionalProperties") is not False and not further:
            self._open_objects.append(own)
        return further

    def _add_key_limits(
        self, own: dict[str, Any], limits: dict[str, Any], place: str
    ) -> list[Schema]:
        """For `patternProperties` and `propertyNames`."""
        names = limits.get("propertyNames", True)
        name_patterns = self._name_patterns(names)
        if limits.get("patternProperties"):
            self._add_pattern_properties(own, limits, name_patterns, place)
            return []
        if not name_patterns:
            return []
        listed = self._listed_names(names)
        if listed == [] and own.get("minProperties"):
            raise SchemaError(
                "`minProperties` asks for a key, but `propertyNames` allows no string; list strings there"
            )
        if listed is not None and not own.keys() & {"minProperties", "maxProperties"}:
            declared = own.get("properties", {})
            other = self._reference(
                limits.get("additionalProperties", True), f"{place}/additionalProperties", Tags()
            )
            if "unevaluatedProperties" not in limits:
                self._budget.spend(len(listed))
                own["properties"] = {name: declared.get(name, other) for name in listed}
                own["additionalProperties"] = False
                return []
        if self._logic.values(names) is not None:
            own[DISTINCT_KEYS] = True
        pattern = plain_pattern(matching_all(name_patterns), self._budget)
        return [_keys_matching(pattern)]

    def _add_pattern_properties(
        self, own: dict[str, Any], limits: dict[str, Any], name_patterns: list[str], place: str
    ) -> None:
        """Other keys need an `additionalProperties` that asks for them, since pydantic bans them without one."""
        other = own.get("additionalProperties", True)
        if other is not False:
            for name in own.get("required", ()):
                own.setdefault("properties", {}).setdefault(name, other)
        declared = list(own.get("properties", ()))
        if declared and name_patterns:
            raise SchemaError(
                "`propertyNames` cannot be enforced beside both named and pattern properties; remove it"
            )
        schemas = {
            pattern: self._rewrite(each, f"{place}/patternProperties/{pattern}")
            for pattern, each in limits["patternProperties"].items()
        }
        if own.get("additionalProperties", False) is not False:
            schemas[matching_none([*schemas, one_of_strings(declared)])] = other
        own["additionalProperties"] = False
        own["patternProperties"] = {
            plain_pattern(matching_all([pattern, *name_patterns]), self._budget): each
            for pattern, each in schemas.items()
        }

    def _as_strings(self, names: Schema) -> Schema:
        """A `propertyNames` that allows only numbers means their spellings: pydantic and zod read "1" as the key 1."""
        if self._logic.types(names) != {"number"}:
            return names
        values = self._logic.few_values(names, _MAX_NUMBER_KEYS)
        if values is not None:
            numbers = sorted(value for value in values if isinstance(value, int | float))
            return {"enum": [json.dumps(number) for number in numbers]}
        for part in self._logic.parts(names):
            is_bounded = (
                part.get("minimum", -math.inf) > -1e15 or part.get("maximum", math.inf) < 1e15
            )
            if is_bounded or part.keys() - {"$ref", "allOf", "type", "minimum", "maximum"}:
                raise SchemaError(
                    "keys are strings, so `propertyNames` cannot limit them as numbers; give a `pattern`"
                )
        return {"pattern": _INTEGER_KEY}

    def _listed_names(self, names: Schema) -> list[str] | None:
        """The keys that a `propertyNames` allows, if all that it does is to list them."""
        parts = list(self._logic.parts(names))
        lists = [values for part in parts if (values := listed_values(part)) is not None]
        if len(lists) != 1 or any(
            part.keys() - {"$ref", "allOf", "type", "enum", "const"} for part in parts
        ):
            return None
        if not all("string" in type_names(part) for part in parts):
            return []
        self._check_values(lists[0])
        return [name for name in lists[0] if isinstance(name, str)]

    def _name_patterns(self, names: Schema) -> list[str]:
        """Regexes that a key must all match to fit a `propertyNames`."""
        patterns = []
        for part in self._logic.parts(names):
            for keyword in sorted(part.keys() & {"oneOf", "if"}):
                raise SchemaError(
                    f"`{keyword}` cannot be enforced inside `propertyNames`; use `anyOf` or a `pattern`"
                )
            if "string" not in type_names(part):
                return [one_of_strings([])]
            patterns += self._patterns_of(part)
            for values in (part.get("enum"), listed_values(part)):
                if values is not None:
                    patterns.append(
                        one_of_strings([name for name in values if isinstance(name, str)])
                    )
            if "minLength" in part or "maxLength" in part:
                patterns.append(
                    rf"^[\s\S]{{{part.get('minLength', 0)},{part.get('maxLength', '')}}}$"
                )
            if "anyOf" in part:
                cases = [self._name_patterns(case) for case in part["anyOf"]]
                if all(cases):
                    patterns.append(
                        "|".join(f"(?:{matching_all(case)})" for case in cases)
                        or one_of_strings([])
                    )
            if "not" in part:
                patterns += self._name_patterns(self._negation(part["not"], "not"))
        return list(dict.fromkeys(patterns))


def _all_of(parts: list[Schema]) -> Schema:
    parts = [part for part in parts if part is not True and part != {}]
    if any(part is False for part in parts):
        return False
    if len(parts) > 1:
        return {"allOf": parts}
    return parts[0] if parts else True


def _any_of(cases: list[Schema]) -> Schema:
    cases = [case for case in cases if case is not False]
    if len(cases) > 1:
        return {"anyOf": cases}
    return cases[0] if cases else False


def _keys_matching(pattern: str) -> Schema:
    return {"patternProperties": {pattern: True}, "additionalProperties": False}


def _check_integer(digits: str) -> None:
    if abs(int(digits)) > MAX_EXACT_INTEGER:
        raise SchemaError(
            f"{digits[:30]} has too many digits for `const` or `enum`; make it a string"
        )


def _or_unevaluated(limits: dict[str, Any], keyword: str, unevaluated: str) -> str:
    """The keyword that governs further items or properties. Where nothing is applied, the two mean the same."""
    if keyword in limits or limits.get(unevaluated, True) is True:
        return keyword
    if limits.keys() & set(_APPLICATORS):
        raise SchemaError(
            f"`{unevaluated}` cannot be enforced beside `$ref`, `allOf` and their like; use `{keyword}`"
        )
    return unevaluated


def _fit_property_counts(own: dict[str, Any]) -> None:
    """Narrows an object until llguidance can enforce its `minProperties` and `maxProperties`, or refuses it.

    llguidance counts freely if every named property is required. With optional ones, it can only ask for at least one
    or at most one of them, in a closed object.
    """
    required = set(own.get("required", ()))
    optional = [
        name
        for name, each in own.get("properties", {}).items()
        if name not in required and each is not False
    ]
    least = own.get("minProperties", 0) - len(required)  # of the optional properties
    if not optional or (least <= 0 and "maxProperties" not in own):
        return  # no optional property has to be counted

    # Allow no keys but the named ones, and those of `patternProperties`.
    for name in sorted(required):
        own["properties"].setdefault(name, own.get("additionalProperties", True))
    own["additionalProperties"] = False
    if is_closed(own) and own.get("maxProperties", math.inf) >= len(required) + len(optional):
        own.pop("maxProperties", None)  # there are too few names to exceed it

    if least == len(optional):  # writing them all meets the minimum, and leaves none optional
        own["required"] = [*sorted(required), *optional]
    elif least > 0 or "maxProperties" in own:
        _check_countable(own, least, len(required), len(optional))


def _check_countable(own: dict[str, Any], least: int, num_required: int, num_optional: int) -> None:
    """Refuses limits that ask for anything but at least one, or at most one, of the optional properties."""
    most = own.get("maxProperties", num_required + 1) - num_required
    if least > 1 or most != 1 or num_optional > _MAX_COUNTED_OPTIONAL or not is_closed(own):
        raise SchemaError(
            "`minProperties` and `maxProperties` can only ask for at least one or at most one of up to "
            f"{_MAX_COUNTED_OPTIONAL} optional properties; use `required`, or an `anyOf` of the allowed sets"
        )
