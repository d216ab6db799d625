"""A TCP port that accepts only callers who send its random secret.

A worker's leader opens one for the orchestrator, and another for its followers.
"""

import secrets
import socket
from contextlib import suppress
from typing import NamedTuple

_ACCEPT_TIMEOUT_S = 60.0
_SECRET_TIMEOUT_S = 5.0
_SECRET_BYTES = 32


class ListenerAddress(NamedTuple):
    """Where a worker listens, and the secret that a caller sends first. It travels through Ray."""

    host: str
    port: int
    secret: bytes

    def connect(self) -> socket.socket:
        """Connects to the listener and sends the secret."""
        connection = socket.create_connection((self.host, self.port), _ACCEPT_TIMEOUT_S)
        connection.sendall(self.secret)
        _set_blocking_and_no_delay(connection)
        return connection


class AuthenticatedListener:
    """A listening socket on a free port. Give `address` to those who may connect."""

    def __init__(self, host: str) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family)
        self._listener.settimeout(_ACCEPT_TIMEOUT_S)
        port = self._listener.getsockname()[1]
        self.address = ListenerAddress(host, port, secrets.token_bytes(_SECRET_BYTES))

    def accept(self, num_callers: int) -> list[socket.socket]:
        """Waits until `num_callers` callers have sent the secret, and then closes the port."""
        accepted: list[socket.socket] = []
        with self._listener:
            while len(accepted) < num_callers:
                caller, _ = self._listener.accept()
                if self._sends_secret(caller):
                    _set_blocking_and_no_delay(caller)
                    accepted.append(caller)
                else:
                    caller.close()
        return accepted

    def _sends_secret(self, caller: socket.socket) -> bool:
        caller.settimeout(_SECRET_TIMEOUT_S)
        received = b""
        with suppress(OSError):
            while len(received) < _SECRET_BYTES:
                data = caller.recv(_SECRET_BYTES - len(received))
                if not data:
                    break
                received += data
        return secrets.compare_digest(received, self.address.secret)


def _set_blocking_and_no_delay(connection: socket.socket) -> None:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
