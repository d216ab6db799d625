"""The `RowStore` for an object store, such as S3, which cannot append to a file."""

import io
import posixpath
import secrets
import time
from collections.abc import Iterator

from baton.errors import BatonError, ConfigError
from orchestrator.cli.batch.storage import Location

FOLDER_SUFFIX = ".baton-parts-v1"
SAVE_INTERVAL_S = 5.0
BLOCK_BYTES = 8 << 20


class MultipartOutput:
    """An output that is saved as parts in a folder beside it, which are joined at the end.

    A part is named after the number of rows before it. So each part leads to the next, and the
    folder never has to be listed.
    """

    def __init__(self, target: Location) -> None:
        self._name = target.name
        self._store = target.store
        self._path = target.path
        self._folder = self._path + FOLDER_SUFFIX
        if self._name.endswith("/") or self._store.isdir(self._path):
            raise ConfigError(f"{self._name} is a folder")
        self._num_saved_rows = 0
        self._unsaved = bytearray()
        self._save_at = 0.0

    def read_stored(self) -> Iterator[bytes]:
        """Yields the lines of the output itself, and then the whole rows of each part."""
        self._num_saved_rows = 0
        for data in self._read_lines(self._path):
            self._num_saved_rows += _is_whole_row(data)
            yield data
        while True:
            start = self._num_saved_rows
            for data in filter(_is_whole_row, self._read_lines(self._part_path(start))):
                self._num_saved_rows += 1
                yield data
            if self._num_saved_rows == start:
                return

    def prepare(self) -> None:
        # Without this check, a misspelt bucket would be created.
        if self._store.isdir(posixpath.dirname(self._path)):
            self._store.makedirs(self._folder, exist_ok=True)
        # Writing now shows that the store can be written to. It also clears a part whose run was
        # killed within the part's first row.
        self._store.pipe_file(self._part_path(self._num_saved_rows), b"")
        self._store.rm_file(self._part_path(self._num_saved_rows))

    def append(self, data: bytes) -> None:
        self._unsaved += data
        if len(self._unsaved) >= BLOCK_BYTES:
            self._save()

    def save_if_due(self) -> None:
        if time.monotonic() >= self._save_at:
            self._save()

    def finish(self) -> None:
        self._save()
        self._store.invalidate_cache()
        if not self._store.exists(self._folder):
            return
        # The parts are joined under another name, because closing a file publishes it even if it
        # is incomplete.
        joined_path = f"{self._folder}/joined-{secrets.token_hex(4)}"
        num_rows = self._num_saved_rows
        with self._store.open(joined_path, "wb", block_size=BLOCK_BYTES) as file:
            for data in filter(_is_whole_row, self.read_stored()):
                file.write(data)
        if self._num_saved_rows < num_rows:
            raise BatonError(f"parts of {self._name} have gone missing; is another run writing it?")
        self._store.mv(joined_path, self._path)
        self._store.rm(self._folder, recursive=True)

    def close(self) -> None:
        self._save()

    def _save(self) -> None:
        """Writes the unsaved rows as the next part."""
        data = bytes(self._unsaved)
        # The buffer is emptied first, so that `close` does not repeat a failed save.
        self._unsaved = bytearray()
        if not data:
            return
        part = self._part_path(self._num_saved_rows)
        if self._exists(part):
            raise ConfigError(f"another run is writing {self._name}")
        self._store.pipe_file(part, data)
        self._num_saved_rows += data.count(b"\n")
        self._save_at = time.monotonic() + SAVE_INTERVAL_S

    def _part_path(self, num_rows_before: int) -> str:
        return f"{self._folder}/{num_rows_before:012d}.jsonl"

    def _exists(self, path: str) -> bool:
        self._store.invalidate_cache()
        try:
            # fsspec's `exists` would mistake a store that is down for a file that is absent.
            self._store.info(path)
        except FileNotFoundError:
            return False
        return True

    def _read_lines(self, path: str) -> Iterator[bytes]:
        if self._exists(path):
            with self._store.open(path, "rb", block_size=BLOCK_BYTES) as file:
                # fsspec's own readline copies a block for every line.
                yield from io.BufferedReader(file)


def _is_whole_row(data: bytes) -> bool:
    return data.endswith(b"\n") and not data.isspace()
