"""The rows of an OpenAI batch output: building them, and reading them back to resume.

A row's fields and IDs are a stored format. Later releases must resume an output of this one.
"""

import codecs
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from orchestrator.cli.batch.grpc_caller import CallResult
from orchestrator.cli.batch.input_file import InputLine, LineError
from orchestrator.cli.batch.served_model import ServedModel

ID_PREFIX = "batch_req_v1_"
_ROW_START = b'{"id":"%b' % ID_PREFIX.encode()


class _RowError(msgspec.Struct):
    """A row's `error` object."""

    code: str
    message: str


class _RowResponse(msgspec.Struct):
    """A row's `response` object.

    Its `request_id` is "req", the line's digest, and the fingerprints of the model and adapter that
    served the line, with underscores between them.
    """

    status_code: int
    request_id: str
    body: msgspec.Raw

    @property
    def fingerprints(self) -> list[str]:
        return self.request_id.split("_")[2:]


class _ResponseBody(msgspec.Struct):
    """The parts of a response's body that a batch reads."""

    model: str | None = None
    error: dict[str, Any] = {}


class OutputRow(msgspec.Struct):
    """One line of the output, which is the result of one line of the input."""

    id: str
    custom_id: str | None
    response: _RowResponse | None
    error: _RowError | None  # set for a line that was never sent

    @property
    def failure(self) -> str | None:
        """Why the line failed, or None if it succeeded."""
        if self.error:
            return self.error.message
        if self.response and self.response.status_code != 200:
            return str(_decode_body(self.response.body).error.get("message"))
        return None

    def describe_other_model(self, get_served_model: Callable[[], ServedModel]) -> str | None:
        """Describes the model that wrote this row, or returns None if it may be the served one.

        `get_served_model` can be slow, so it is called only if the row says what wrote it.
        """
        if self.response is None:
            return None
        name = _decode_body(self.response.body).model
        if name is None and not self.response.fingerprints:
            return None
        return get_served_model().describe_mismatch(name, self.response.fingerprints)

    def encode(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"


@dataclass
class RowCounts:
    """The running totals of an output's rows."""

    num_rows: int = 0
    num_errors: int = 0
    first_error: str = ""

    def add(self, row: OutputRow) -> None:
        self.num_rows += 1
        if row.failure is not None:
            self.num_errors += 1
            self.first_error = self.first_error or f"row {self.num_rows}: {row.failure[:300]!r}"


def row_id(line: InputLine) -> str:
    return ID_PREFIX + line.digest


def build_error_row(line: InputLine, error: LineError) -> OutputRow:
    """Builds the row of a line that could not be sent."""
    row_error = _RowError(error.code, f"line {line.number} {error.message}")
    return OutputRow(row_id(line), line.custom_id, response=None, error=row_error)


def build_response_row(line: InputLine, result: CallResult, served_model: ServedModel) -> OutputRow:
    """Builds the row of a line that was sent.

    As in OpenAI's batches, an HTTP failure is a response like any other, and `error` stays null.
    """
    fingerprints = served_model.fingerprints_for(_decode_body(result.body).model)
    request_id = "_".join(["req", line.digest, *fingerprints])
    response = _RowResponse(result.status, request_id, msgspec.Raw(result.body))
    return OutputRow(row_id(line), line.custom_id, response=response, error=None)


def decode_row(data: bytes) -> OutputRow | None:
    """Decodes a stored line, or returns None if it is not a row."""
    try:
        return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=OutputRow)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def could_start_a_row(data: bytes) -> bool:
    return _ROW_START.startswith(data[: len(_ROW_START)])


def _decode_body(body: bytes | msgspec.Raw) -> _ResponseBody:
    try:
        return msgspec.json.decode(body, type=_ResponseBody)
    except (msgspec.DecodeError, UnicodeDecodeError):  # a stored row may have been edited
        return _ResponseBody()
