"""The connection acceptor: a small process that accepts the HTTP port's connections.

It answers health probes itself, and hands every other connection to the orchestrator
(`listener.py`). Under a flood, the orchestrator's one interpreter can be a second late, and a probe
that times out gets a busy server restarted. This file runs as a script, so it may import only the
standard library.

The acceptor has two sockets to the orchestrator:

- On `control` it sends `?` as a health query. The orchestrator answers each with one line of JSON
  that has every probe's status and body. Under TLS that line is `{}`, because the acceptor cannot
  read requests then.
- On `handover` it sends the connections' file descriptors.
"""

import asyncio
import json
import math
import re
import selectors
import signal
import socket
import sys
import time
from collections import deque
from contextlib import closing, suppress
from http import HTTPStatus
from itertools import takewhile

_HEALTH_WAIT_S = 0.02  # after this wait, a probe gets the orchestrator's previous health report
_TICK_S = 0.5
_FIRST_BYTES_WAIT_S = 10.0  # after this wait, a silent connection is handed over unread
# When the acceptor is full, a new connection still gets this long to show that it is a probe.
_FIRST_BYTES_WAIT_WHEN_FULL_S = 0.05
_RETRY_ACCEPT_S = 0.1
_MAX_ACCEPTS_PER_TURN = 256  # of the event loop
# A web page's probe, which has an Origin, is left to the orchestrator: it may need CORS headers.
_PROBE = re.compile(rb"GET (/health|/live) HTTP/1\.[01]\r\n(?:(?!(?i:origin):).+\r\n)*\r\n")
_MAX_PROBE_BYTES = 4096
_UNRESPONSIVE_ERROR = {
    "message": "the orchestrator does not answer",
    "type": "server_error",
    "param": None,
    "code": None,
}


class ConnectionAcceptor:
    """The acceptor's event loop, which peeks at each new connection to see if it is a probe.

    It keeps about `max_waiting` connections at most, and closes the rest. Probes fail once the
    orchestrator has sent no health report for `silence_limit_s`.
    """

    def __init__(self, handover: socket.socket, max_waiting: int, silence_limit_s: float) -> None:
        self._handover = handover
        self._max_waiting = max_waiting
        self._silence_limit_s = silence_limit_s
        self._handover_queue: deque[socket.socket] = deque()
        # One selector watches the connections that have sent nothing yet. A reader and a timer on
        # the event loop for each of them cost twice as much.
        self._selector = selectors.DefaultSelector()
        self._silent_since: dict[socket.socket, float] = {}  # oldest first
        self._probe_tasks: set[asyncio.Task[None]] = set()
        self._pending_queries: deque[asyncio.Event] = deque()
        # The latest health report has a status and a body for each path. It is empty under TLS.
        self._health: dict[str, tuple[int, object]] = {}
        self._health_received_at = -math.inf

    async def run(self, control: socket.socket, listening_sockets: list[socket.socket]) -> None:
        """Serves until the orchestrator closes its end of the control socket."""
        self._loop = asyncio.get_running_loop()
        reader, self._control = await asyncio.open_connection(sock=control)
        self._loop.add_reader(self._selector.fileno(), self._on_first_bytes)
        self._tick()
        while report := await reader.readline():
            self._health = json.loads(report)
            self._health_received_at = time.monotonic()
            self._pending_queries.popleft().set()
            # Accepting starts after the first report, so that probes always have a response.
            while listening_sockets:
                self._start_accepting(listening_sockets.pop())

    def _query_health(self) -> asyncio.Event:
        """Asks the orchestrator for a health report. The event is set when the report arrives."""
        self._control.write(b"?")
        self._pending_queries.append(asyncio.Event())
        return self._pending_queries[-1]

    def _tick(self) -> None:
        """Refreshes the health report, and stops waiting for long-silent connections."""
        if not self._pending_queries:
            self._query_health()
        cutoff = time.monotonic() - _FIRST_BYTES_WAIT_S
        overdue = takewhile(lambda sock: self._silent_since[sock] < cutoff, self._silent_since)
        for connection in list(overdue):
            self._stop_waiting(connection)
        self._loop.call_later(_TICK_S, self._tick)

    def _start_accepting(self, listening: socket.socket) -> None:
        self._loop.add_reader(listening, self._accept, listening)

    def _accept(self, listening: socket.socket) -> None:
        for _ in range(_MAX_ACCEPTS_PER_TURN):
            try:
                connection, _ = listening.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:  # out of files or memory, and the socket stays readable
                self._loop.remove_reader(listening)
                self._loop.call_later(_RETRY_ACCEPT_S, self._start_accepting, listening)
                return
            if (first_bytes := _peek_first_bytes(connection)) is None:
                self._await_first_bytes(connection)
            else:
                self._route(connection, first_bytes)

    def _await_first_bytes(self, connection: socket.socket) -> None:
        if not self._has_capacity:
            self._loop.call_later(_FIRST_BYTES_WAIT_WHEN_FULL_S, self._stop_waiting, connection)
        self._silent_since[connection] = time.monotonic()
        self._selector.register(connection.fileno(), selectors.EVENT_READ, connection)

    def _on_first_bytes(self) -> None:
        for key, _ in self._selector.select(0):
            self._stop_waiting(key.data)

    def _stop_waiting(self, connection: socket.socket) -> None:
        """Routes a connection by what it has sent so far, unless it has been routed already."""
        if self._silent_since.pop(connection, None) is not None:
            self._selector.unregister(connection.fileno())
            self._route(connection, _peek_first_bytes(connection) or b"")

    def _route(self, connection: socket.socket, first_bytes: bytes) -> None:
        """Answers a probe. Queues any other connection for handover, or closes it if full."""
        if self._health and (probe := _PROBE.fullmatch(first_bytes)):
            task = self._loop.create_task(self._answer_probe(connection, probe[1].decode()))
            self._probe_tasks.add(task)
            task.add_done_callback(self._probe_tasks.discard)
        elif self._has_capacity:
            if not self._handover_queue:
                self._loop.add_writer(self._handover, self._hand_over)
            self._handover_queue.append(connection)
        else:
            connection.close()

    def _hand_over(self) -> None:
        """Sends queued connections to the orchestrator, for as long as the socket takes them."""
        with suppress(OSError):  # the socket is full, and this runs again when it is writable
            while self._handover_queue:
                socket.send_fds(self._handover, [b"."], [self._handover_queue[0].fileno()])
                self._handover_queue.popleft().close()
            self._loop.remove_writer(self._handover)

    async def _answer_probe(self, connection: socket.socket, path: str) -> None:
        with suppress(TimeoutError):
            if not self._is_health_stale:
                await asyncio.wait_for(self._query_health().wait(), _HEALTH_WAIT_S)
        unresponsive = (503, {"error": _UNRESPONSIVE_ERROR})
        status, fields = unresponsive if self._is_health_stale else self._health[path]
        body = json.dumps(fields)
        response = (
            f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n"
            "Connection: close\r\n"
            "Content-Type: application/json\r\n"
            f"Content-Length: {len(body)}\r\n"
            f"\r\n{body}"
        )
        with closing(connection), suppress(OSError):
            connection.recv(_MAX_PROBE_BYTES)  # closing with unread data would reset the connection
            connection.send(response.encode())

    @property
    def _has_capacity(self) -> bool:
        return len(self._silent_since) + len(self._handover_queue) < self._max_waiting

    @property
    def _is_health_stale(self) -> bool:
        return time.monotonic() - self._health_received_at > self._silence_limit_s


def _peek_first_bytes(connection: socket.socket) -> bytes | None:
    """Returns what the client has sent, and leaves it unread. Returns None if nothing has come."""
    try:
        return connection.recv(_MAX_PROBE_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except BlockingIOError:
        return None
    except OSError:
        return b""


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a draining server still needs the port
    max_waiting, silence_limit_s, *fds = sys.argv[1:]
    sockets = [socket.socket(fileno=int(fd)) for fd in fds]
    for sock in sockets:
        sock.setblocking(False)
    control, handover, *listening_sockets = sockets
    acceptor = ConnectionAcceptor(handover, int(max_waiting), float(silence_limit_s))
    with suppress(ConnectionError):
        asyncio.run(acceptor.run(control, listening_sockets))


if __name__ == "__main__":
    main()
