"""The memory that a cluster's CPU ranks on one machine share, for their weights and idle cores.

It is an anonymous file in memory (Linux's memfd), which the other ranks open through /proc. Unlike
a file in /dev/shm, it has no size limit in a container, and goes when its last rank does, however
that ends. `core_lending.py` has its first bytes, and `shared_weights.py` the rest.
"""

import ctypes
import fcntl
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

CAN_SHARE_MEMORY = sys.platform == "linux"
CORE_TABLE_BYTES = 64 << 10
_MFD_CLOEXEC = 1


class MemoryHandle(NamedTuple):
    """Where another process on the same machine finds a rank's shared memory."""

    pid: int
    descriptor: int


class SharedMemory:
    """One rank's shared memory: at first its own, and after `join` perhaps an earlier rank's.

    `name` must be the same for all ranks of one cluster, and for no other's. It raises OSError if
    the system forbids such memory.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        # A Python that was built for an old libc, as conda's are, has no `os.memfd_create`.
        self.descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(
            name.encode(), _MFD_CLOEXEC
        )
        if self.descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._file = os.fdopen(self.descriptor, "r+b", buffering=0)
        self._file.truncate(CORE_TABLE_BYTES)
        self.may_add_weights = True
        self.handle = MemoryHandle(os.getpid(), self.descriptor)

    def join(self, earlier: Iterable[MemoryHandle], starting: Iterable[MemoryHandle]) -> None:
        """Changes to an `earlier` rank's memory, or else to that of one `starting` with this one.

        `handle` then leads there too. A rank adds no weights to an earlier rank's memory, because
        they would stay there if it then failed to start.
        """
        if self._join_first(earlier):
            self.may_add_weights = False
        else:
            self._join_first(starting)

    def _join_first(self, handles: Iterable[MemoryHandle]) -> bool:
        """Passes over the ranks that have died, or that are on another machine or container."""
        for pid, descriptor in handles:
            path = Path(f"/proc/{pid}/fd/{descriptor}")
            with suppress(OSError):
                if str(path.readlink()) == f"/memfd:{self._name} (deleted)":
                    with path.open("r+b", buffering=0) as other:
                        os.dup2(other.fileno(), self.descriptor, inheritable=False)
                    return True
        return False

    @contextmanager
    def locked(self, wait: bool = True) -> Iterator[bool]:
        """Takes the lock that all ranks share, and yields whether it did. Death releases it too."""
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            yield False
            return
        try:
            yield True
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)
