"""Each connection is an open file, and a process may usually have 1,024 of those, or 256 on macOS."""

import resource
from contextlib import suppress

_WANTED = (65536, 10240)  # macOS may refuse the first


def raise_open_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _WANTED:
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with suppress(ValueError, OSError):
            if 0 <= soft < allowed:
                resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
            return


def open_file_limit() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(soft, _WANTED[0]) if soft > 0 else _WANTED[0]
