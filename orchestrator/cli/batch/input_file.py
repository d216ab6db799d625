"""Reads an OpenAI batch input, a line at a time."""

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
_PADDING = " \t\n\ufeff"  # files that were joined have a BOM at each seam
_EXCERPT_BYTES = 40
_JSON_ERRORS = (msgspec.DecodeError, RecursionError)
# A route as OpenAI, Azure and LiteLLM spell it. Only the path counts: no host in a line is ever called.
_ROUTE = re.compile(
    r"(https?://[^/]+)?/?(azure/)?(openai/)?(v1/)?((deployments|engines)/(?P<deployment>[^?]+?)/)?"
    r"(?P<route>chat/completions|completions|embeddings|rerank)/?(\?.*)?"
)


@dataclass(frozen=True)
class BatchRequest:
    custom_id: str
    url: str
    body: dict[str, msgspec.Raw]


class _Fields(msgspec.Struct):
    """A line's fields before they are checked."""

    custom_id: Any = None
    method: Any = None
    url: Any = None
    body: msgspec.Raw = msgspec.Raw(b"null")

    @property
    def id_text(self) -> str | None:
        return str(self.custom_id) if type(self.custom_id) in (str, int) else None


@dataclass(frozen=True)
class LineError:
    code: str
    message: str


@dataclass(frozen=True)
class InputLine:
    index: int  # among the lines that are not blank, from 0
    number: int  # as an editor counts
    digest: str
    size: int
    custom_id: str | None
    content: BatchRequest | LineError


@dataclass(frozen=True)
class InputSummary:
    num_lines: int
    only_model: str | None  # if every call names the same one


def survey(source: Location) -> InputSummary:
    """Reads the whole input, and refuses what is not a batch file at all."""
    if source.is_local and Path(source.path).exists() and not Path(source.path).is_file():
        raise ConfigError(f"{source.name} is not a regular file")
    num_lines = 0
    first = None
    models: set[str | None] = set()
    for line in _parsed_lines(source):
        num_lines = num_lines + 1
        first = first or line
        if isinstance(line.content, BatchRequest) and len(models) < 2:
            models.add(_model_of(line.content))
    if first is None:
        raise ConfigError(f"{source.name} is empty")
    if not models:
        assert isinstance(first.content, LineError)
        raise ConfigError(
            f"{source.name} has no batch request on any line; line {first.number} {first.content.message}"
        )
    return InputSummary(num_lines, models.pop() if len(models) == 1 else None)


def read_lines(source: Location) -> Generator[InputLine, None, None]:
    with closing(DiskMap()) as first_uses:
        for line in _parsed_lines(source):
            if isinstance(line.content, BatchRequest):
                first_use = first_uses.setdefault(line.content.custom_id, line.number)
                if first_use != line.number:
                    line = replace(
                        line,
                        content=LineError(
                            "duplicate_custom_id", f"has line {first_use}'s custom_id"
                        ),
                    )
            yield line


def _parsed_lines(source: Location) -> Iterator[InputLine]:
    for index, (number, data, is_too_long) in enumerate(_filled_lines(source)):
        if index == 0 and (data == b"[" or (data.startswith(b"[") and data.endswith(b","))):
            raise ConfigError(
                f"{source.name} is a JSON array, not one object a line; `jq -c '.[]'` converts it"
            )
        # Stored outputs hold this digest, so it can never change.
        digest = hashlib.sha256(b"%d:%b" % (index, data)).hexdigest()[:32]
        too_long = LineError("line_too_long", f"is longer than {MAX_LINE_BYTES >> 20} MiB")
        content = too_long if is_too_long else _parse(data)
        custom_id = content.custom_id if isinstance(content, BatchRequest) else _custom_id_of(data)
        yield InputLine(index, number, digest, len(data), custom_id, content)


def _filled_lines(source: Location) -> Iterator[tuple[int, bytes, bool]]:
    """The number and the text of each line that is not blank, and whether it is over the limit."""
    text_file = OpenFile(
        source.store, source.path, "rt", "infer", encoding="utf-8-sig", errors="surrogateescape"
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


def _parse(data: bytes) -> BatchRequest | LineError:
    try:
        return _call_from(msgspec.json.decode(data.decode(), type=_Fields))
    except UnicodeDecodeError:
        return LineError("invalid_encoding", "is not UTF-8; save the file as UTF-8")
    except msgspec.ValidationError:
        return LineError(
            "invalid_request",
            "is not an object with a custom_id, a url and a body that is an object too",
        )
    except _JSON_ERRORS as error:
        return LineError(
            "invalid_json_line",
            f"is not one JSON object{_text_at(error, data)}; check its quotes and brackets",
        )


def _call_from(fields: _Fields) -> BatchRequest | LineError:
    if fields.id_text is None:
        return LineError("invalid_request", "needs a custom_id: a string that no other line has")
    if fields.method is not None and str(fields.method).upper() != "POST":
        return LineError(
            "invalid_request", "has a method other than POST; write POST, or leave it out"
        )
    if not isinstance(fields.url, str):
        return LineError("invalid_request", "needs a url, such as /v1/chat/completions")
    body = msgspec.json.decode(fields.body, type=dict[str, msgspec.Raw])
    match = _ROUTE.fullmatch(fields.url.strip())
    if match is None:
        return BatchRequest(fields.id_text, fields.url, body)  # the server says which routes it has
    if match["deployment"]:
        body.setdefault("model", msgspec.Raw(msgspec.json.encode(match["deployment"])))
    return BatchRequest(fields.id_text, f"/v1/{match['route']}", body)


def _text_at(error: Exception, data: bytes) -> str:
    """The decoder gives only an offset, which does not show a NaN, a curly quote or a comment for what it is."""
    offset = re.search(r"\(byte (\d+)\)", str(error))
    if offset is None:
        return ""
    start = max(int(offset[1]) - _EXCERPT_BYTES // 2, 0)
    return f", near {data[start : start + _EXCERPT_BYTES].decode(errors='ignore')!r}"


def _custom_id_of(data: bytes) -> str | None:
    try:
        return msgspec.json.decode(data, type=_Fields).id_text
    except (*_JSON_ERRORS, UnicodeDecodeError):
        return None


def _model_of(call: BatchRequest) -> str | None:
    try:
        return msgspec.json.decode(call.body.get("model", b"null"), type=str)
    except _JSON_ERRORS:
        return None
