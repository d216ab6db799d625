"""Rewrites a JSON schema into the subset of JSON Schema that llguidance enforces.

The rewrite narrows: whatever fits the result fits the original, unless the original contradicts
itself, as with keys that must be numbers or a time whose pattern has no zone. No grammar can say
that an array's items or an object's keys differ, so that is left as a mark in the result, which the
workers enforce (model_engine/structured_outputs/unique_items.py).

Throughout, `limits` is a part's original keywords, `own` is the rewritten form of those that apply
no other schema to the same value, and `pointer` is the part's JSON pointer, for errors.
"""

import json
import math
import re
from typing import Any, NamedTuple

from model_engine.structured_outputs.unique_items import DISTINCT_ITEMS, DISTINCT_KEYS
from orchestrator.inputs.structured_outputs.regex_lookaround import (
    to_plain_pattern,
    to_plain_patterns,
)
from orchestrator.inputs.structured_outputs.schema_content import build_content_pattern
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
    is_closed,
    listed_values,
    parse_limits,
    regex_for_any_of,
    regex_matching_all,
    regex_matching_none,
    type_names,
    without_property,
)
from orchestrator.inputs.structured_outputs.schema_numbers import (
    MAX_EXACT_INTEGER,
    narrow_number_limits,
)
from orchestrator.inputs.structured_outputs.schema_unions import make_cases_exclusive

# This caps `minItems` and `maxItems`, since llguidance makes a rule for each item up to them.
MAX_ITEMS = 10_000
_MAX_LENGTH = 1 << 30
_MAX_COUNTED_OPTIONAL = 64  # llguidance's rules for "at least one" grow with the square of this
_MAX_NUMBER_KEYS = 1000
_MAX_POINTER_CHARS = 300
_INTEGER_KEY = r"^(?:0|-?[1-9]\d{0,14})$"
_RANGES = {
    "minimum": "maximum",
    "minLength": "maxLength",
    "minItems": "maxItems",
    "minProperties": "maxProperties",
}
# These keywords apply other schemas to the same value.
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
# pydantic's patterns for a Decimal begin like this, and some allow any text after the number.
_PYDANTIC_DECIMAL = "^(?!^[-+.]*$)"
_CONTROL_ESCAPE = re.compile(r"\\u00[01]|\x7f")
_CONTROL = r"\\x\{(?:[0-7BEF]|1[0-9A-F]|7F)\}"
# The group captures a control character that stands alone, or a class of nothing else.
_CONTROL_IN_PATTERN = re.compile(rf"(\[(?:{_CONTROL}-?)+\]|{_CONTROL})|\[[^\]]*\]")

Tags = frozenset[str]  # discriminators: properties that are required wherever they are declared


class _PendingDefinition(NamedTuple):
    """The target of a `$ref`, which waits to be rewritten into `$defs`."""

    name: str
    target: Schema
    pointer: str
    tags: Tags


class SchemaRewriter:
    """The rewriter for one root schema. Call `rewrite` once, and then read the two flags.

    Each target of a `$ref` is rewritten once and stays a reference, so the result cannot explode in
    size.
    """

    def __init__(self, root: dict[str, Any]) -> None:
        self.has_distinct_marks = False  # whether the result has DISTINCT_ITEMS or DISTINCT_KEYS
        # This says whether the schema asks for a character that JSON can only write as \u00XX.
        self.needs_control_escapes = False
        self._root = root
        self._budget = WorkBudget()
        self._logic = SchemaLogic(root, self._budget)
        self._definitions: dict[str, Schema] = {}
        self._definition_names: dict[object, str] = {}  # by what each definition was made from
        self._pending: list[_PendingDefinition] = []
        self._plain_pattern_cache: dict[str, list[str]] = {}
        self._time_pattern_cache: dict[tuple[str, str], list[str]] = {}  # by format and pattern
        self._open_objects: list[dict[str, Any]] = []  # objects with both named and other keys
        self._probes: list[Schema] = []  # see `_require_value`

    def rewrite(self) -> dict[str, Any]:
        """Returns the rewritten schema. Raises SchemaError if the schema cannot be enforced."""
        body = self._rewrite(self._root, "#")
        while self._pending:
            name, target, pointer, tags = self._pending.pop()
            self._definitions[name] = self._rewrite(target, pointer, tags)
        if body is False:
            raise SchemaError("no value fits it")
        if self.needs_control_escapes:
            # Keys that match a pattern have one spelling, so none can pass for a named key.
            for part in self._open_objects:
                part["allOf"] = [_keys_matching("")]
        if self._probes:
            # No array fits this case, but it makes llguidance compile the probes' definitions.
            unreachable = {
                "type": "array",
                "prefixItems": [*self._probes, False],
                "minItems": len(self._probes) + 1,
            }
            body = {"anyOf": [body, unreachable]}
        return {"allOf": [body], "$defs": self._definitions}

    def _rewrite(self, schema: Schema, pointer: str, tags: Tags = frozenset()) -> Schema:
        """Rewrites one part, and records it as the location of any error that has none yet."""
        try:
            self._budget.spend(10)
            return self._rewrite_keywords(schema, pointer, tags)
        except SchemaError as error:
            error.pointer = error.pointer or pointer
            raise

    def _rewrite_keywords(self, schema: Schema, pointer: str, tags: Tags) -> Schema:
        """Rewrites a part as an `allOf` of its own keywords and each of its applicators."""
        limits = parse_limits(schema)
        if not limits:
            return True
        if limits.get("enum") == []:
            return False
        if limits.keys() & {"$dynamicRef", "$recursiveRef"}:
            raise SchemaError("`$dynamicRef` and `$recursiveRef` cannot be enforced; use `$ref`")
        if own_tags := sorted(tags.intersection(limits.get("properties", ()))):
            limits.setdefault("type", "object")
            limits["required"] = list(dict.fromkeys([*limits.get("required", ()), *own_tags]))
        own, *extra_parts = self._rewrite_own_keywords(limits, pointer)
        parts: list[Schema] = []
        union: Schema = True
        overnarrowed: list[Schema] = []
        # The parts keep the schema's order, which becomes the order of the output's properties.
        for keyword in limits:
            if keyword == "properties":
                parts.append(own)
            elif keyword == "oneOf":
                union, overnarrowed = self._rewrite_one_of(
                    limits[keyword], f"{pointer}/oneOf", tags
                )
                parts.append(union)
            elif keyword in _APPLICATORS:
                parts += self._rewrite_applicator(schema, limits, keyword, pointer, tags)
        if "properties" not in limits and not self._is_implied(own, schema, limits):
            parts.insert(0, own)
        parts += extra_parts
        for case in overnarrowed:
            parts_for_case = [case if part is union else part for part in parts]
            self._require_value(_all_of(parts_for_case), pointer)
        return _all_of(parts)

    def _rewrite_one_of(
        self, schemas: list[Schema], pointer: str, tags: Tags
    ) -> tuple[Schema, list[Schema]]:
        """Rewrites a `oneOf` as an `anyOf`, and also returns the overnarrowed cases.

        Those may have been narrowed to nothing, although some value fits them alone.
        """
        cases, tag, overnarrowed = make_cases_exclusive(schemas, self._logic, self._budget)
        cases = self._rewrite_all(cases, pointer, tags if tag is None else tags | {tag})
        union = _any_of(cases)
        if schemas and (union is False or any(cases[index] is False for index in overnarrowed)):
            raise SchemaError(INDISTINCT_CASES)
        return union, [cases[index] for index in sorted(overnarrowed)]

    def _require_value(self, case: Schema, pointer: str) -> None:
        """Makes llguidance refuse the grammar if no value fits this case of a `oneOf`.

        llguidance drops such a case from a union silently. But it refuses a definition that nothing
        fits, and names the property at fault. So the case goes into a definition (a probe), under a
        property whose name is the error message.
        """
        if case is False:  # the keywords beside the union leave it no value
            return
        self._budget.spend(len(json.dumps(case)) // 16)
        message = f"at {pointer[-_MAX_POINTER_CHARS:]}, {INDISTINCT_CASES}"
        name = f"probe{len(self._probes)}"
        self._definitions[name] = {
            "type": "object",
            "properties": {message: case},
            "required": [message],
        }
        self._probes.append({"$ref": f"#/$defs/{name}"})

    def _is_implied(self, own: Schema, schema: Schema, limits: dict[str, Any]) -> bool:
        """Returns whether `own` only repeats a type that the applicators imply.

        It is then left out, since llguidance refuses a recursive `$ref` that has anything beside
        it.
        """
        if own != {"type": "object"}:
            return False
        if "$ref" in limits:
            return self._logic.possible_types(self._logic.resolve_ref(schema)) == {"object"}
        applied = {
            keyword: value
            for keyword, value in limits.items()
            if keyword in ("allOf", "anyOf", "oneOf")
        }
        return bool(applied) and self._logic.possible_types(applied) == {"object"}

    def _rewrite_applicator(
        self, schema: Schema, limits: dict[str, Any], keyword: str, pointer: str, tags: Tags
    ) -> list[Schema]:
        """Rewrites one applicator other than `oneOf`, into schemas that must all hold."""
        value = limits[keyword]
        pointer = f"{pointer}/{keyword}"
        if keyword == "$ref":
            return [self._make_reference(self._logic.resolve_ref(schema), value, tags)]
        if keyword == "allOf":
            return self._rewrite_all(value, pointer, tags)
        if keyword == "anyOf":
            return [_any_of(self._rewrite_all(value, pointer, tags))]
        if keyword == "not":
            return [self._rewrite(self._negate(value, keyword), pointer)]
        if keyword == "if":
            then = {"allOf": [value, limits.get("then", True)]}
            otherwise = {"allOf": [self._negate(value, keyword), limits.get("else", True)]}
            return [self._rewrite({"anyOf": [then, otherwise]}, pointer)]
        # `dependencies` and its like say what an object with a certain property must also fit.
        parts = []
        for name, needed in value.items():
            dependent = {"required": needed} if isinstance(needed, list) else needed
            present = {"allOf": [{"required": [name]}, dependent]}
            parts.append(self._rewrite({"anyOf": [without_property(name), present]}, pointer))
        return parts

    def _rewrite_all(
        self, schemas: list[Schema], pointer: str, tags: Tags = frozenset()
    ) -> list[Schema]:
        return [
            self._rewrite(schema, f"{pointer}/{index}", tags)
            for index, schema in enumerate(schemas)
        ]

    def _negate(self, schema: Schema, keyword: str) -> Schema:
        """Negates the schema under `keyword`, or refuses it if it has one of `_NOT_NEGATABLE`."""
        for part in self._logic.iter_parts(schema, ("allOf", "anyOf", "oneOf")):
            if refused := part.keys() & _NOT_NEGATABLE:
                raise SchemaError(
                    f"`{min(refused)}` cannot be enforced inside `{keyword}`; "
                    "say what is allowed instead"
                )
        return self._logic.negate(schema)

    def _make_reference(self, target: Schema, pointer: str, tags: Tags) -> Schema:
        """Returns a `$ref` to the rewritten `target`, which is queued on its first use."""
        if target is False or (isinstance(target, dict) and target.get("not") in ({}, True)):
            # llguidance refuses a definition that nothing fits, even that of an optional property.
            return False
        source = (id(target), tags)
        if source not in self._definition_names:
            self._definition_names[source] = str(len(self._definition_names))
            name = self._definition_names[source]
            self._pending.append(_PendingDefinition(name, target, pointer, tags))
        return {"$ref": f"#/$defs/{self._definition_names[source]}"}

    def _rewrite_own_keywords(self, limits: dict[str, Any], pointer: str) -> list[Schema]:
        """Rewrites the keywords that are not applicators, into schemas that must all hold.

        The first is `own`. Any others hold what does not fit into one schema, such as a second
        pattern.
        """
        own = {
            keyword: value
            for keyword, value in limits.items()
            if keyword in ("type", "const", "enum")
        }
        self._check_values(listed_values(limits) or [])
        types = type_names(limits)
        extra_parts: list[Schema] = []
        if "number" in types or "integer" in types:
            own |= narrow_number_limits(limits, is_integer="number" not in types)
        if "string" in types:
            extra_parts += self._add_string_limits(own, limits)
        if "array" in types:
            extra_parts += self._add_array_limits(own, limits, pointer)
        if "object" in types:
            extra_parts += self._add_object_limits(own, limits, pointer)
        if len(types) == 1 and _has_empty_range(own):
            return [False]
        if "pattern" in own and types == ["string"]:
            return [self._deduplicate(own), *extra_parts]
        return [own, *extra_parts]

    def _deduplicate(self, schema: dict[str, Any]) -> Schema:
        """Returns a string's schema on its first use, and a `$ref` to it from then on.

        This keeps the result small, since a format's regex is long.
        """
        source = json.dumps(schema)
        if source not in self._definition_names:
            self._definition_names[source] = str(len(self._definition_names))
            self._definitions[self._definition_names[source]] = schema
            self._budget.spend(len(source) // 4)
            return schema
        return {"$ref": f"#/$defs/{self._definition_names[source]}"}

    def _check_values(self, values: list[Any]) -> None:
        """Refuses `const` or `enum` values with inexact integers, and notes control characters."""
        if not values:
            return
        text = json.dumps(values, ensure_ascii=False)
        self._budget.spend(len(text) // 16)
        self.needs_control_escapes |= bool(_CONTROL_ESCAPE.search(text))
        json.loads(text, parse_int=_check_integer)

    def _add_string_limits(self, own: dict[str, Any], limits: dict[str, Any]) -> list[Schema]:
        """Adds the string keywords to `own`, and returns extra schemas for further patterns."""
        if "minLength" in limits:
            own["minLength"] = limits["minLength"]
        max_length = limits.get("maxLength", _MAX_LENGTH)
        # Beside a pattern, counting up to a format's own maximum length would be too complex.
        if "pattern" not in limits:
            max_length = min(max_length, MAX_LENGTHS.get(limits.get("format", ""), _MAX_LENGTH))
        if max_length < _MAX_LENGTH:
            own["maxLength"] = max_length
        originals = self._string_patterns(limits)
        if "contentSchema" in limits:
            content = limits["contentSchema"]
            originals.append(build_content_pattern(content, self._logic, self._budget))
        patterns = [plain for pattern in originals for plain in self._plain_patterns(pattern)]
        if patterns:
            own["pattern"] = patterns.pop()
        if own.get("type") != "string":
            self._budget.spend(len(own.get("pattern", "")) // 4)
        self._budget.spend(sum(map(len, patterns)) // 4)
        return [{"pattern": pattern} for pattern in patterns]

    def _string_patterns(self, limits: dict[str, Any]) -> list[str]:
        """Returns the regexes for a string's `pattern` and `format`."""
        patterns = [limits["pattern"]] if "pattern" in limits else []
        name = limits.get("format")
        if patterns and name in TIME_FORMATS:
            source = (name, patterns[0])
            if source not in self._time_pattern_cache:
                self._time_pattern_cache[source] = time_patterns(name, patterns[0], self._budget)
            return patterns + self._time_pattern_cache[source]
        if patterns and name == "email":
            return email_patterns(patterns[0], "maxLength" in limits)
        has_own_rules = bool(limits.keys() & {"pattern", "allOf"})
        if patterns and patterns[0].startswith(_PYDANTIC_DECIMAL):
            name = "decimal"
        elif name is None or (has_own_rules and name not in STANDARD_FORMATS):
            return patterns
        if pattern := format_pattern(name, limits.get("maxLength")):
            return [*patterns, pattern]
        # The format may not be about strings at all, as with `double`.
        if "type" not in limits or listed_values(limits) is not None:
            return patterns
        raise SchemaError(f"the format {name!r} is unknown; give a `pattern` for it, or remove it")

    def _plain_patterns(self, pattern: str) -> list[str]:
        """Removes a regex's look-around, and notes whether it asks for control characters."""
        if pattern not in self._plain_pattern_cache:
            plain = to_plain_patterns(pattern, self._budget)
            self._plain_pattern_cache[pattern] = plain
            self.needs_control_escapes |= any(_CONTROL_IN_PATTERN.findall("".join(plain)))
        return self._plain_pattern_cache[pattern]

    def _add_array_limits(
        self, own: dict[str, Any], limits: dict[str, Any], pointer: str
    ) -> list[Schema]:
        """Adds the array keywords to `own`, and returns an extra schema for `contains`.

        `contains` is narrowed: the items that it requires must come first.
        """
        prefix_keyword = "prefixItems"
        rest_keyword = "items"
        if isinstance(limits.get("items"), list):  # a tuple before draft 2020-12
            prefix_keyword = "items"
            rest_keyword = "additionalItems"
        rest_keyword = _or_unevaluated(limits, rest_keyword, "unevaluatedItems")
        if prefix_keyword in limits:
            own["prefixItems"] = self._rewrite_all(
                limits[prefix_keyword], f"{pointer}/{prefix_keyword}"
            )
        if rest_keyword in limits:
            own["items"] = self._rewrite(limits[rest_keyword], f"{pointer}/{rest_keyword}")
        if max(limits.get("minItems", 0), limits.get("minContains", 0)) > MAX_ITEMS:
            raise SchemaError(f"an array can be made to have at most {MAX_ITEMS} items")
        if "minItems" in limits:
            own["minItems"] = limits["minItems"]
        if "maxItems" in limits:
            own["maxItems"] = min(limits["maxItems"], MAX_ITEMS)
        if limits.get("uniqueItems"):
            own[DISTINCT_ITEMS] = True
            self.has_distinct_marks = True
            if "prefixItems" not in own:
                items = limits.get(rest_keyword, True)
                self._check_enough_values(items, limits.get("minItems", 0), "minItems")
        if "contains" not in limits:
            return []
        count = limits.get("minContains", 1)
        self._budget.spend(count)
        leading = {"prefixItems": [limits["contains"]] * count, "minItems": count}
        if "maxContains" in limits:
            leading["items"] = {"not": limits["contains"]}
            if limits["maxContains"] < count:
                raise SchemaError("`maxContains` is less than `minContains`, which is 1 by default")
        return [self._rewrite(leading, f"{pointer}/contains")]

    def _check_enough_values(self, schema: Schema, count: int, keyword: str) -> None:
        """Refuses a schema that allows fewer than the `count` different values that are needed."""
        values = self._logic.enumerate_values(schema, count) if count > 1 else None
        if values is not None and len(values) < count:
            raise SchemaError(
                f"`{keyword}` is {count}, but there are only {len(values)} "
                "different values to choose"
            )

    def _add_object_limits(
        self, own: dict[str, Any], limits: dict[str, Any], pointer: str
    ) -> list[Schema]:
        """Adds the object keywords to `own`, and returns any extra schema for the keys."""
        if "propertyNames" in limits:
            limits = limits | {
                "propertyNames": self._stringify_number_keys(limits["propertyNames"])
            }
        rest_keyword = _or_unevaluated(limits, "additionalProperties", "unevaluatedProperties")
        if "properties" in limits:
            own["properties"] = {
                name: self._rewrite(subschema, f"{pointer}/properties/{name}")
                for name, subschema in limits["properties"].items()
            }
        if rest_keyword in limits:
            own["additionalProperties"] = self._rewrite(
                limits[rest_keyword], f"{pointer}/{rest_keyword}"
            )
        own |= {
            key: limits[key]
            for key in ("required", "minProperties", "maxProperties")
            if key in limits
        }
        for name in own.get("required", ()):
            if own.get("properties", {}).get(name) is False and pointer == "#":
                raise SchemaError(f"no value fits the required property {name!r}")
        extra_parts = self._add_key_limits(own, limits, pointer)
        if "minProperties" in own or "maxProperties" in own:
            _fit_property_counts(own)
        # A key that is written twice counts once, so the keys must differ to reach a minimum.
        if own.get("minProperties", 0) > 1 and not is_closed(own):
            names = limits.get("propertyNames", True)
            self._check_enough_values(names, own["minProperties"], "minProperties")
            own[DISTINCT_KEYS] = True
        self.has_distinct_marks |= DISTINCT_KEYS in own
        if (
            own.get("properties")
            and own.get("additionalProperties") is not False
            and not extra_parts
        ):
            self._open_objects.append(own)
        return extra_parts

    def _add_key_limits(
        self, own: dict[str, Any], limits: dict[str, Any], pointer: str
    ) -> list[Schema]:
        """Enforces `patternProperties` and `propertyNames`, in `own` or in an extra schema."""
        names = limits.get("propertyNames", True)
        name_patterns = self._name_patterns(names)
        if limits.get("patternProperties"):
            self._add_pattern_properties(own, limits, name_patterns, pointer)
            return []
        if not name_patterns:
            return []
        listed = self._listed_names(names)
        if listed == [] and own.get("minProperties"):
            raise SchemaError(
                "`minProperties` asks for a key, but `propertyNames` allows no string; "
                "list strings there"
            )
        if listed is not None and not own.keys() & {"minProperties", "maxProperties"}:
            declared = own.get("properties", {})
            other = self._make_reference(
                limits.get("additionalProperties", True), f"{pointer}/additionalProperties", Tags()
            )
            if "unevaluatedProperties" not in limits:
                self._budget.spend(len(listed))
                own["properties"] = {name: declared.get(name, other) for name in listed}
                own["additionalProperties"] = False
                return []
        if self._logic.possible_values(names) is not None:
            own[DISTINCT_KEYS] = True
        pattern = to_plain_pattern(regex_matching_all(name_patterns), self._budget)
        return [_keys_matching(pattern)]

    def _add_pattern_properties(
        self, own: dict[str, Any], limits: dict[str, Any], name_patterns: list[str], pointer: str
    ) -> None:
        """Adds `patternProperties` to `own`, and closes the object.

        Other keys are allowed only if `additionalProperties` asks for them, since pydantic bans
        them otherwise.
        """
        other = own.get("additionalProperties", True)
        if other is not False:
            for name in own.get("required", ()):
                own.setdefault("properties", {}).setdefault(name, other)
        declared = list(own.get("properties", ()))
        if declared and name_patterns:
            raise SchemaError(
                "`propertyNames` cannot be enforced beside both named and pattern properties; "
                "remove it"
            )
        schemas = {
            pattern: self._rewrite(subschema, f"{pointer}/patternProperties/{pattern}")
            for pattern, subschema in limits["patternProperties"].items()
        }
        if own.get("additionalProperties", False) is not False:
            schemas[regex_matching_none([*schemas, regex_for_any_of(declared)])] = other
        own["additionalProperties"] = False
        own["patternProperties"] = {
            to_plain_pattern(regex_matching_all([pattern, *name_patterns]), self._budget): subschema
            for pattern, subschema in schemas.items()
        }

    def _stringify_number_keys(self, names: Schema) -> Schema:
        """Turns a `propertyNames` that allows only numbers into one for their spellings.

        pydantic and zod read "1" as the key 1. Any other `propertyNames` is returned as it is.
        """
        if self._logic.possible_types(names) != {"number"}:
            return names
        values = self._logic.enumerate_values(names, _MAX_NUMBER_KEYS)
        if values is not None:
            numbers = sorted(value for value in values if isinstance(value, int | float))
            return {"enum": [json.dumps(number) for number in numbers]}
        for part in self._logic.iter_parts(names):
            is_bounded = (
                part.get("minimum", -math.inf) > -1e15 or part.get("maximum", math.inf) < 1e15
            )
            if is_bounded or part.keys() - {"$ref", "allOf", "type", "minimum", "maximum"}:
                raise SchemaError(
                    "keys are strings, so `propertyNames` cannot limit them as numbers; "
                    "give a `pattern`"
                )
        return {"pattern": _INTEGER_KEY}

    def _listed_names(self, names: Schema) -> list[str] | None:
        """Returns the keys that a `propertyNames` lists, or None if it does anything else."""
        parts = list(self._logic.iter_parts(names))
        lists = [values for values in map(listed_values, parts) if values is not None]
        only_lists = all(
            part.keys() <= {"$ref", "allOf", "type", "enum", "const"} for part in parts
        )
        if len(lists) != 1 or not only_lists:
            return None
        if not all("string" in type_names(part) for part in parts):
            return []
        self._check_values(lists[0])
        return [name for name in lists[0] if isinstance(name, str)]

    def _name_patterns(self, names: Schema) -> list[str]:
        """Returns the regexes that a key must all match to fit a `propertyNames`."""
        patterns = []
        for part in self._logic.iter_parts(names):
            if refused := part.keys() & {"oneOf", "if"}:
                raise SchemaError(
                    f"`{min(refused)}` cannot be enforced inside `propertyNames`; "
                    "use `anyOf` or a `pattern`"
                )
            if "string" not in type_names(part):
                return [regex_for_any_of([])]
            patterns += self._string_patterns(part)
            for values in (part.get("enum"), listed_values(part)):
                if values is not None:
                    strings = [name for name in values if isinstance(name, str)]
                    patterns.append(regex_for_any_of(strings))
            if "minLength" in part or "maxLength" in part:
                lengths = f"{part.get('minLength', 0)},{part.get('maxLength', '')}"
                patterns.append(rf"^[\s\S]{{{lengths}}}$")
            if "anyOf" in part:
                cases = [self._name_patterns(case) for case in part["anyOf"]]
                if all(cases):
                    any_case = "|".join(f"(?:{regex_matching_all(case)})" for case in cases)
                    patterns.append(any_case or regex_for_any_of([]))
            if "not" in part:
                patterns += self._name_patterns(self._negate(part["not"], "not"))
        return list(dict.fromkeys(patterns))


def _all_of(parts: list[Schema]) -> Schema:
    """Returns the simplest form of an `allOf` of the parts."""
    parts = [part for part in parts if part is not True and part != {}]
    if any(part is False for part in parts):
        return False
    if len(parts) > 1:
        return {"allOf": parts}
    return parts[0] if parts else True


def _any_of(cases: list[Schema]) -> Schema:
    """Returns the simplest form of an `anyOf` of the cases."""
    cases = [case for case in cases if case is not False]
    if len(cases) > 1:
        return {"anyOf": cases}
    return cases[0] if cases else False


def _has_empty_range(limits: dict[str, Any]) -> bool:
    """Returns whether some minimum is above its maximum."""
    return any(
        limits.get(low, -math.inf) > limits.get(high, math.inf) for low, high in _RANGES.items()
    )


def _keys_matching(pattern: str) -> Schema:
    return {"patternProperties": {pattern: True}, "additionalProperties": False}


def _check_integer(digits: str) -> None:
    if abs(int(digits)) > MAX_EXACT_INTEGER:
        raise SchemaError(
            f"{digits[:30]} has too many digits for `const` or `enum`; make it a string"
        )


def _or_unevaluated(limits: dict[str, Any], keyword: str, unevaluated: str) -> str:
    """Returns the keyword that governs further items or properties: `keyword` or `unevaluated`.

    The two mean the same in a part without applicators. Beside one, `unevaluated` is refused.
    """
    if keyword in limits or limits.get(unevaluated, True) is True:
        return keyword
    if limits.keys() & set(_APPLICATORS):
        raise SchemaError(
            f"`{unevaluated}` cannot be enforced beside `$ref`, `allOf` and their like; "
            f"use `{keyword}`"
        )
    return unevaluated


def _fit_property_counts(own: dict[str, Any]) -> None:
    """Narrows an object until llguidance can enforce its property counts, or refuses it.

    llguidance enforces any `minProperties` and `maxProperties` if every named property is required.
    With optional ones, it can only ask for at least one or at most one of them, in a closed object.
    """
    required = set(own.get("required", ()))
    optional = [
        name
        for name, subschema in own.get("properties", {}).items()
        if name not in required and subschema is not False
    ]
    min_optional = own.get("minProperties", 0) - len(required)
    if not optional or (min_optional <= 0 and "maxProperties" not in own):
        return  # no optional property has to be counted

    # Allow no keys but the named ones, and those of `patternProperties`.
    for name in sorted(required):
        own["properties"].setdefault(name, own.get("additionalProperties", True))
    own["additionalProperties"] = False
    if is_closed(own) and own.get("maxProperties", math.inf) >= len(required) + len(optional):
        own.pop("maxProperties", None)  # there are too few names to exceed it

    if min_optional == len(optional):
        # Requiring every optional property meets the minimum, and leaves none to count.
        own["required"] = [*sorted(required), *optional]
    elif min_optional > 0 or "maxProperties" in own:
        _check_countable(own, min_optional, len(required), len(optional))


def _check_countable(
    own: dict[str, Any], min_optional: int, num_required: int, num_optional: int
) -> None:
    """Refuses counts that ask for anything but at least one, or at most one, optional property."""
    max_optional = own.get("maxProperties", num_required + 1) - num_required
    asks_for_one = min_optional <= 1 and max_optional == 1
    if not asks_for_one or num_optional > _MAX_COUNTED_OPTIONAL or not is_closed(own):
        raise SchemaError(
            "`minProperties` and `maxProperties` can only ask for at least one or at most one of "
            f"up to {_MAX_COUNTED_OPTIONAL} optional properties; "
            "use `required`, or an `anyOf` of the allowed sets"
        )
