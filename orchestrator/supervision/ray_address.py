"""Checks the address of the Ray that a cluster will use, without importing Ray."""

import os
import re
import socket
import sys

from baton.errors import ConfigError

_CONNECT_TIMEOUT_S = 10


def would_start_ray(address: str | None) -> bool:
    """Returns whether a cluster that is given this address starts a private Ray."""
    return not (address or os.environ.get("RAY_ADDRESS") or is_connected())


def require_listening(address: str | None) -> None:
    """Refuses a host and port where nothing listens. Ray itself would try again for minutes."""
    address = address or os.environ.get("RAY_ADDRESS")
    match = re.fullmatch(r"\[?([^/]+?)\]?:(\d+)", address or "")
    if match is None or is_connected():
        return
    host, port = match.groups()
    try:
        socket.create_connection((host, int(port)), _CONNECT_TIMEOUT_S).close()
    except (OSError, OverflowError, UnicodeError) as error:
        raise ConfigError(f"cannot join Ray at {address}: {error}") from error


def is_connected() -> bool:
    """Returns whether this process is connected to a Ray already."""
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()
