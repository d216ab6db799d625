"""Finds the file that a path or an fsspec URL names, and words what goes wrong with it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import fsspec
from fsspec.implementations.local import LocalFileSystem

from baton.errors import BatonError, ConfigError


@dataclass(frozen=True)
class Location:
    name: str  # for messages
    store: fsspec.AbstractFileSystem
    path: str

    @property
    def is_local(self) -> bool:
        return isinstance(self.store, LocalFileSystem)

    def is_same_file(self, other: "Location") -> bool:
        return self.store == other.store and self.path == other.path


def locate(name: str) -> Location:
    if name in ("", "-"):
        raise ConfigError(f"{name!r} is not a file: a batch reads and writes files, so that it can resume")
    shown = re.sub(r"(://[^/:@]*):[^/]*@", r"\1:***@", name)  # a URL's password must not reach a job's log
    with storage_errors(f"cannot open {shown}"):
        return Location(shown, *fsspec.url_to_fs(name))


@contextmanager
def storage_errors(what: str, kind: type[BatonError] = ConfigError) -> Iterator[None]:
    try:
        yield
    except BatonError:
        raise
    except FileNotFoundError as error:  # most stores give only the path, or hide the cause behind this error
        raise kind(f"{what}: {error.__cause__ or 'no such file or folder'}") from error
    except Exception as error:  # the stores and the decompressors share no base class
        raise kind(f"{what}: {getattr(error, 'strerror', None) or str(error) or type(error).__name__}") from error
