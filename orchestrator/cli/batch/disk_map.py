"""A map on disk, for what would otherwise make memory grow with the file."""

import sqlite3
from typing import Any

from baton.errors import BatonError
from orchestrator.cli.batch.storage import storage_errors


class DiskMap:
    def __init__(self) -> None:
        # With no name, SQLite keeps 2 MB in memory and the rest in a file that not even a kill leaves behind.
        self._database = sqlite3.connect("")
        self._execute("PRAGMA journal_mode = OFF")
        self._execute("CREATE TABLE map (key PRIMARY KEY, value)")

    def setdefault(self, key: int | str, value: int | bytes) -> Any:
        if (found := self._execute("SELECT value FROM map WHERE key = ?", key)) is not None:
            return found
        self._execute("INSERT INTO map VALUES (?, ?)", key, value)
        return value

    def pop(self, key: int | str) -> Any:
        """None if there is no such key."""
        if (found := self._execute("SELECT value FROM map WHERE key = ?", key)) is not None:
            self._execute("DELETE FROM map WHERE key = ?", key)
        return found

    def close(self) -> None:
        self._database.close()

    def _execute(self, statement: str, *values: object) -> Any:
        with storage_errors("cannot use a scratch file (TMPDIR chooses its folder)", BatonError):
            found = self._database.execute(statement, values).fetchone()
        return found[0] if found else None
