"""Helpers that copy fields between dataclasses and protobuf messages, mostly by reflection."""

from collections.abc import Mapping
from typing import Any

from google.protobuf.message import Message

from baton.errors import InvalidRequestError
from baton.request import ContextPhaseParams
from baton.v1 import baton_pb2 as pb

MAX_LIST_ENTRIES = 10_000  # in each of a request's lists of nested messages
_SLICE_LENGTH = 1 << 15


def message_to_dict(message: Message) -> dict[str, Any]:
    """Returns a message's fields by name, found by reflection.

    A repeated field becomes a list, a map a dict, and an unset optional field None. A nested
    message stays a message.
    """
    values: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.has_presence and not message.HasField(field.name):
            value = None
        if field.is_repeated:
            value = dict(value) if isinstance(value, Mapping) else _as_list(value)
        values[field.name] = value
    return values


def _as_list(repeated: Any) -> list[Any]:
    """Copies a repeated field in slices, so that other threads can take the GIL between them."""
    values = []
    for start in range(0, len(repeated), _SLICE_LENGTH):
        values += repeated[start : start + _SLICE_LENGTH]
    return values


def dataclass_to_dict(kind: type, value: object) -> dict[str, Any]:
    """Checks that `value` is a `kind`, and returns its own dict of fields, which is no copy."""
    if not isinstance(value, kind):
        raise TypeError(f"wrap the {type(value).__name__} in a baton.{kind.__name__}")
    return vars(value)


def require_not_empty(items: list[Any], name: str = "it") -> list[Any]:
    """Returns the list, but refuses an empty one, which would arrive as a field that is not set."""
    if len(items) == 0:
        raise ValueError(f"{name} is empty")
    return items


def choice_to_proto(value: Any, choices: list[Any]) -> Any:
    """Returns the enum number of a choice, which is its index in `choices`."""
    if value not in choices:
        raise ValueError(f"{value!r} is not one of {choices}")
    return choices.index(value)


def choice_from_proto(name: str, number: int, choices: list[Any]) -> Any:
    """Returns the choice that an enum number stands for. `name` is the field's, for the error."""
    if not 0 <= number < len(choices):
        raise InvalidRequestError(f"{name} cannot be {number}")
    return choices[number]


def token_lists_to_proto(token_lists: list[list[int]]) -> list[pb.TokenIds]:
    return [pb.TokenIds(ids=token_ids) for token_ids in token_lists]


def context_params_from_proto(message: pb.Request | pb.Result) -> ContextPhaseParams | None:
    if not message.HasField("context_phase_params"):
        return None
    return ContextPhaseParams(**message_to_dict(message.context_phase_params))
