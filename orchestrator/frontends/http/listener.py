"""The HTTP port. It takes connections from the doorman a few at a time, so that a crowd does not stall the streams."""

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

SILENCE_LIMIT_S = 5.0  # probes fail once the event loop has not answered the doorman for this long
DOORMAN_LIMIT_S = 15.0  # a doorman that asks nothing for this long has frozen
_BACKLOG = 8192  # load generators open all their connections at once
_FEWEST_ENTRIES, _MOST_ENTRIES = 8, 64  # in one turn of the event loop
_ENTRIES_A_SECOND = 500  # between those, since many streams make the turns long
_HANDSHAKE_TIMEOUT_S = 20.0
_REPLACE_AFTER_S = 0.5


class _Connection(socket.socket):
    """A socket that is in the set for as long as it is open."""

    def __init__(self, number: int, open_ones: "WeakSet[_Connection]") -> None:
        super().__init__(fileno=number)
        self._open_ones = open_ones
        open_ones.add(self)

    def close(self) -> None:
        self._open_ones.discard(self)
        super().close()


class Listener:
    """`probe_answers` gives, for the path of each probe, the status and the body that are true now."""

    def __init__(
        self,
        new_protocol: Callable[[], asyncio.Protocol],
        probe_answers: Callable[[], object],
        host: str,
        port: int,
        tls: ssl.SSLContext | None,
    ) -> None:
        self._new_protocol = new_protocol
        self._probe_answers = probe_answers
        self._tls = tls
        self._loop = asyncio.get_running_loop()
        self._max_connections = limits.max_connections()
        self._open: WeakSet[_Connection] = WeakSet()
        self._entering: set[asyncio.Task[None]] = set()
        self._last_entry_at = self._loop.time()
        self._sockets = _listen(host, port)
        self.port: int = self._sockets[0].getsockname()[1]
        self._keeping = asyncio.create_task(self._keep_a_doorman())

    async def close(self) -> None:
        tasks = [self._keeping, *self._entering]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        for listening in self._sockets:
            listening.close()

    async def _keep_a_doorman(self) -> None:
        while True:
            try:
                await self._run_doorman()
            except OSError as error:
                log.error("The process that accepts HTTP connections is being replaced: %r", error)
            await asyncio.sleep(_REPLACE_AFTER_S)

    async def _run_doorman(self) -> None:
        with ExitStack() as stack:
            line, far_line, handover, far_handover = map(
                stack.enter_context, socket.socketpair() + socket.socketpair()
            )
            files = [each.fileno() for each in (far_line, far_handover, *self._sockets)]
            arguments = map(str, (self._max_connections, SILENCE_LIMIT_S, *files))
            command = [sys.executable, "-I", "-S", acceptor.__file__, *arguments]
            # In a group of its own, which a terminal's Ctrl-C does not reach.
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=files, process_group=0
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            for far in (far_line, far_handover):
                far.close()
            for near in (line, handover):
                near.setblocking(False)
            self._loop.add_reader(handover, self._take_connections, handover)
            stack.callback(self._loop.remove_reader, handover)
            while questions := await self._next_questions(line):
                answers = json.dumps({} if self._tls else self._probe_answers())
                await self._loop.sock_sendall(line, f"{answers}\n".encode() * len(questions))
                await asyncio.sleep(0)  # neither call yields if its socket is ready
            raise ConnectionError("it has exited")

    async def _next_questions(self, line: socket.socket) -> bytes:
        # Not `wait_for`: in Python 3.11 it swallows a cancel that meets a result, and `close` would wait for ever.
        async with asyncio.timeout(DOORMAN_LIMIT_S):
            return await self._loop.sock_recv(line, 256)

    def _take_connections(self, handover: socket.socket) -> None:
        due = int((self._loop.time() - self._last_entry_at) * _ENTRIES_A_SECOND)
        self._last_entry_at = self._loop.time()
        with suppress(OSError):  # no more are waiting
            for _ in range(min(max(due, _FEWEST_ENTRIES), _MOST_ENTRIES)):
                for number in socket.recv_fds(handover, 1, 1)[1]:
                    self._let_in(_Connection(number, self._open))

    def _let_in(self, connection: socket.socket) -> None:
        if len(self._open) > self._max_connections:
            connection.close()
            return
        connection.set_inheritable(False)
        self._entering.add(task := self._loop.create_task(self._serve(connection)))
        task.add_done_callback(self._entering.discard)

    async def _serve(self, connection: socket.socket) -> None:
        handshake_s = _HANDSHAKE_TIMEOUT_S if self._tls else None
        with suppress(OSError):  # the client has left, or does not speak TLS
            await self._loop.connect_accepted_socket(
                self._new_protocol, connection, ssl=self._tls, ssl_handshake_timeout=handshake_s
            )


def _listen(host: str, port: int) -> list[socket.socket]:
    """On each address of the host, with one port number."""
    places = dict.fromkeys(
        (each[0], each[4][0]) for each in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    )
    sockets: list[socket.socket] = []
    with ExitStack() as on_failure:
        for family, address in places:
            try:
                listening = socket.create_server((address, port), family=family, backlog=_BACKLOG)
            except OSError as error:
                # as `localhost` without IPv6
                if sockets and error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    continue
                raise
            sockets.append(on_failure.enter_context(listening))
            port = listening.getsockname()[1]
            # Linux then ends a connection whose reader has stalled
            if hasattr(socket, "TCP_USER_TIMEOUT"):
                listening.setsockopt(
                    socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(limits.STALL_LIMIT_S * 1000)
                )
        on_failure.pop_all()
    return sockets
