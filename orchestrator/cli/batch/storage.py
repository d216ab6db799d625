"""Where a batch's files are: resolves a path or an fsspec URL, and reports what is wrong with it.

That covers the stores' many kinds of error, and paths that a Ray job cannot use.
"""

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
    """A file on one of fsspec's file systems. It need not exist yet."""

    name: str  # as the user gave it but without a password, for messages
    store: fsspec.AbstractFileSystem
    path: str

    @property
    def is_local(self) -> bool:
        return isinstance(self.store, LocalFileSystem)

    def is_same_file(self, other: "Location") -> bool:
        return self.store == other.store and self.path == other.path


def locate(name: str) -> Location:
    """Resolves a path or an fsspec URL."""
    if name in ("", "-"):
        raise ConfigError(
            f"{name!r} is not a file: a batch reads and writes files, so that it can resume"
        )
    # A URL's password must not reach a job's log.
    shown = re.sub(r"(://[^/:@]*):[^/]*@", r"\1:***@", name)
    with storage_errors(f"cannot open {shown}"):
        store, path = fsspec.url_to_fs(name)
    return Location(shown, store, path)


@contextmanager
def storage_errors(what: str, error_class: type[BatonError] = ConfigError) -> Iterator[None]:
    """Raises any error of a store again as `error_class`, with `what` before its cause."""
    try:
        yield
    except BatonError:
        raise
    except FileNotFoundError as error:
        # Most stores give only the path as its message, or hide the real cause behind it.
        raise error_class(f"{what}: {error.__cause__ or 'no such file or folder'}") from error
    except Exception as error:  # the stores and the decompressors share no base class
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise error_class(f"{what}: {cause}") from error


def check_ray_job_files(source: Location, target: Location) -> None:
    """Refuses paths that do not work in a Ray job, and logs which node a local output is on.

    A job's relative path leads into a copy of the user's folder on some node, which Ray deletes.
    """
    if _is_in_upload(target):
        raise ConfigError(
            f"{target.name} is in Ray's copy of the working directory, which is not sent back and "
            "which Ray deletes; give -o an absolute path on a shared disk, "
            "or a URL such as s3://bucket/out.jsonl"
        )
    if _is_in_upload(source) and not Path(source.path).exists():
        raise ConfigError(
            f"cannot read {source.name}: it is not in the uploaded working directory, "
            "which leaves out what .gitignore, .rayignore and `excludes` name"
        )
    if target.is_local:
        log.info("The output is %s on the node %s", target.path, socket.gethostname())


def _is_in_upload(file: Location) -> bool:
    # Being in the current folder is not the test: a job without an upload, or with a working
    # directory that is used in place, keeps its files.
    return file.is_local and "/runtime_resources/working_dir_files/" in os.path.realpath(file.path)
