"""Commands and reports as msgpack: one message for a whole step, never one for each token."""

from collections.abc import Sequence
from dataclasses import is_dataclass
from typing import Any

from msgspec import Raw, msgpack

from baton import messages
from baton.messages import Command, Report, WorkerStats

_Tagged = list[tuple[str, Raw]]
_DECODERS = {
    name: msgpack.Decoder(kind)
    for name, kind in vars(messages).items()
    if isinstance(kind, type) and is_dataclass(kind)
}
_COMMANDS = msgpack.Decoder(_Tagged)
_REPORT = msgpack.Decoder(tuple[_Tagged, WorkerStats])


def encode_commands(commands: Sequence[Command]) -> bytes:
    return msgpack.encode(_tag(commands))


def decode_commands(data: bytes) -> list[Command]:
    return _untag(_COMMANDS.decode(data))


def encode_report(report: Report) -> bytes:
    return msgpack.encode((_tag(report.events), report.stats))


def decode_report(data: bytes) -> Report:
    events, stats = _REPORT.decode(data)
    return Report(_untag(events), stats)


def _tag(items: Sequence[object]) -> list[tuple[str, object]]:
    return [(type(item).__name__, item) for item in items]


def _untag(tagged: _Tagged) -> list[Any]:
    return [_DECODERS[name].decode(body) for name, body in tagged]
