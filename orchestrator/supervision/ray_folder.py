"""The temporary folder of a private Ray, and the removal of those whose owners were killed."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# TMPDIR will not do: it can be too long for the Unix sockets that Ray puts in the folder.
_PARENT = Path("/tmp")
_PREFIX = "baton-"
_MARKER = "locked-while-in-use"


@contextmanager
def ray_folder(parent: Path = _PARENT) -> Iterator[Path]:
    """Makes a folder that only this user can open, and removes it on leaving.

    First it removes the abandoned ones. The owner holds a lock on its folder, which the kernel
    releases however the process ends. Unlike a process ID, a lock is not reused, and holds between
    containers that share /tmp.
    """
    for other in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # it is in use, or is not a folder that this user can open
            _remove_if_abandoned(other)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    with _open_folder(folder) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            # The marker follows the lock, so that no other start finds it marked and unlocked.
            (folder / _MARKER).touch()
            yield folder
        finally:
            with suppress(OSError):
                _remove(folder)


def _remove_if_abandoned(folder: Path) -> None:
    """Removes a folder that this user's Baton made. Raises OSError if it is still locked."""
    with _open_folder(folder) as descriptor:
        if os.fstat(descriptor).st_uid == os.geteuid() and (folder / _MARKER).exists():
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove(folder)


def _remove(folder: Path) -> None:
    """Removes a folder, the marker last, so that the next start finishes a removal cut short."""
    for entry in list(folder.iterdir()):
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        elif entry.name != _MARKER:
            entry.unlink()
    (folder / _MARKER).unlink(missing_ok=True)
    folder.rmdir()


@contextmanager
def _open_folder(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
