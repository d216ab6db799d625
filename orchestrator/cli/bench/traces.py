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
# These are the columns of Azure's CSV.
_TIME = "TIMESTAMP"
_INPUT = "ContextTokens"
_OUTPUT = "GeneratedTokens"
_MAX_LINES_ABOVE_HEADER = 20

NumberedLines = Iterator[tuple[int, str]]
_TokenCount = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]


class _MooncakeRow(msgspec.Struct):
    """A line of a Mooncake trace. Its `timestamp` is in milliseconds."""

    input_length: _TokenCount
    output_length: _TokenCount
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)] | None = None
    hash_ids: tuple[int, ...] | None = None


def read_trace(path: Path, *, timed: bool, limit: int | None = None) -> list[RequestShape]:
    """Reads the first `limit` requests of a trace.

    If `timed`, they are sorted by arrival, and the first is at 0. If not, times are not read.
    """
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
            shapes = list(islice(_parse_trace(lines, timed), limit))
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


def _parse_trace(lines: NumberedLines, timed: bool) -> Iterator[RequestShape]:
    first = next(lines, None)
    if first is None:
        return iter(())
    _, first_line = first
    is_json = first_line.lstrip().startswith(("{", "["))
    parse = _parse_mooncake if is_json else _parse_azure
    return parse(chain([first], lines), timed)


def _parse_mooncake(lines: NumberedLines, timed: bool) -> Iterator[RequestShape]:
    decoder = msgspec.json.Decoder(_MooncakeRow, strict=False)
    for number, line in lines:
        try:
            row = decoder.decode(line)
        except msgspec.DecodeError as error:
            raise ConfigError(
                f"line {number}: {error}; each line must be one JSON object with timestamp, "
                "input_length, output_length and hash_ids"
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
            input_tokens=row.input_length,
            output_tokens=row.output_length,
            arrival_s=arrival_s,
            prefix_ids=prefix_ids,
            tokens_per_id=MOONCAKE_TOKENS_PER_ID,
        )


def _parse_azure(lines: NumberedLines, timed: bool) -> Iterator[RequestShape]:
    delimiter, header = _find_header(lines)
    needed = [_INPUT, _OUTPUT, _TIME] if timed else [_INPUT, _OUTPUT]
    for name in needed:
        count = header.count(name.lower())
        if count != 1:
            raise ConfigError(f"the header must have one {name} column, not {count}")
    for number, line in lines:
        cells = _split_cells(line, delimiter)
        if not any(cells):
            continue
        if any(cells[len(header) :]):
            raise ConfigError(
                f"line {number} has {len(cells)} values, but the header has {len(header)}"
            )
        row = dict(zip(header, cells, strict=False))
        input_tokens = _parse_count(number, _INPUT, row.get(_INPUT.lower(), ""))
        output_tokens = _parse_count(number, _OUTPUT, row.get(_OUTPUT.lower(), ""))
        time = row.get(_TIME.lower(), "")
        # Without this check, a row of totals would pass for a request when times are not read.
        if time and not re.search(r"\d", time):
            raise ConfigError(f"line {number} is no request: its {_TIME} is {time!r}")
        arrival_s = _parse_seconds(number, time) if timed else 0.0
        yield RequestShape(input_tokens, output_tokens, arrival_s)


def _find_header(lines: NumberedLines) -> tuple[str, list[str]]:
    """Reads up to the CSV's header, and returns its delimiter and its column names.

    The names are in lower case, without spaces, hyphens or underscores. Titles above are skipped.
    """
    for number, line in islice(lines, _MAX_LINES_ABOVE_HEADER):
        if line.startswith("{"):
            raise ConfigError(f"the JSON begins on line {number}; remove the text above it")
        for delimiter in ",;\t|":
            names = [re.sub(r"[\s_-]", "", cell).lower() for cell in _split_cells(line, delimiter)]
            if _INPUT.lower() in names or _OUTPUT.lower() in names:
                return delimiter, names
    raise ConfigError(
        f"neither an Azure CSV, with the header {_TIME},{_INPUT},{_OUTPUT}, "
        "nor Mooncake JSONL, with an object a line"
    )


def _split_cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _parse_count(line_number: int, column: str, cell: str) -> int:
    # 374.0 is accepted, since a column of floats is saved so. 1.000 and 1,000 are refused: they are
    # one in some countries and a thousand in others.
    whole = re.fullmatch(r"(\d{1,9})([.,]00?)?", cell)
    if not whole or int(whole[1]) > MAX_TOKENS:
        raise ConfigError(
            f"line {line_number}: {column} is {cell!r}; "
            f"it must be a whole number from 0 to {MAX_TOKENS}, in plain digits"
        )
    return int(whole[1])


def _parse_seconds(line_number: int, cell: str) -> float:
    """Returns a date as POSIX seconds. One without a time zone is taken as UTC."""
    try:
        moment = _parse_date(cell)
    except (ValueError, OverflowError) as error:
        raise ConfigError(
            f"line {line_number}: {_TIME} is {cell!r}, which is no whole date, "
            "or could be several; write it as 2024-01-31 18:15:46.68, "
            "or give --rate, which needs no times"
        ) from error
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _parse_date(cell: str) -> datetime:
    """Parses a date, and raises ValueError if it is ambiguous.

    One that is not in ISO's format is parsed twice, under opposite assumptions about the order of
    its parts and about those that are missing. The two results must agree.
    """
    with suppress(ValueError):
        return datetime.fromisoformat(cell)
    first = dateutil.parser.parse(cell, default=datetime(2000, 1, 1))
    other = dateutil.parser.parse(cell, default=datetime(2004, 3, 3), dayfirst=True, yearfirst=True)
    if first != other:
        raise ValueError(cell)
    return first
