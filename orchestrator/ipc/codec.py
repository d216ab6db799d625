"""Encodes commands and reports as msgpack, and frames them for a TCP stream.

One message carries a whole step's events, never a single token. Each command or event is tagged
with the name of its class in baton.messages.
"""

import struct
from collections.abc import Sequence
from dataclasses import is_dataclass
from typing import Any

from msgspec import Raw, msgpack

from baton import messages
from baton.messages import IterationStats, KvChange, WorkerCommand, WorkerReport, WorkerStats

_Tagged = list[tuple[str, Raw]]  # class names, each with a body that is still encoded
_DECODERS = {
    name: msgpack.Decoder(cls)
    for name, cls in vars(messages).items()
    if isinstance(cls, type) and is_dataclass(cls)
}
_COMMANDS_DECODER = msgpack.Decoder(_Tagged)
_REPORT_DECODER = msgpack.Decoder(
    tuple[_Tagged, WorkerStats, list[KvChange] | None, IterationStats | None, bytes | None]
)
_LENGTH = struct.Struct("<Q")

STILL_LOADING = b""  # the heartbeat of a worker that has nothing to report yet


def frame(message: bytes) -> bytes:
    """Returns the message with its length before it."""
    return _LENGTH.pack(len(message)) + message


class FrameReader:
    """A buffer that cuts a stream of bytes into the messages that were framed."""

    def __init__(self) -> None:
        self._unread = bytearray()

    def feed(self, data: bytes | memoryview) -> list[bytes]:
        """Takes the stream's next bytes, and returns the messages that they complete."""
        unread = self._unread
        messages = []
        unread += data
        while len(unread) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(unread)[0]
            if len(unread) < end:
                break
            messages.append(bytes(unread[_LENGTH.size : end]))
            del unread[:end]
        return messages


def encode_commands(commands: Sequence[WorkerCommand]) -> bytes:
    return msgpack.encode(_tag(commands))


def decode_commands(data: bytes) -> list[WorkerCommand]:
    return _untag(_COMMANDS_DECODER.decode(data))


def encode_report(report: WorkerReport) -> bytes:
    return msgpack.encode((_tag(report.events), *report[1:]))


def decode_report(data: bytes) -> WorkerReport:
    fields = _REPORT_DECODER.decode(data)
    return WorkerReport(_untag(fields[0]), *fields[1:])


def _tag(items: Sequence[object]) -> list[tuple[str, object]]:
    return [(type(item).__name__, item) for item in items]


def _untag(tagged: _Tagged) -> list[Any]:
    return [_DECODERS[name].decode(body) for name, body in tagged]
