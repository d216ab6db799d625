"""The limits that both ports put on connections."""

import resource
from contextlib import suppress

STALL_LIMIT_S = 60.0  # for a client that takes none of what waits for it
_WANTED_OPEN_FILES = (65536, 10240)  # macOS may refuse the first


def raise_open_file_limit() -> None:
    """The usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _WANTED_OPEN_FILES:
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with suppress(ValueError, OSError):
            if 0 <= soft < allowed:
                resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
            return


def max_connections() -> int:
    """For each port. The rest of the open files are kept for Ray and for replacing workers."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = _WANTED_OPEN_FILES[0]
    return (min(soft, most) if soft > 0 else most) * 7 // 16
