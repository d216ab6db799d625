"""Reads request traces: Azure's CSV and Mooncake's JSONL, told apart by their content."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain, islice
from pathlib import Path
from typing import Annotated

import dateutil.parser
import msgspec

from baton.errors import ConfigError
from orchestrator.cli.bench.workload import RequestShape

MAX_TOKENS = 10_000_000  # beyond any model's context, and a prompt this long still fits in memory
MOONCAKE_TOKENS_PER_ID = 512
_TIME = "TIMESTAMP"
_INPUT = "ContextTokens"
_OUTPUT = "GeneratedTokens"
_MAX_LINES_ABOVE_HEADER = 20

NumberedLines = Iterator[tuple[int, str]]
_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]


class _MooncakeRow(msgspec.Struct):
    input_length: _Count
    output_length: _Count
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)] | None = None
    hash_ids: tuple[int, ...] | None = None


def read_trace(path: Path, *, timed: bool, limit: int | None = None) -> list[RequestShape]:
    """The first `limit` requests. If `timed`, they are in order of arrival from 0; if not, times are not read."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
            shapes = list(islice(_shapes(lines, timed), limit))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigError(
            f"{path} is not UTF-8 text: unpack it, or save it as UTF-8 CSV or JSONL"
        ) from error
    except (ConfigError, csv.Error) as error:
        raise ConfigError(f"{path}: {error}") from error
    if not shapes:
        raise ConfigError(f"{path} holds no requests")
    shapes.sort(key=lambda shape: shape.arrival_s)
    return [replace(shape, arrival_s=shape.arrival_s - shapes[0].arrival_s) for shape in shapes]


def _shapes(lines: NumberedLines, timed: bool) -> Iterator[RequestShape]:
    first = next(lines, None)
    if first is None:
        return iter(())
    read = _mooncake_shapes if first[1].lstrip().startswith(("{", "[")) else _azure_shapes
    return read(chain([first], lines), timed)


def _mooncake_shapes(lines: NumberedLines, timed: bool) -> Iterator[RequestShape]:
    decoder = msgspec.json.Decoder(_MooncakeRow, strict=False)
    for number, line in lines:
        try:
            row = decoder.decode(line)
        except msgspec.DecodeError as error:
            raise ConfigError(
                f"line {number}: {error}; each line must be one JSON object with timestamp, input_length, "
                "output_length and hash_ids"
            ) from error
        if timed and row.timestamp is None:
            raise ConfigError(f"line {number} has no timestamp; give --rate, which needs none")
        prefix_ids = row.hash_ids or ()
        if prefix_ids and abs(len(prefix_ids) - row.input_length / MOONCAKE_TOKENS_PER_ID) >= 1:
            raise ConfigError(
                f"line {number} has {len(prefix_ids)} hash_ids for {row.input_length} tokens, "
                f"but each must stand for {MOONCAKE_TOKENS_PER_ID}"
            )
        arrival_s = row.timestamp / 1000 if timed and row.timestamp else 0.0
        yield RequestShape(
            row.input_length, row.output_length, arrival_s, prefix_ids, MOONCAKE_TOKENS_PER_ID
        )


def _azure_shapes(lines: NumberedLines, timed: bool) -> Iterator[RequestShape]:
    delimiter, header = _find_header(lines)
    needed = [_INPUT, _OUTPUT, _TIME] if timed else [_INPUT, _OUTPUT]
    for name in needed:
        if (count := header.count(name.lower())) != 1:
            raise ConfigError(f"the header must have one {name} column, not {count}")
    for number, line in lines:
        cells = _cells(line, delimiter)
        if not any(cells):
            continue
        if any(cells[len(header) :]):
            raise ConfigError(
                f"line {number} has {len(cells)} values, but the header has {len(header)}"
            )
        row = dict(zip(header, cells, strict=False))
        input_tokens, output_tokens = (
            _count(number, name, row.get(name.lower(), "")) for name in (_INPUT, _OUTPUT)
        )
        time = row.get(_TIME.lower(), "")
        # or a row of totals would pass for a request when times are not read
        if time and not re.search(r"\d", time):
            raise ConfigError(f"line {number} is no request: its {_TIME} is {time!r}")
        yield RequestShape(input_tokens, output_tokens, _seconds(number, time) if timed else 0.0)


def _find_header(lines: NumberedLines) -> tuple[str, list[str]]:
    """The delimiter, and the column names in lower-case letters. Titles above the header are passed over."""
    for number, line in islice(lines, _MAX_LINES_ABOVE_HEADER):
        if line.startswith("{"):
            raise ConfigError(f"the JSON begins on line {number}; remove the text above it")
        for delimiter in ",;\t|":
            names = [re.sub(r"[\s_-]", "", cell).lower() for cell in _cells(line, delimiter)]
            if _INPUT.lower() in names or _OUTPUT.lower() in names:
                return delimiter, names
    raise ConfigError(
        f"neither an Azure CSV, with the header {_TIME},{_INPUT},{_OUTPUT}, nor Mooncake JSONL, with an object a line"
    )


def _cells(line: str, delimiter: str) -> list[str]:
    return [
        cell.strip()
        for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    ]


def _count(line_number: int, column: str, cell: str) -> int:
    # 374.0 is how a column of floats is saved. 1.000 and 1,000 are one in some countries and a thousand in others.
    whole = re.fullmatch(r"(\d{1,9})([.,]00?)?", cell)
    if not whole or int(whole[1]) > MAX_TOKENS:
        raise ConfigError(
            f"line {line_number}: {column} is {cell!r}; it must be a whole number from 0 to {MAX_TOKENS}, "
            "in plain digits"
        )
    return int(whole[1])


def _seconds(line_number: int, cell: str) -> float:
    try:
        moment = _moment(cell)
    except (ValueError, OverflowError) as error:
        raise ConfigError(
            f"line {line_number}: {_TIME} is {cell!r}, which is no whole date, or could be several; "
            "write it as 2024-01-31 18:15:46.68, or give --rate, which needs no times"
        ) from error
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _moment(cell: str) -> datetime:
    """A date that is not ISO's must come out the same under opposite guesses at its order and its missing parts."""
    with suppress(ValueError):
        return datetime.fromisoformat(cell)
    one = dateutil.parser.parse(cell, default=datetime(2000, 1, 1))
    if one != dateutil.parser.parse(
        cell, default=datetime(2004, 3, 3), dayfirst=True, yearfirst=True
    ):
        raise ValueError(cell)
    return one
