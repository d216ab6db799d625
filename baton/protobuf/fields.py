"""What the conversions of requests and of responses share."""

from collections.abc import Mapping
from typing import Any

from google.protobuf.message import Message

from baton.errors import InvalidRequestError
from baton.request import ContextPhaseParams
from baton.v1 import baton_pb2 as pb

MAX_LIST_ENTRIES = 10_000
_SLICE_LENGTH = 1 << 15


def values_of(message: Message) -> dict[str, Any]:
    """A message's fields by name, with lists for repeated fields and None for unset optional ones."""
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
    """In slices, between which other threads can run."""
    values = []
    for start in range(0, len(repeated), _SLICE_LENGTH):
        values += repeated[start : start + _SLICE_LENGTH]
    return values


def dataclass_to_dict(kind: type, value: object) -> dict[str, Any]:
    if not isinstance(value, kind):
        raise TypeError(f"wrap the {type(value).__name__} in a baton.{kind.__name__}")
    return vars(value)


def require_not_empty(items: list[Any], name: str = "it") -> list[Any]:
    """An empty repeated field would arrive as one that is not set."""
    if len(items) == 0:
        raise ValueError(f"{name} is empty")
    return items


def choice_to_proto(value: Any, choices: list[Any]) -> Any:
    if value not in choices:
        raise ValueError(f"{value!r} is not one of {choices}")
    return choices.index(value)


def choice_from_proto(name: str, number: int, choices: list[Any]) -> Any:
    if not 0 <= number < len(choices):
        raise InvalidRequestError(f"{name} cannot be {number}")
    return choices[number]


def token_lists_to_proto(token_lists: list[list[int]]) -> list[pb.TokenIds]:
    return [pb.TokenIds(ids=token_ids) for token_ids in token_lists]


def context_params_from_proto(message: pb.Request | pb.Result) -> ContextPhaseParams | None:
    if not message.HasField("context_phase_params"):
        return None
    return ContextPhaseParams(**values_of(message.context_phase_params))
