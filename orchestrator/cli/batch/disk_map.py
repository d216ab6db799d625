"""A temporary map on disk, for what would otherwise make memory grow with the batch's size."""

import sqlite3
from typing import Any

from baton.errors import BatonError
from orchestrator.cli.batch.storage import storage_errors


class DiskMap:
    """A key-value table in a private SQLite database, with two of a dict's methods."""

    def __init__(self) -> None:
        # With no name, SQLite keeps 2 MB in memory and the rest in a file that not even a kill
        # leaves behind.
        self._database = sqlite3.connect("")
        self._execute("PRAGMA journal_mode = OFF")
        self._execute("CREATE TABLE map (key PRIMARY KEY, value)")

    def setdefault(self, key: int | str, value: int | bytes) -> Any:
        stored = self._get(key)
        if stored is not None:
            return stored
        self._execute("INSERT INTO map VALUES (?, ?)", key, value)
        return value

    def pop(self, key: int | str) -> Any:
        """Removes and returns the key's value, or returns None if there is no such key."""
        stored = self._get(key)
        if stored is not None:
            self._execute("DELETE FROM map WHERE key = ?", key)
        return stored

    def close(self) -> None:
        self._database.close()

    def _get(self, key: int | str) -> Any:
        return self._execute("SELECT value FROM map WHERE key = ?", key)

    def _execute(self, statement: str, *values: object) -> Any:
        """Runs a statement, and returns the first value of its first row, if it gives any."""
        with storage_errors("cannot use a scratch file (TMPDIR chooses its folder)", BatonError):
            row = self._database.execute(statement, values).fetchone()
        return row[0] if row else None
