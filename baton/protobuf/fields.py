"""What the conversions of requests and of responses share."""

from collections.abc import Mapping
from typing import Any

from google.protobuf.message import Message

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


def runs_to_proto(runs: list[list[int]]) -> list[pb.TokenIds]:
    return [pb.TokenIds(ids=run) for run in runs]


def params_from_proto(message: pb.Request | pb.Result) -> ContextPhaseParams | None:
    if not message.HasField("context_phase_params"):
        return None
    return ContextPhaseParams(**values_of(message.context_phase_params))
