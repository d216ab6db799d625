"""Writes a batch's rows in the input's order, after those that earlier runs left in the output."""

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
    row_id,
)
from orchestrator.cli.batch.served_model import ServedModel
from orchestrator.cli.batch.storage import Location, storage_errors


class RowStore(Protocol):
    """The storage behind an output: `AppendedOutput` on a disk, `MultipartOutput` elsewhere."""

    def read_stored(self) -> Iterator[bytes]:
        """Yields the lines that earlier runs left. One that a kill has torn has no line end."""

    def prepare(self) -> None:
        """Drops a torn last line. Call it after `read_stored` and before `append`."""

    def append(self, data: bytes) -> None: ...

    def save_if_due(self) -> None:
        """Saves what has been appended, unless it is too soon after the last save."""

    def finish(self) -> None:
        """Makes the output whole under its own name."""

    def close(self) -> None:
        """Saves what has been appended, so that a rerun resumes after it."""


class BatchOutput:
    """A batch's output. It takes rows in any order, and stores them in the input's order."""

    def __init__(self, target: Location) -> None:
        if infer_compression(target.path):
            raise ConfigError(
                f"{target.name}: the output is not compressed, so give it a name such as out.jsonl"
            )
        self.counts = RowCounts()  # of the rows that are in the store
        self._name = target.name
        self._files_to_remove = "this one"  # for messages: what a fresh start needs removed
        if not target.is_local:
            self._files_to_remove += f" and the folder {target.name}{FOLDER_SUFFIX}"
        store_class = AppendedOutput if target.is_local else MultipartOutput
        with self._write_errors(ConfigError):
            self._store: RowStore = store_class(target)
        # These rows wait for a slower line before them. The key is the line's index.
        self._early_rows = DiskMap()

    def skip_finished_lines(
        self, lines: Iterator[InputLine], get_served_model: Callable[[], ServedModel]
    ) -> None:
        """Advances `lines` past those that have a stored row, and counts the rows.

        It refuses an output that belongs to another input or another model.
        """
        with storage_errors(f"cannot read {self._name}"):
            for data in self._store.read_stored():
                # Without a line end, only what may be a row counts as torn. Another file's text
                # must be refused, and not truncated.
                may_be_row = self.counts.num_rows > 0 or could_start_a_row(data)
                is_torn = may_be_row and not data.endswith(b"\n")
                if is_torn or data.isspace():
                    continue
                row = self._require_row_of_line(decode_row(data), next(lines, None))
                self._require_same_model(row, get_served_model)
                self.counts.add(row)

    def prepare(self) -> None:
        """Makes the output ready for `add`. Call it after `skip_finished_lines`."""
        with self._write_errors(ConfigError):
            self._store.prepare()

    def add(self, index: int, row: OutputRow) -> None:
        """Stores the row of the line at `index`, or keeps it until the rows before it have come."""
        if index != self.counts.num_rows:
            self._early_rows.setdefault(index, row.encode())
            return
        self._append(row)
        while data := self._early_rows.pop(self.counts.num_rows):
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
        self.counts.add(row)

    def _require_row_of_line(self, row: OutputRow | None, line: InputLine | None) -> OutputRow:
        """Returns a stored row if it was written for `line`, and raises if not."""
        if row is None or not row.id.startswith(ID_PREFIX):
            cause = "was not written by `baton batch`"
        elif line is None:
            cause = "is beyond the end of the input"
        elif row.id != row_id(line):
            cause = f"does not answer line {line.number} of the input as it is now"
        else:
            return row
        raise ConfigError(
            f"{self._name} is not this input's output: its row {self.counts.num_rows + 1} {cause}. "
            f"Name another output, or remove {self._files_to_remove}"
        )

    def _require_same_model(
        self, row: OutputRow, get_served_model: Callable[[], ServedModel]
    ) -> None:
        if other := row.describe_other_model(get_served_model):
            raise ConfigError(
                f"{self._name} holds another model's answers: "
                f"its row {self.counts.num_rows + 1} came from {other}. "
                "Resume with the model and settings that began it, name another output, "
                f"or remove {self._files_to_remove}"
            )

    def _write_errors(
        self, error_class: type[BatonError] = BatonError
    ) -> AbstractContextManager[None]:
        return storage_errors(f"cannot write {self._name}", error_class)
