"""Finds the file that a path or an fsspec URL names, and words what goes wrong with it."""

import logging
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

from baton.errors import BatonError, ConfigError

log = logging.getLogger("baton")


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
        raise ConfigError(
            f"{name!r} is not a file: a batch reads and writes files, so that it can resume"
        )
    # a URL's password must not reach a job's log
    shown = re.sub(r"(://[^/:@]*):[^/]*@", r"\1:***@", name)
    with storage_errors(f"cannot open {shown}"):
        return Location(shown, *fsspec.url_to_fs(name))


@contextmanager
def storage_errors(what: str, kind: type[BatonError] = ConfigError) -> Iterator[None]:
    try:
        yield
    except BatonError:
        raise
    # most stores give only the path, or hide the cause behind this error
    except FileNotFoundError as error:
        raise kind(f"{what}: {error.__cause__ or 'no such file or folder'}") from error
    except Exception as error:  # the stores and the decompressors share no base class
        raise kind(
            f"{what}: {getattr(error, 'strerror', None) or str(error) or type(error).__name__}"
        ) from error


def check_job_files(source: Location, target: Location) -> None:
    if _is_in_upload(target):
        raise ConfigError(
            f"{target.name} is in Ray's copy of the working directory, which is not sent back and which Ray deletes; "
            "give -o an absolute path on a shared disk, or a URL such as s3://bucket/out.jsonl"
        )
    if _is_in_upload(source) and not Path(source.path).exists():
        raise ConfigError(
            f"cannot read {source.name}: it is not in the uploaded working directory, "
            "which leaves out what .gitignore, .rayignore and `excludes` name"
        )
    if target.is_local:
        log.info("The output is %s on the node %s", target.path, socket.gethostname())


def _is_in_upload(file: Location) -> bool:
    # Not the current folder: a job without an upload, or with a working directory used in place, keeps its files.
    return file.is_local and "/runtime_resources/working_dir_files/" in os.path.realpath(file.path)
