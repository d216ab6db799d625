"""Raises and reads the process's limit on open files (`ulimit -n`).

Each connection is an open file, and the usual limit is only 1,024, or 256 on macOS.
"""

import resource
from contextlib import suppress

_WANTED_LIMIT = 65536
_FALLBACK_LIMIT = 10240  # macOS may refuse the wanted one


def raise_open_file_limit() -> None:
    """Raises the soft limit to 65,536, or as near as the system allows. It never lowers it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (_WANTED_LIMIT, _FALLBACK_LIMIT):
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with suppress(ValueError, OSError):
            if 0 <= soft < allowed:
                resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
            return


def open_file_limit() -> int:
    """Returns the soft limit, but at most 65,536."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(soft, _WANTED_LIMIT) if soft > 0 else _WANTED_LIMIT
