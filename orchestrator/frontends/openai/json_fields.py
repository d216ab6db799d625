"""Parses a JSON object into a msgspec Struct, and decides what becomes of unknown fields.

A field that the Struct does not declare is handled in one of three ways:

- It is ignored if it cannot change the output: its name is in `field_names.HARMLESS`, or its value
  is null, empty or neutral. A *neutral value* is one that is the same as leaving the field out.
- Otherwise it is refused, with advice, if it is a setting that Baton knows of and does not act on
  here (`JsonObject.neutral_values` lists those), or a misspelling of a known name.
- Any other field is ignored, and logged once.

A `path` is a value's location in the body, for error messages: `messages[2]`, or "request" for the
body itself.
"""

import logging
from functools import cache
from typing import Any, ClassVar, TypeVar

import msgspec
from msgspec import inspect

from baton.errors import InvalidRequestError
from baton.protobuf import MAX_LIST_ENTRIES
from orchestrator.frontends.openai.field_names import (
    ADVICE,
    EMPTY_VALUES,
    HARMLESS,
    MEANINGFUL_WHEN_EMPTY,
    NeutralValues,
    find_replacements,
)
from orchestrator.frontends.openai.json_errors import (
    explain_mismatch,
    field_types,
    find_container_type,
    quoted,
    union_members,
)
from orchestrator.frontends.openai.near_misses import NearMisses

log = logging.getLogger("baton")

MAX_LOGGED_FIELDS = 256
# Beyond this many in one object, unknown names are checked only for case and separators.
MAX_TYPO_SEARCHES = 64
_MAX_SHORT_NAME_CHARS = 6

Json = dict[str, Any]

_logged_fields: set[str] = set()


class JsonObject(msgspec.Struct, kw_only=True):
    """The base of the JSON objects in a request. Its fields are those that Baton acts on.

    `neutral_values` has the names that can change the output, each with the values that are the
    same as leaving it out. Any other value that is not empty is refused, unless the name is one of
    the declared fields.
    """

    neutral_values: ClassVar[NeutralValues] = {}


ObjectT = TypeVar("ObjectT", bound=JsonObject)


def parse_object(
    fields: Json, object_type: type[ObjectT], path: str, from_strings: bool = False
) -> ObjectT:
    """Converts decoded JSON to `object_type`. Raises InvalidRequestError for a bad name or type.

    Nested objects are checked too, if their type is a `JsonObject` or a dataclass. With
    `from_strings`, the values are the strings of a form.
    """
    cleaner = _get_cleaner(object_type)
    cleaned = cleaner.clean(fields, path, from_strings)
    try:
        return msgspec.convert(cleaned, object_type, strict=not from_strings, str_keys=True)
    except msgspec.ValidationError as error:
        problem = explain_mismatch(error, cleaned, cleaner.type_info)
        raise InvalidRequestError(f"{path}: {problem}") from None


class _FieldCleaner:
    """The pass over one type's objects that comes before msgspec's conversion.

    It handles neutral values and misspelt names, of which msgspec knows nothing.
    """

    def __init__(self, object_type: type[Any]) -> None:
        self.type_info = inspect.type_info(object_type)
        self._field_types = field_types(self.type_info)
        if tag_field := getattr(self.type_info, "tag_field", None):
            self._field_types[tag_field] = inspect.StrType()
        self._neutral_values: NeutralValues = getattr(object_type, "neutral_values", {})
        # A dataclass is Baton's own, so no other server's clients send extra fields in it.
        is_dataclass = isinstance(self.type_info, inspect.DataclassType)
        is_strict_struct = getattr(self.type_info, "forbid_unknown_fields", False)
        self._forbids_unknown_fields = is_dataclass or is_strict_struct
        self._fields_to_clean = {
            name for name, field_type in self._field_types.items() if _needs_cleaning(field_type)
        }
        self._near_misses = NearMisses([*self._neutral_values, *self._field_types])

    def clean(self, fields: Json, path: str, from_strings: bool = False) -> Json:
        """Returns the declared fields that are neither null nor neutral.

        Raises InvalidRequestError for any other field that must not be ignored.
        """
        cleaned = {}
        # Objects inside a list get no typo search, since there can be enough to take seconds.
        num_searches_left = 0 if "[" in path else MAX_TYPO_SEARCHES
        for name, value in fields.items():
            # A null `max_tokens` is kept, because it lifts a completion's default limit.
            if value is None and name != "max_tokens":
                continue
            if name in self._neutral_values and self._is_neutral(name, value, from_strings):
                continue
            if name in self._fields_to_clean:
                field_path = name if path == "request" else f"{path}.{name}"
                cleaned[name] = _clean_value(value, self._field_types[name], field_path)
            elif name in self._field_types:
                cleaned[name] = value
            elif self._forbids_unknown_fields:
                raise InvalidRequestError(
                    f"{path}: {quoted(name)} is not one of {', '.join(self._field_types)}"
                )
            elif name not in HARMLESS and value is not None:
                known_name = self._find_known_name(name, searches_typos=num_searches_left > 0)
                num_searches_left -= 1
                if known_name is None:
                    _log_unknown_once(name)
                    continue
                is_empty = _is_empty(known_name, value)
                if not is_empty and not self._is_neutral(known_name, value, from_strings):
                    self._refuse_unless_duplicate(name, known_name, fields, path)
        return cleaned

    def _find_known_name(self, name: str, searches_typos: bool) -> str | None:
        """Returns the known name that an undeclared name is, or is a misspelling of, or None."""
        if name in self._neutral_values:
            return name
        respelt = self._near_misses.find_respelling(name)
        if respelt is not None or not searches_typos:
            return respelt
        closest = self._near_misses.find_closest(name)
        if closest is None or closest in self._field_types:
            return closest
        # A short undeclared name is too close to unrelated ones, as `pad_id` is to `pod_id`.
        return closest if len(closest) > _MAX_SHORT_NAME_CHARS else None

    def _is_neutral(self, name: str, value: object, from_strings: bool) -> bool:
        if isinstance(value, dict) and name not in self._field_types:
            value = {key: item for key, item in value.items() if item is not None}
        for neutral in self._neutral_values.get(name, ()):
            # 0 == False in Python, but `logprobs: 0` asks for the sampled tokens' log-probs.
            if value == neutral and isinstance(value, bool) == isinstance(neutral, bool):
                return True
            if from_strings and _as_form_text(value) == _as_form_text(neutral):
                return True
        return False

    def _refuse_unless_duplicate(self, name: str, known_name: str, fields: Json, path: str) -> None:
        """Raises for an unsupported field, unless the supported one has the same value.

        Clients that talk to many servers send one setting under each of its names, which is no
        mistake.
        """
        candidates = (known_name, *find_replacements(known_name))
        replacement = next((field for field in candidates if field in self._field_types), None)
        if replacement is not None and fields.get(replacement) == fields[name]:
            return
        if replacement == known_name:
            raise InvalidRequestError(
                f"{path}: there is no field {quoted(name)}; did you mean `{known_name}`?"
            )
        if replacement is not None:
            advice = f"use `{replacement}` instead"
        elif known_name in ADVICE:
            advice = ADVICE[known_name]
        else:
            advice = "leave it out"
            if neutral_values := self._neutral_values[known_name]:
                advice += f" or set it to {msgspec.json.encode(neutral_values[0]).decode()}"
        if name == known_name:
            subject = f"`{name}`"
        else:
            subject = f"{quoted(name)}, taken for `{known_name}`,"
        raise InvalidRequestError(f"{path}: {subject} is not supported; {advice}")


@cache
def _get_cleaner(object_type: type[Any]) -> _FieldCleaner:
    return _FieldCleaner(object_type)


def _as_form_text(value: object) -> str:
    """Spells a value so that "False" equals "false", and "1.0" equals "1"."""
    return str(value).lower().removesuffix(".0")


def _is_empty(name: str, value: object) -> bool:
    """Returns whether a value has no effect because it is empty. An object of nulls is too."""
    if isinstance(value, dict):
        return name not in MEANINGFUL_WHEN_EMPTY and all(item is None for item in value.values())
    return value in EMPTY_VALUES


def _has_cleaner(member: inspect.Type | None) -> bool:
    if isinstance(member, inspect.StructType):
        return issubclass(member.cls, JsonObject)
    return isinstance(member, inspect.DataclassType)


def _needs_cleaning(expected: inspect.Type) -> bool:
    """Returns whether this type allows an integer, an object with a cleaner, or a list of either.

    A prompt's type does not count, since its items are a union. That is intended: a prompt can
    have millions of token IDs.
    """
    for member in union_members(expected):
        if isinstance(member, inspect.ListType):
            lists_integers = isinstance(member.item_type, inspect.IntType)
            if lists_integers or any(map(_has_cleaner, union_members(member.item_type))):
                return True
        elif isinstance(member, inspect.IntType) or _has_cleaner(member):
            return True
    return False


def _clean_value(value: Any, expected: inspect.Type, path: str) -> Any:
    """Turns whole floats into integers, and cleans nested objects, also inside lists."""
    if isinstance(value, float):
        return _int_if_whole(value)
    member = find_container_type(expected, value)
    if isinstance(member, inspect.StructType | inspect.DataclassType) and _has_cleaner(member):
        return _get_cleaner(member.cls).clean(value, path)
    if not isinstance(member, inspect.ListType):
        return value
    if isinstance(member.item_type, inspect.IntType):
        return list(map(_int_if_whole, value)) if len(value) <= MAX_LIST_ENTRIES else value
    if len(value) > MAX_LIST_ENTRIES:
        raise InvalidRequestError(f"`{path}` has more than {MAX_LIST_ENTRIES} entries; send fewer")
    return [
        _clean_value(item, member.item_type, f"{path}[{index}]") for index, item in enumerate(value)
    ]


def _int_if_whole(value: object) -> object:
    """Turns 6.0 into 6, since some languages write every number with a decimal point."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _log_unknown_once(name: str) -> None:
    if len(_logged_fields) >= MAX_LOGGED_FIELDS:
        return
    quoted_name = quoted(name)
    if quoted_name not in _logged_fields:
        _logged_fields.add(quoted_name)
        log.warning("Ignoring the unknown HTTP request field %s", quoted_name)
