"""Accepts HTTP connections, and lets a crowd in a few at a time, so that probes and streams do not wait for it."""

import asyncio
import errno
import socket
import ssl
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress

from orchestrator.frontends import connections

_BACKLOG = 8192  # load generators open all their connections at once
_ACCEPTS_A_TURN = 512  # an accept is cheap; a connection's first request is not
_ENTRIES_A_TURN = 8
_FIRST_BYTES_WAIT_S = 10
_HANDSHAKE_TIMEOUT_S = 20.0
_RETRY_ACCEPT_S = 0.1
_FILES_FOR_PROBES = 32  # beyond the limit on connections
_PROBES = (b"GET /health", b"GET /live")


class Listener:
    def __init__(
        self, new_protocol: Callable[[], asyncio.Protocol], host: str, port: int, tls: ssl.SSLContext | None
    ) -> None:
        self._new_protocol, self._tls = new_protocol, tls
        self._loop = asyncio.get_running_loop()
        self._max_connections = connections.max_connections()
        self._waiting: deque[socket.socket] = deque()
        self._entering: set[asyncio.Task[None]] = set()
        self._sockets = _listen(host, port)
        self.port: int = self._sockets[0].getsockname()[1]
        for listening in self._sockets:
            self._watch(listening)

    def close(self) -> None:
        for listening in self._sockets:
            self._loop.remove_reader(listening)
            listening.close()
        self._sockets.clear()
        while self._waiting:
            self._waiting.pop().close()
        for task in self._entering:
            task.cancel()

    def _watch(self, listening: socket.socket) -> None:
        if listening in self._sockets:
            self._loop.add_reader(listening, self._accept, listening)

    def _accept(self, listening: socket.socket) -> None:
        for _ in range(_ACCEPTS_A_TURN):
            try:
                connection, _ = listening.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:  # out of files or memory, and the socket stays readable
                self._loop.remove_reader(listening)
                self._loop.call_later(_RETRY_ACCEPT_S, self._watch, listening)
                return
            # A new file gets the lowest free number, so the number says how many are open.
            excess = connection.fileno() - self._max_connections
            if excess < _FILES_FOR_PROBES and _is_probe(connection):
                self._let_in(connection)
            elif excess >= 0:
                connection.close()
            else:
                if not self._waiting:
                    self._loop.call_soon(self._let_some_in)
                self._waiting.append(connection)

    def _let_some_in(self) -> None:
        for _ in range(min(_ENTRIES_A_TURN, len(self._waiting))):
            self._let_in(self._waiting.popleft())
        if self._waiting:
            self._loop.call_soon(self._let_some_in)

    def _let_in(self, connection: socket.socket) -> None:
        task = self._loop.create_task(self._serve(connection))
        self._entering.add(task)
        task.add_done_callback(self._entering.discard)

    async def _serve(self, connection: socket.socket) -> None:
        handshake_s = _HANDSHAKE_TIMEOUT_S if self._tls else None
        with suppress(OSError):  # the client has left, or does not speak TLS
            await self._loop.connect_accepted_socket(
                self._new_protocol, connection, ssl=self._tls, ssl_handshake_timeout=handshake_s
            )


def _listen(host: str, port: int) -> list[socket.socket]:
    """On each address of the host, with one port number."""
    places = dict.fromkeys((each[0], each[4][0]) for each in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    # Linux alone has these. It holds a connection back until it has spoken, and ends one whose reader has stalled.
    options = {"TCP_DEFER_ACCEPT": _FIRST_BYTES_WAIT_S, "TCP_USER_TIMEOUT": int(connections.STALL_LIMIT_S * 1000)}
    sockets: list[socket.socket] = []
    with ExitStack() as on_failure:
        for family, address in places:
            try:
                listening = socket.create_server((address, port), family=family, backlog=_BACKLOG)
            except OSError as error:
                if sockets and error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):  # as `localhost` without IPv6
                    continue
                raise
            sockets.append(on_failure.enter_context(listening))
            port = listening.getsockname()[1]
            listening.setblocking(False)
            for name, value in options.items():
                if hasattr(socket, name):
                    listening.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        on_failure.pop_all()
    return sockets


def _is_probe(connection: socket.socket) -> bool:
    try:
        return connection.recv(16, socket.MSG_PEEK | socket.MSG_DONTWAIT).startswith(_PROBES)
    except OSError:
        return False
