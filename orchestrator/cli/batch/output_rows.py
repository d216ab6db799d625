"""The rows of an OpenAI batch output: writing them, and recognising them again."""

import codecs
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from orchestrator.cli.batch.grpc_caller import CallResult
from orchestrator.cli.batch.input_file import InputLine, LineError
from orchestrator.cli.batch.served_model import ServedModel

ID_PREFIX = "batch_req_v1_"


class _Error(msgspec.Struct):
    code: str
    message: str


class _Response(msgspec.Struct):
    status_code: int
    # req_, the line's digest, and each fingerprint of what answered it after an underscore
    request_id: str
    body: msgspec.Raw

    @property
    def fingerprints(self) -> list[str]:
        return self.request_id.split("_")[2:]


class _Body(msgspec.Struct):
    """The parts of a reply's body that a batch reads."""

    model: str | None = None
    error: dict[str, Any] = {}


class OutputRow(msgspec.Struct):
    id: str
    custom_id: str | None
    response: _Response | None
    error: _Error | None  # of a line that was never sent

    @property
    def failure(self) -> str | None:
        """Why the line failed, or None if it succeeded."""
        if self.error:
            return self.error.message
        if self.response and self.response.status_code != 200:
            return str(_decode_body(self.response.body).error.get("message"))
        return None

    def other_model(self, served_model: Callable[[], ServedModel]) -> str | None:
        """Describes what answered this row, unless that is `served_model()`, which is called only if need be."""
        if self.response is None:
            return None
        name = _decode_body(self.response.body).model
        if name is None and not self.response.fingerprints:
            return None
        return served_model().difference_from(name, self.response.fingerprints)

    def encode(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"


@dataclass
class RowCounts:
    rows: int = 0
    errors: int = 0
    first_error: str = ""

    def add(self, row: OutputRow) -> None:
        self.rows += 1
        if row.failure is not None:
            self.errors += 1
            self.first_error = self.first_error or f"row {self.rows}: {row.failure[:300]!r}"


def id_of(line: InputLine) -> str:
    return ID_PREFIX + line.digest


def flaw_row(line: InputLine, flaw: LineError) -> OutputRow:
    return OutputRow(
        id_of(line), line.custom_id, None, _Error(flaw.code, f"line {line.number} {flaw.message}")
    )


def reply_row(line: InputLine, reply: CallResult, served_model: ServedModel) -> OutputRow:
    """As in OpenAI's batches, an HTTP failure is a response like any other, and `error` stays null."""
    fingerprints = served_model.fingerprints_for(_decode_body(reply.body).model)
    request_id = "_".join(["req", line.digest, *fingerprints])
    return OutputRow(
        id_of(line),
        line.custom_id,
        _Response(reply.status, request_id, msgspec.Raw(reply.body)),
        None,
    )


def _decode_body(body: bytes | msgspec.Raw) -> _Body:
    try:
        return msgspec.json.decode(body, type=_Body)
    except (msgspec.DecodeError, UnicodeDecodeError):  # a stored row may have been edited
        return _Body()


def decode_row(data: bytes) -> OutputRow | None:
    try:
        return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=OutputRow)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def could_start_a_row(data: bytes) -> bool:
    start = b'{"id":"%b' % ID_PREFIX.encode()
    return start.startswith(data[: len(start)])
