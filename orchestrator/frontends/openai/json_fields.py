"""Reads a JSON object into a shape, and decides what becomes of the fields that the shape lacks."""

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
    replacements_for,
)
from orchestrator.frontends.openai.json_errors import (
    explain_mismatch,
    field_types,
    member_for,
    members,
    quoted,
)
from orchestrator.frontends.openai.near_misses import NearMisses

logger = logging.getLogger("baton")

MAX_LOGGED_FIELDS = 256
# for one object; its further unknown names are only checked for case and separators
MAX_TYPO_SEARCHES = 64
_MAX_SHORT_NAME_CHARS = 6

Json = dict[str, Any]

_logged_fields: set[str] = set()


class JsonObject(msgspec.Struct, kw_only=True):
    """The fields of one JSON object that Baton acts on.

    `neutral` has names that can change the answer, each with the values that are the same as leaving it out. Any
    other value that is not empty is refused, unless the name is one of the fields.
    """

    neutral: ClassVar[NeutralValues] = {}


ObjectT = TypeVar("ObjectT", bound=JsonObject)


def convert(
    fields: dict[str, Any], shape: type[ObjectT], where: str, from_strings: bool = False
) -> ObjectT:
    """Checks the names and types of `fields`, and of the objects in them that are a `JsonObject` or a dataclass.

    `where` is the object's place in the body, or "request". With `from_strings` the values are a form's texts.
    """
    reader = _reader_of(shape)
    given = reader.clean(fields, where, from_strings)
    try:
        return msgspec.convert(given, shape, strict=not from_strings, str_keys=True)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(
            f"{where}: {explain_mismatch(error, given, reader.type)}"
        ) from None


class _ObjectReader:
    """Prepares the objects of one shape for msgspec, which knows nothing of neutral values and misspelt names."""

    def __init__(self, shape: type[Any]) -> None:
        self.type = inspect.type_info(shape)
        self._field_types = field_types(self.type)
        if tag_field := getattr(self.type, "tag_field", None):
            self._field_types[tag_field] = inspect.StrType()
        self._neutral: NeutralValues = getattr(shape, "neutral", {})
        # A dataclass is Baton's own, so no other server's clients bring names for it.
        self._is_closed = isinstance(self.type, inspect.DataclassType) or getattr(
            self.type, "forbid_unknown_fields", False
        )
        self._fields_to_clean = {
            name for name, each in self._field_types.items() if _needs_cleaning(each)
        }
        self._near_misses = NearMisses([*self._neutral, *self._field_types])

    def clean(
        self, fields: dict[str, Any], where: str, from_strings: bool = False
    ) -> dict[str, Any]:
        """The fields that the shape has and that ask for something. Raises for one that must not be ignored."""
        given = {}
        # Only a list can have enough objects for the search to take seconds.
        num_searches_left = 0 if "[" in where else MAX_TYPO_SEARCHES
        for name, value in fields.items():
            # there, null lifts the default limit of a completion
            if value is None and name != "max_tokens":
                continue
            if name in self._neutral and self._is_neutral(name, value, from_strings):
                continue
            if name in self._fields_to_clean:
                place = name if where == "request" else f"{where}.{name}"
                given[name] = _clean_value(value, self._field_types[name], place)
            elif name in self._field_types:
                given[name] = value
            elif self._is_closed:
                raise InvalidRequestError(
                    f"{where}: {quoted(name)} is not one of {', '.join(self._field_types)}"
                )
            elif name not in HARMLESS and value is not None:
                meant = self._name_meant_by(name, searches_typos=num_searches_left > 0)
                num_searches_left -= 1
                if meant is None:
                    _log_unknown_once(name)
                elif not (_is_empty(meant, value) or self._is_neutral(meant, value, from_strings)):
                    self._refuse_unless_repeated(name, meant, fields, where)
        return given

    def _name_meant_by(self, name: str, searches_typos: bool) -> str | None:
        if name in self._neutral:
            return name
        respelt = self._near_misses.respelt(name)
        if respelt is not None or not searches_typos:
            return respelt
        closest = self._near_misses.closest(name)
        # A short name that the shape lacks is too close to unrelated ones, as `pad_id` is to `pod_id`.
        return (
            closest
            if closest in self._field_types or len(closest or "") > _MAX_SHORT_NAME_CHARS
            else None
        )

    def _is_neutral(self, name: str, value: object, from_strings: bool) -> bool:
        if isinstance(value, dict) and name not in self._field_types:
            value = {key: each for key, each in value.items() if each is not None}
        for neutral in self._neutral.get(name, ()):
            # 0 == False in Python, but `logprobs: 0` asks for the chosen tokens' log-probs.
            if value == neutral and isinstance(value, bool) == isinstance(neutral, bool):
                return True
            if from_strings and str(value).lower().removesuffix(".0") == str(
                neutral
            ).lower().removesuffix(".0"):
                return True
        return False

    def _refuse_unless_repeated(
        self, name: str, meant: str, fields: dict[str, Any], where: str
    ) -> None:
        """Clients that talk to many servers send one setting under each of its names, which is no mistake."""
        replacement = next(
            (each for each in (meant, *replacements_for(meant)) if each in self._field_types), None
        )
        if replacement is not None and fields.get(replacement) == fields[name]:
            return
        if replacement == meant:
            raise InvalidRequestError(
                f"{where}: there is no field {quoted(name)}; did you mean `{meant}`?"
            )
        if replacement is not None:
            advice = f"use `{replacement}` instead"
        elif meant in ADVICE:
            advice = ADVICE[meant]
        else:
            neutral = [
                f" or set it to {msgspec.json.encode(each).decode()}"
                for each in self._neutral[meant]
            ]
            advice = "leave it out" + "".join(neutral[:1])
        subject = f"`{name}`" if name == meant else f"{quoted(name)}, taken for `{meant}`,"
        raise InvalidRequestError(f"{where}: {subject} is not supported; {advice}")


@cache
def _reader_of(shape: type[Any]) -> _ObjectReader:
    return _ObjectReader(shape)


def _is_empty(name: str, value: object) -> bool:
    """Whether it asks for nothing by being empty. An object of nulls is empty too."""
    if isinstance(value, dict):
        return name not in MEANINGFUL_WHEN_EMPTY and all(each is None for each in value.values())
    return value in EMPTY_VALUES


def _has_reader(member: inspect.Type | None) -> bool:
    if isinstance(member, inspect.StructType):
        return issubclass(member.cls, JsonObject)
    return isinstance(member, inspect.DataclassType)


def _needs_cleaning(expected: inspect.Type) -> bool:
    """Whether a value of this type may be or list a whole number or an object that has a reader.

    Prompts are left out, since they can have millions of token IDs.
    """
    for member in members(expected):
        if isinstance(member, inspect.ListType):
            if isinstance(member.item_type, inspect.IntType) or any(
                map(_has_reader, members(member.item_type))
            ):
                return True
        elif isinstance(member, inspect.IntType) or _has_reader(member):
            return True
    return False


def _clean_value(value: Any, expected: inspect.Type, place: str) -> Any:
    if isinstance(value, float):
        return _whole(value)
    member = member_for(expected, value)
    if isinstance(member, inspect.StructType | inspect.DataclassType) and _has_reader(member):
        return _reader_of(member.cls).clean(value, place)
    if not isinstance(member, inspect.ListType):
        return value
    if isinstance(member.item_type, inspect.IntType):
        return list(map(_whole, value)) if len(value) <= MAX_LIST_ENTRIES else value
    if len(value) > MAX_LIST_ENTRIES:
        raise InvalidRequestError(f"`{place}` has more than {MAX_LIST_ENTRIES} entries; send fewer")
    return [
        _clean_value(each, member.item_type, f"{place}[{index}]")
        for index, each in enumerate(value)
    ]


def _whole(value: object) -> object:
    """Some languages write every number with a decimal point, so 6.0 is 6."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _log_unknown_once(name: str) -> None:
    if len(_logged_fields) < MAX_LOGGED_FIELDS and (shown := quoted(name)) not in _logged_fields:
        _logged_fields.add(shown)
        logger.warning("Ignoring the unknown HTTP request field %s", shown)
