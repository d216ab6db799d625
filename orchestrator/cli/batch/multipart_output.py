"""An output on a store that cannot append: rows are saved in parts, which are joined at the end."""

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
    """A part is named after the number of rows before it, so each leads to the next and nothing has to be listed."""

    def __init__(self, target: Location) -> None:
        self._name = target.name
        self._store = target.store
        self._path = target.path
        self._folder = self._path + FOLDER_SUFFIX
        if self._name.endswith("/") or self._store.isdir(self._path):
            raise ConfigError(f"{self._name} is a folder")
        self._num_saved = 0
        self._unsaved = bytearray()
        self._save_at = 0.0

    def stored(self) -> Iterator[bytes]:
        self._num_saved = 0
        for data in self._lines_of(self._path):
            self._num_saved += _is_row(data)
            yield data
        while True:
            start = self._num_saved
            for data in filter(_is_row, self._lines_of(self._part(start))):
                self._num_saved += 1
                yield data
            if self._num_saved == start:
                return

    def prepare(self) -> None:
        # or a misspelt bucket would be created
        if self._store.isdir(posixpath.dirname(self._path)):
            self._store.makedirs(self._folder, exist_ok=True)
        # Shows now that the store can be written to, and clears a part that was killed within its first row.
        self._store.pipe_file(self._part(self._num_saved), b"")
        self._store.rm_file(self._part(self._num_saved))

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
        # Under another name first, because closing a file publishes it even if it is incomplete.
        joined = f"{self._folder}/joined-{secrets.token_hex(4)}"
        num_rows = self._num_saved
        with self._store.open(joined, "wb", block_size=BLOCK_BYTES) as file:
            for data in filter(_is_row, self.stored()):
                file.write(data)
        if self._num_saved < num_rows:
            raise BatonError(f"parts of {self._name} have gone missing; is another run writing it?")
        self._store.mv(joined, self._path)
        self._store.rm(self._folder, recursive=True)

    def close(self) -> None:
        self._save()

    def _save(self) -> None:
        # first, so that closing does not repeat a failed save
        data, self._unsaved = bytes(self._unsaved), bytearray()
        if not data:
            return
        part = self._part(self._num_saved)
        if self._has(part):
            raise ConfigError(f"another run is writing {self._name}")
        self._store.pipe_file(part, data)
        self._num_saved += data.count(b"\n")
        self._save_at = time.monotonic() + SAVE_INTERVAL_S

    def _part(self, num_before: int) -> str:
        return f"{self._folder}/{num_before:012d}.jsonl"

    def _has(self, path: str) -> bool:
        self._store.invalidate_cache()
        try:
            # `exists` would take a store that is down for a file that is absent
            self._store.info(path)
        except FileNotFoundError:
            return False
        return True

    def _lines_of(self, path: str) -> Iterator[bytes]:
        if self._has(path):
            with self._store.open(path, "rb", block_size=BLOCK_BYTES) as file:
                # fsspec's own readline copies a block for every line
                yield from io.BufferedReader(file)


def _is_row(data: bytes) -> bool:
    return data.endswith(b"\n") and not data.isspace()
