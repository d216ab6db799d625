"""Commands and reports as msgpack: one message for a whole step, never one for each token."""

import struct
from collections.abc import Sequence
from dataclasses import is_dataclass
from typing import Any

from msgspec import Raw, msgpack

from baton import messages
from baton.messages import IterationStats, KvChange, WorkerCommand, WorkerReport, WorkerStats

_Tagged = list[tuple[str, Raw]]
_DECODERS = {
    name: msgpack.Decoder(kind)
    for name, kind in vars(messages).items()
    if isinstance(kind, type) and is_dataclass(kind)
}
_COMMANDS = msgpack.Decoder(_Tagged)
_REPORT = msgpack.Decoder(
    tuple[_Tagged, WorkerStats, list[KvChange] | None, IterationStats | None, bytes | None]
)
_LENGTH = struct.Struct("<Q")

STILL_LOADING = b""  # the heartbeat of a worker that has nothing to report yet


def frame(message: bytes) -> bytes:
    return _LENGTH.pack(len(message)) + message


class FrameReader:
    """Cuts a stream of bytes into the messages that were framed."""

    def __init__(self) -> None:
        self._unread = bytearray()

    def feed(self, data: bytes | memoryview) -> list[bytes]:
        unread = self._unread
        messages = []
        unread += data
        while len(unread) >= _LENGTH.size and len(unread) >= (
            end := _LENGTH.size + _LENGTH.unpack_from(unread)[0]
        ):
            messages.append(bytes(unread[_LENGTH.size : end]))
            del unread[:end]
        return messages


def encode_commands(commands: Sequence[WorkerCommand]) -> bytes:
    return msgpack.encode(_tag(commands))


def decode_commands(data: bytes) -> list[WorkerCommand]:
    return _untag(_COMMANDS.decode(data))


def encode_report(report: WorkerReport) -> bytes:
    return msgpack.encode((_tag(report.events), *report[1:]))


def decode_report(data: bytes) -> WorkerReport:
    fields = _REPORT.decode(data)
    return WorkerReport(_untag(fields[0]), *fields[1:])


def _tag(items: Sequence[object]) -> list[tuple[str, object]]:
    return [(type(item).__name__, item) for item in items]


def _untag(tagged: _Tagged) -> list[Any]:
    return [_DECODERS[name].decode(body) for name, body in tagged]
