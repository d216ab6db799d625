"""The rows of an OpenAI batch output: writing them, and recognising them again."""

import codecs
from dataclasses import dataclass

import msgspec

from orchestrator.batch.lines import Flaw, Line
from orchestrator.batch.server import Reply

ID_PREFIX = "batch_req_v1_"


class _Error(msgspec.Struct):
    code: str
    message: str


class _Response(msgspec.Struct):
    status_code: int
    request_id: str
    body: msgspec.Raw


class Row(msgspec.Struct):
    id: str
    custom_id: str | None
    response: _Response | None
    error: _Error | None

    def encode(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"


@dataclass
class Tally:
    rows: int = 0
    errors: int = 0
    first_error: str = ""

    def add(self, row: Row) -> None:
        self.rows += 1
        if row.error:
            self.errors += 1
            self.first_error = self.first_error or f"row {self.rows}: {row.error.message[:300]!r}"


def id_of(line: Line) -> str:
    return ID_PREFIX + line.digest


def flaw_row(line: Line, flaw: Flaw) -> Row:
    return Row(id_of(line), line.custom_id, None, _Error(flaw.code, f"line {line.number} {flaw.message}"))


def reply_row(line: Line, reply: Reply) -> Row:
    response = _Response(reply.status, f"req_{line.digest}", msgspec.Raw(reply.body))
    error = None if reply.status == 200 else _Error(reply.error_code, reply.error_message)
    return Row(id_of(line), line.custom_id, response, error)


def decode_row(data: bytes) -> Row | None:
    try:
        return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=Row)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def could_start_a_row(data: bytes) -> bool:
    start = b'{"id":"%b' % ID_PREFIX.encode()
    return start.startswith(data[: len(start)])
