"""Puts rows into the output in the input's order, after those that earlier runs left there."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Protocol

from fsspec.utils import infer_compression

from baton.errors import BatonError, ConfigError
from orchestrator.cli.batch.appended_output import AppendedOutput
from orchestrator.cli.batch.disk_map import DiskMap
from orchestrator.cli.batch.input_file import InputLine
from orchestrator.cli.batch.multipart_output import FOLDER_SUFFIX, MultipartOutput
from orchestrator.cli.batch.output_rows import (
    ID_PREFIX,
    OutputRow,
    RowCounts,
    could_start_a_row,
    decode_row,
    id_of,
)
from orchestrator.cli.batch.served_model import ServedModel
from orchestrator.cli.batch.storage import Location, storage_errors


class RowStore(Protocol):
    def stored(self) -> Iterator[bytes]:
        """The lines that are there. One that a kill has torn has no line end."""

    def prepare(self) -> None:
        """Drops what is torn. It comes after `stored` and before `append`."""

    def append(self, data: bytes) -> None: ...

    def save_if_due(self) -> None: ...

    def finish(self) -> None:
        """Makes the output whole under its own name."""

    def close(self) -> None:
        """Saves what has been appended."""


class BatchOutput:
    def __init__(self, target: Location) -> None:
        if infer_compression(target.path):
            raise ConfigError(
                f"{target.name}: the output is not compressed, so give it a name such as out.jsonl"
            )
        self.tally = RowCounts()
        self._name = target.name
        self._traces = (
            "this one"
            if target.is_local
            else f"this one and the folder {target.name}{FOLDER_SUFFIX}"
        )
        with self._write_errors(ConfigError):
            self._store: RowStore = (
                AppendedOutput(target) if target.is_local else MultipartOutput(target)
            )
        self._early_rows = DiskMap()  # by index: those that wait for a slower one before them

    def skip_answered(
        self, lines: Iterator[InputLine], served_model: Callable[[], ServedModel]
    ) -> None:
        """Takes from `lines` one for each stored row, and refuses a file of another input or another model."""
        with storage_errors(f"cannot read {self._name}"):
            for data in self._store.stored():
                is_torn = not data.endswith(b"\n") and (self.tally.rows or could_start_a_row(data))
                if not is_torn and not data.isspace():
                    row = self._checked(decode_row(data), next(lines, None))
                    self._require_same_model(row, served_model)
                    self.tally.add(row)

    def prepare(self) -> None:
        with self._write_errors(ConfigError):
            self._store.prepare()

    def add(self, index: int, row: OutputRow) -> None:
        if index != self.tally.rows:
            self._early_rows.setdefault(index, row.encode())
            return
        self._append(row)
        while data := self._early_rows.pop(self.tally.rows):
            early_row = decode_row(data)
            assert early_row
            self._append(early_row)

    def save_if_due(self) -> None:
        with self._write_errors():
            self._store.save_if_due()

    def finish(self) -> None:
        with self._write_errors():
            self._store.finish()

    def close(self) -> None:
        self._early_rows.close()
        with self._write_errors():
            self._store.close()

    def _append(self, row: OutputRow) -> None:
        with self._write_errors():
            self._store.append(row.encode())
        self.tally.add(row)

    def _checked(self, row: OutputRow | None, line: InputLine | None) -> OutputRow:
        if row is None or not row.id.startswith(ID_PREFIX):
            cause = "was not written by `baton batch`"
        elif line is None:
            cause = "is beyond the end of the input"
        elif row.id != id_of(line):
            cause = f"does not answer line {line.number} of the input as it is now"
        else:
            return row
        raise ConfigError(
            f"{self._name} is not this input's output: its row {self.tally.rows + 1} {cause}. "
            f"Name another output, or remove {self._traces}"
        )

    def _require_same_model(self, row: OutputRow, served_model: Callable[[], ServedModel]) -> None:
        if other := row.other_model(served_model):
            raise ConfigError(
                f"{self._name} holds another model's answers: its row {self.tally.rows + 1} came from {other}. "
                f"Resume with the model and settings that began it, name another output, or remove {self._traces}"
            )

    def _write_errors(self, kind: type[BatonError] = BatonError) -> AbstractContextManager[None]:
        return storage_errors(f"cannot write {self._name}", kind)
