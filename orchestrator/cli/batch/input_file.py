"""Reads an OpenAI batch input (JSONL) a line at a time, so that its size does not matter.

A bad line does not stop the batch: it is read as a `LineError`, and gets an error row.
"""

import hashlib
import re
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
from fsspec.core import OpenFile

from baton.errors import ConfigError
from baton.protobuf import MAX_REQUEST_BYTES
from orchestrator.cli.batch.disk_map import DiskMap
from orchestrator.cli.batch.storage import Location, storage_errors

MAX_LINE_BYTES = MAX_REQUEST_BYTES - (1 << 20)  # so that whatever is read can be sent
_PADDING = " \t\n\ufeff"  # concatenated files have a BOM at each seam
_EXCERPT_BYTES = 40
_JSON_ERRORS = (msgspec.DecodeError, RecursionError)
# This matches a route as OpenAI, Azure and LiteLLM spell it. Only the path counts: no host in a
# line is ever called.
_ROUTE = re.compile(
    r"(https?://[^/]+)?/?(azure/)?(openai/)?(v1/)?((deployments|engines)/(?P<deployment>[^?]+?)/)?"
    r"(?P<route>chat/completions|completions|embeddings|rerank)/?(\?.*)?"
)


@dataclass(frozen=True)
class BatchRequest:
    """The call that a valid line asks for. The body's values stay encoded, for the server."""

    custom_id: str
    url: str
    body: dict[str, msgspec.Raw]


@dataclass(frozen=True)
class LineError:
    """Why a line cannot be sent."""

    code: str
    message: str  # the rest of a sentence that begins "line 7"


@dataclass(frozen=True)
class InputLine:
    """One line of the input that is not blank."""

    index: int  # among the lines that are not blank, from 0
    number: int  # as an editor counts
    digest: str  # of the index and the text; a stored row is matched to its line by this
    num_bytes: int
    custom_id: str | None
    content: BatchRequest | LineError


@dataclass(frozen=True)
class InputSummary:
    """What a first pass over the whole input has found."""

    num_lines: int
    only_model: str | None  # set if every request names the same model


class _LineFields(msgspec.Struct):
    """A line's fields, before they are checked."""

    custom_id: Any = None
    method: Any = None
    url: Any = None
    body: msgspec.Raw = msgspec.Raw(b"null")

    @property
    def custom_id_text(self) -> str | None:
        return str(self.custom_id) if type(self.custom_id) in (str, int) else None


def scan_input(source: Location) -> InputSummary:
    """Reads the whole input, and refuses a file that is not a batch file at all."""
    if source.is_local and Path(source.path).exists() and not Path(source.path).is_file():
        raise ConfigError(f"{source.name} is not a regular file")
    num_lines = 0
    first = None
    models: set[str | None] = set()
    for line in _parse_lines(source):
        num_lines += 1
        first = first or line
        if isinstance(line.content, BatchRequest) and len(models) < 2:
            models.add(_parse_model(line.content))
    if first is None:
        raise ConfigError(f"{source.name} is empty")
    if not models:
        assert isinstance(first.content, LineError)
        raise ConfigError(
            f"{source.name} has no batch request on any line; "
            f"line {first.number} {first.content.message}"
        )
    return InputSummary(num_lines, only_model=models.pop() if len(models) == 1 else None)


def read_lines(source: Location) -> Generator[InputLine, None, None]:
    """Yields the input's lines. One that repeats an earlier `custom_id` becomes an error."""
    with closing(DiskMap()) as first_uses:
        for line in _parse_lines(source):
            if isinstance(line.content, BatchRequest):
                first_use = first_uses.setdefault(line.content.custom_id, line.number)
                if first_use != line.number:
                    error = LineError("duplicate_custom_id", f"has line {first_use}'s custom_id")
                    line = replace(line, content=error)
            yield line


def _parse_lines(source: Location) -> Iterator[InputLine]:
    too_long = LineError("line_too_long", f"is longer than {MAX_LINE_BYTES >> 20} MiB")
    for index, (number, data, is_too_long) in enumerate(_read_raw_lines(source)):
        if index == 0 and (data == b"[" or (data.startswith(b"[") and data.endswith(b","))):
            raise ConfigError(
                f"{source.name} is a JSON array, not one object a line; `jq -c '.[]'` converts it"
            )
        # Stored outputs hold this digest, so its formula can never change.
        digest = hashlib.sha256(b"%d:%b" % (index, data)).hexdigest()[:32]
        content = too_long if is_too_long else _parse_line(data)
        if isinstance(content, BatchRequest):
            custom_id: str | None = content.custom_id
        else:
            custom_id = _salvage_custom_id(data)
        yield InputLine(
            index=index,
            number=number,
            digest=digest,
            num_bytes=len(data),
            custom_id=custom_id,
            content=content,
        )


def _read_raw_lines(source: Location) -> Iterator[tuple[int, bytes, bool]]:
    """Yields the number and text of each line that is not blank, and whether it is too long.

    Of a line that is too long, only the start is kept in memory.
    """
    text_file = OpenFile(
        source.store,
        source.path,
        mode="rt",
        compression="infer",
        encoding="utf-8-sig",
        errors="surrogateescape",
    )
    with storage_errors(f"cannot read {source.name}"), text_file as file:
        for number, text in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), ""), start=1):
            rest = text
            was_cut = False
            while len(rest) > MAX_LINE_BYTES and not rest.endswith("\n"):
                rest = file.readline(MAX_LINE_BYTES + 1)
                was_cut = True
            data = text.strip(_PADDING).encode(errors="surrogateescape")
            if data or was_cut:
                yield number, data, was_cut or len(data) > MAX_LINE_BYTES


def _parse_line(data: bytes) -> BatchRequest | LineError:
    try:
        return _build_request(msgspec.json.decode(data.decode(), type=_LineFields))
    except UnicodeDecodeError:
        return LineError("invalid_encoding", "is not UTF-8; save the file as UTF-8")
    except msgspec.ValidationError:
        message = "is not an object with a custom_id, a url and a body that is an object too"
        return LineError("invalid_request", message)
    except _JSON_ERRORS as error:
        message = f"is not one JSON object{_quote_near(error, data)}; check its quotes and brackets"
        return LineError("invalid_json_line", message)


def _build_request(fields: _LineFields) -> BatchRequest | LineError:
    """Checks a line's fields, and rewrites a known route in the server's spelling."""
    custom_id = fields.custom_id_text
    if custom_id is None:
        return LineError("invalid_request", "needs a custom_id: a string that no other line has")
    if fields.method is not None and str(fields.method).upper() != "POST":
        message = "has a method other than POST; write POST, or leave it out"
        return LineError("invalid_request", message)
    if not isinstance(fields.url, str):
        return LineError("invalid_request", "needs a url, such as /v1/chat/completions")
    body = msgspec.json.decode(fields.body, type=dict[str, msgspec.Raw])
    match = _ROUTE.fullmatch(fields.url.strip())
    if match is None:
        return BatchRequest(custom_id, fields.url, body)  # the server says which routes it has
    if match["deployment"]:
        body.setdefault("model", msgspec.Raw(msgspec.json.encode(match["deployment"])))
    return BatchRequest(custom_id, f"/v1/{match['route']}", body)


def _quote_near(error: Exception, data: bytes) -> str:
    """Quotes the text around a JSON error, as a clause for its message.

    The decoder gives only an offset, which does not show that the fault is a NaN, a curly quote or
    a comment.
    """
    offset = re.search(r"\(byte (\d+)\)", str(error))
    if offset is None:
        return ""
    start = max(int(offset[1]) - _EXCERPT_BYTES // 2, 0)
    return f", near {data[start : start + _EXCERPT_BYTES].decode(errors='ignore')!r}"


def _salvage_custom_id(data: bytes) -> str | None:
    """Returns the `custom_id` of an invalid line, if that much can be read."""
    try:
        return msgspec.json.decode(data, type=_LineFields).custom_id_text
    except (*_JSON_ERRORS, UnicodeDecodeError):
        return None


def _parse_model(request: BatchRequest) -> str | None:
    try:
        return msgspec.json.decode(request.body.get("model", b"null"), type=str)
    except _JSON_ERRORS:
        return None
