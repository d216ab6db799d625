"""A port that lets in only those who were told its secret."""

import secrets
import socket
from contextlib import suppress
from typing import NamedTuple

_ACCEPT_TIMEOUT_S = 60.0
_SECRET_TIMEOUT_S = 5.0
_SECRET_BYTES = 32


class ListenerAddress(NamedTuple):
    """Where a worker listens, and the bytes that a caller must send first. It travels through Ray."""

    host: str
    port: int
    secret: bytes

    def accept(self) -> socket.socket:
        connection = socket.create_connection((self.host, self.port), _ACCEPT_TIMEOUT_S)
        connection.sendall(self.secret)
        return _ready(connection)


class AuthenticatedListener:
    def __init__(self, host: str) -> None:
        self._listener = socket.create_server(
            (host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
        self._listener.settimeout(_ACCEPT_TIMEOUT_S)
        self.invitation = ListenerAddress(
            host, self._listener.getsockname()[1], secrets.token_bytes(_SECRET_BYTES)
        )

    def admit(self, count: int) -> list[socket.socket]:
        """Waits for so many callers, and closes the port."""
        admitted: list[socket.socket] = []
        with self._listener:
            while len(admitted) < count:
                caller = self._listener.accept()[0]
                admitted.append(_ready(caller)) if self._shows_secret(caller) else caller.close()
        return admitted

    def _shows_secret(self, caller: socket.socket) -> bool:
        caller.settimeout(_SECRET_TIMEOUT_S)
        shown = b""
        with suppress(OSError):
            while len(shown) < _SECRET_BYTES and (data := caller.recv(_SECRET_BYTES - len(shown))):
                shown += data
        return secrets.compare_digest(shown, self.invitation.secret)


def _ready(connection: socket.socket) -> socket.socket:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return connection
