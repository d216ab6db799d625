"""A small process that accepts the HTTP port's connections. It answers health probes, and hands over the rest.

Under a flood, the orchestrator's one interpreter can be a second late, and a probe that times out gets a busy server
restarted. This file runs as a script, with only the standard library.

It has two sockets to the orchestrator. On `line`, each `?` is answered by one line of JSON with every probe's status
and body, or `{}` under TLS, where it cannot read a request. On `handover` it sends the connections' descriptors.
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

_ANSWER_WAIT_S = 0.02  # after that, a probe gets the orchestrator's previous answer
_TICK_S = 0.5
_FIRST_BYTES_WAIT_S = 10.0  # after that, the connection is handed over unseen
_CROWDED_WAIT_S = 0.05  # the same with no room, so that a probe still gets a moment to speak
_RETRY_ACCEPT_S = 0.1
_ACCEPTS_A_TURN = 256
# A web page's probe, which has an Origin, is left to the orchestrator: it may need CORS headers.
_PROBE = re.compile(rb"GET (/health|/live) HTTP/1\.[01]\r\n(?:(?!(?i:origin):).+\r\n)*\r\n")
_MAX_PROBE_BYTES = 4096
_SILENT = {
    "message": "the orchestrator does not answer",
    "type": "server_error",
    "param": None,
    "code": None,
}


class ConnectionAcceptor:
    def __init__(self, handover: socket.socket, max_waiting: int, silence_limit_s: float) -> None:
        self._handover = handover
        self._max_waiting = max_waiting
        self._silence_limit_s = silence_limit_s
        self._waiting: deque[socket.socket] = deque()
        # For connections that have not spoken. A reader and a timer on the loop for each cost twice as much.
        self._selector = selectors.DefaultSelector()
        self._silent_since: dict[socket.socket, float] = {}  # oldest first
        self._probes: set[asyncio.Task[None]] = set()
        self._questions: deque[asyncio.Event] = deque()
        # by path: the status and the body; none under TLS
        self._answers: dict[str, tuple[int, object]] = {}
        self._answered_at = -math.inf

    async def run(self, line: socket.socket, listening_sockets: list[socket.socket]) -> None:
        """Until the orchestrator's end of the line closes."""
        self._loop = asyncio.get_running_loop()
        reader, self._line = await asyncio.open_connection(sock=line)
        self._loop.add_reader(self._selector.fileno(), self._notice_first_bytes)
        self._tick()
        while answer := await reader.readline():
            self._answers = json.loads(answer)
            self._answered_at = time.monotonic()
            self._questions.popleft().set()
            while listening_sockets:  # only now is there an answer for probes
                self._watch(listening_sockets.pop())

    def _ask(self) -> asyncio.Event:
        self._line.write(b"?")
        self._questions.append(asyncio.Event())
        return self._questions[-1]

    def _tick(self) -> None:
        if not self._questions:
            self._ask()
        long_ago = time.monotonic() - _FIRST_BYTES_WAIT_S
        for connection in list(
            takewhile(lambda each: self._silent_since[each] < long_ago, self._silent_since)
        ):
            self._stop_waiting(connection)
        self._loop.call_later(_TICK_S, self._tick)

    def _watch(self, listening: socket.socket) -> None:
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
            if (first_bytes := _first_bytes(connection)) is None:
                self._await_first_bytes(connection)
            else:
                self._direct(connection, first_bytes)

    def _await_first_bytes(self, connection: socket.socket) -> None:
        if not self._has_room:
            self._loop.call_later(_CROWDED_WAIT_S, self._stop_waiting, connection)
        self._silent_since[connection] = time.monotonic()
        self._selector.register(connection.fileno(), selectors.EVENT_READ, connection)

    def _notice_first_bytes(self) -> None:
        for key, _ in self._selector.select(0):
            self._stop_waiting(key.data)

    def _stop_waiting(self, connection: socket.socket) -> None:
        if self._silent_since.pop(connection, None) is not None:
            self._selector.unregister(connection.fileno())
            self._direct(connection, _first_bytes(connection) or b"")

    def _direct(self, connection: socket.socket, first_bytes: bytes) -> None:
        if self._answers and (probe := _PROBE.fullmatch(first_bytes)):
            self._probes.add(
                task := self._loop.create_task(self._answer(connection, probe[1].decode()))
            )
            task.add_done_callback(self._probes.discard)
        elif self._has_room:
            if not self._waiting:
                self._loop.add_writer(self._handover, self._hand_over)
            self._waiting.append(connection)
        else:
            connection.close()

    def _hand_over(self) -> None:
        with suppress(OSError):  # the orchestrator has enough to take for now
            while self._waiting:
                socket.send_fds(self._handover, [b"."], [self._waiting[0].fileno()])
                self._waiting.popleft().close()
            self._loop.remove_writer(self._handover)

    async def _answer(self, connection: socket.socket, path: str) -> None:
        with suppress(TimeoutError):
            if not self._is_answer_stale:
                await asyncio.wait_for(self._ask().wait(), _ANSWER_WAIT_S)
        status, fields = (503, {"error": _SILENT}) if self._is_answer_stale else self._answers[path]
        body = json.dumps(fields)
        head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nConnection: close\r\nContent-Type: application/json"
        with closing(connection), suppress(OSError):
            connection.recv(_MAX_PROBE_BYTES)  # or closing would reset the connection
            connection.send(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())

    @property
    def _has_room(self) -> bool:
        return len(self._silent_since) + len(self._waiting) < self._max_waiting

    @property
    def _is_answer_stale(self) -> bool:
        return time.monotonic() - self._answered_at > self._silence_limit_s


def _first_bytes(connection: socket.socket) -> bytes | None:
    """Leaves them unread. None if the client has not spoken yet."""
    try:
        return connection.recv(_MAX_PROBE_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except BlockingIOError:
        return None
    except OSError:
        return b""


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a drain still needs the port
    max_waiting, silence_limit_s, *files = sys.argv[1:]
    line, handover, *listening_sockets = sockets = [
        socket.socket(fileno=int(number)) for number in files
    ]
    for each in sockets:
        each.setblocking(False)
    with suppress(ConnectionError):
        asyncio.run(
            ConnectionAcceptor(handover, int(max_waiting), float(silence_limit_s)).run(
                line, listening_sockets
            )
        )


if __name__ == "__main__":
    main()
