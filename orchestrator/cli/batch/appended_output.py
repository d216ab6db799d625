"""The `RowStore` for a local or mounted file system."""

import fcntl
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from baton.errors import ConfigError
from orchestrator.cli.batch.storage import Location

log = logging.getLogger("baton")


class AppendedOutput:
    """An output file that rows are appended to, with a lock that keeps a second run out."""

    def __init__(self, target: Location) -> None:
        path = Path(target.path)
        if path.exists() and not path.is_file():
            raise ConfigError(f"{target.name} is not a regular file")
        self._file = path.open("a+b")
        self._whole_bytes = 0  # where the last whole stored line ends
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise ConfigError(f"another run is writing {target.name}") from None
        except OSError as error:  # some network file systems have no locks
            log.warning(
                "Cannot lock %s (%s), so start only one run on it at a time",
                target.name,
                error.strerror,
            )

    def read_stored(self) -> Iterator[bytes]:
        self._file.seek(0)
        for data in self._file:
            if data.endswith(b"\n"):
                self._whole_bytes += len(data)
            yield data

    def prepare(self) -> None:
        self._file.truncate(self._whole_bytes)
        self._file.seek(self._whole_bytes)

    def append(self, data: bytes) -> None:
        self._file.write(data)

    def save_if_due(self) -> None:
        self._file.flush()

    def finish(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
