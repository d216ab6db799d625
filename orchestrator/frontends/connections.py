"""The limits that both ports put on connections."""

from orchestrator.open_files import open_file_limit

STALL_LIMIT_S = 60.0  # for a client that takes none of what waits for it


def max_connections() -> int:
    """For each port. The rest of the open files are kept for Ray and for replacing workers."""
    return open_file_limit() * 7 // 16
