"""The orchestrator's side of the HTTP port: it binds the port and runs the connection acceptor.

The acceptor process (`acceptor.py`, which describes the protocol) accepts connections and hands
them over. The listener passes them to aiohttp a few at a time, so that a burst of new connections
does not stall the running streams.
"""

import asyncio
import errno
import json
import logging
import socket
import ssl
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from weakref import WeakSet

from orchestrator.frontends import limits
from orchestrator.frontends.http import acceptor

log = logging.getLogger("baton")

SILENCE_LIMIT_S = 5.0  # probes fail once the event loop has not answered the acceptor for this long
ACCEPTOR_TIMEOUT_S = 15.0  # an acceptor that sends no health query for this long has frozen
_BACKLOG = 8192  # load generators open all their connections at once
# These bound the new connections that are taken in one turn of the event loop. Between the bounds
# the rate decides, since many streams make the turns long.
_MIN_CONNECTIONS_PER_TURN = 8
_MAX_CONNECTIONS_PER_TURN = 64
_CONNECTIONS_PER_S = 500
_HANDSHAKE_TIMEOUT_S = 20.0
_RESTART_DELAY_S = 0.5


class _TrackedSocket(socket.socket):
    """A socket that is a member of `open_sockets` for as long as it is open."""

    def __init__(self, fd: int, open_sockets: "WeakSet[_TrackedSocket]") -> None:
        super().__init__(fileno=fd)
        self._open_sockets = open_sockets
        open_sockets.add(self)

    def close(self) -> None:
        self._open_sockets.discard(self)
        super().close()


class HttpListener:
    """The owner of the HTTP port's listening sockets and of the acceptor process.

    `get_probe_responses` returns the current status and body for the path of each health probe.
    """

    def __init__(
        self,
        protocol_factory: Callable[[], asyncio.Protocol],
        get_probe_responses: Callable[[], object],
        host: str,
        port: int,
        tls: ssl.SSLContext | None,
    ) -> None:
        self._protocol_factory = protocol_factory
        self._get_probe_responses = get_probe_responses
        self._tls = tls
        self._loop = asyncio.get_running_loop()
        self._max_connections = limits.max_connections()
        self._open_connections: WeakSet[_TrackedSocket] = WeakSet()
        self._connect_tasks: set[asyncio.Task[None]] = set()
        self._last_taken_at = self._loop.time()
        self._listening_sockets = _listen(host, port)
        self.port: int = self._listening_sockets[0].getsockname()[1]
        self._acceptor_task = asyncio.create_task(self._supervise_acceptor())

    async def close(self) -> None:
        tasks = [self._acceptor_task, *self._connect_tasks]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        for listening in self._listening_sockets:
            listening.close()

    async def _supervise_acceptor(self) -> None:
        """Keeps an acceptor process running, and replaces one that exits or freezes."""
        while True:
            try:
                await self._run_acceptor()
            except OSError as error:
                log.error("The process that accepts HTTP connections is being replaced: %r", error)
            await asyncio.sleep(_RESTART_DELAY_S)

    async def _run_acceptor(self) -> None:
        """Starts an acceptor and answers its health queries. Raises OSError when it fails."""
        with ExitStack() as stack:
            control, child_control, handover, child_handover = map(
                stack.enter_context, socket.socketpair() + socket.socketpair()
            )
            child_sockets = (child_control, child_handover, *self._listening_sockets)
            fds = [sock.fileno() for sock in child_sockets]
            arguments = map(str, (self._max_connections, SILENCE_LIMIT_S, *fds))
            command = [sys.executable, "-I", "-S", acceptor.__file__, *arguments]
            # The acceptor gets its own process group, which a terminal's Ctrl-C does not reach.
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=fds, process_group=0
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            for sock in (child_control, child_handover):
                sock.close()
            for sock in (control, handover):
                sock.setblocking(False)
            self._loop.add_reader(handover, self._take_connections, handover)
            stack.callback(self._loop.remove_reader, handover)
            while queries := await self._receive_queries(control):
                report = json.dumps({} if self._tls else self._get_probe_responses())
                await self._loop.sock_sendall(control, f"{report}\n".encode() * len(queries))
                await asyncio.sleep(0)  # neither call above yields if its socket is ready
            raise ConnectionError("it has exited")

    async def _receive_queries(self, control: socket.socket) -> bytes:
        """Returns a byte for each health query that has come, or none if the acceptor exited."""
        # This avoids `wait_for`. In Python 3.11 it swallows a cancellation that coincides with a
        # result, and `close` would then wait for ever.
        async with asyncio.timeout(ACCEPTOR_TIMEOUT_S):
            return await self._loop.sock_recv(control, 256)

    def _take_connections(self, handover: socket.socket) -> None:
        """Receives one turn's share of the connections that the acceptor has handed over."""
        num_due = int((self._loop.time() - self._last_taken_at) * _CONNECTIONS_PER_S)
        self._last_taken_at = self._loop.time()
        num_to_take = min(max(num_due, _MIN_CONNECTIONS_PER_TURN), _MAX_CONNECTIONS_PER_TURN)
        with suppress(OSError):  # no more connections are waiting
            for _ in range(num_to_take):
                for fd in socket.recv_fds(handover, bufsize=1, maxfds=1)[1]:
                    self._admit(_TrackedSocket(fd, self._open_connections))

    def _admit(self, connection: socket.socket) -> None:
        """Starts serving a connection, or closes it if too many are open."""
        if len(self._open_connections) > self._max_connections:
            connection.close()
            return
        connection.set_inheritable(False)
        task = self._loop.create_task(self._connect_protocol(connection))
        self._connect_tasks.add(task)
        task.add_done_callback(self._connect_tasks.discard)

    async def _connect_protocol(self, connection: socket.socket) -> None:
        """Gives a connection to aiohttp, after the TLS handshake if there is one."""
        handshake_s = _HANDSHAKE_TIMEOUT_S if self._tls else None
        with suppress(OSError):  # the client has left, or does not speak TLS
            await self._loop.connect_accepted_socket(
                self._protocol_factory, connection, ssl=self._tls, ssl_handshake_timeout=handshake_s
            )


def _listen(host: str, port: int) -> list[socket.socket]:
    """Returns a listening socket for each address of the host, all with one port number."""
    resolved = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    addresses = dict.fromkeys((family, sockaddr[0]) for family, *_, sockaddr in resolved)
    sockets: list[socket.socket] = []
    with ExitStack() as on_failure:
        for family, address in addresses:
            try:
                listening = socket.create_server((address, port), family=family, backlog=_BACKLOG)
            except OSError as error:
                # A further address may be unusable, as with `localhost` on a machine without IPv6.
                if sockets and error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    continue
                raise
            sockets.append(on_failure.enter_context(listening))
            port = listening.getsockname()[1]
            # With this option, Linux ends a connection whose client has stopped reading.
            if hasattr(socket, "TCP_USER_TIMEOUT"):
                listening.setsockopt(
                    socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(limits.STALL_LIMIT_S * 1000)
                )
        on_failure.pop_all()
    return sockets
