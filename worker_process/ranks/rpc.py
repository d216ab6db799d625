"""What a leader and its followers say to each other. Both are Baton's own processes, so they use pickle."""

import pickle
import socket
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import suppress
from enum import Enum, auto
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class CallMode(Enum):
    WAITS = auto()  # the method may take long, so it gets a thread
    POSTS = auto()  # it starts work in its turn and gives futures, whose end is the reply
    TELLS = auto()  # it is done in its turn, and there is no reply


class RankCall(NamedTuple):
    number: int
    manner: CallMode
    method_name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class RankReply(NamedTuple):
    number: int | None  # None for a heartbeat
    result: Any = None
    error: BaseException | None = None


class RankConnection:
    """Any thread may send, and one receives."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        self._connection = Connection(connected.dup().detach())
        self._sending = threading.Lock()
        self.receive, self.poll = self._connection.recv, self._connection.poll

    def send(self, pickled: bytes) -> None:
        """A broken line is the receiving thread's to notice."""
        with self._sending, suppress(OSError):
            self._connection.send_bytes(pickled)

    def hang_up(self) -> None:
        """It wakes a thread that is sending or receiving."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


def method_name(method: Callable[..., object]) -> str:
    """Returns the name by which a method is called in another process, on a rank or a Ray actor.

    Callers pass the method itself, such as `Rank.load`, so that mypy checks their arguments.
    """
    return method.__name__


def pickled(message: object) -> bytes:
    return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)


def on_a_thread(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
    """One that can be abandoned, since it may wait for a rank that has died."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(function(*args, **kwargs))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="rank", daemon=True).start()
    return outcome


def results_of(futures: Iterable[Future[T]]) -> list[T]:
    """Raises at the first failure, since the others may be waiting for the one that failed."""
    futures = list(futures)
    done, _ = wait(futures, return_when=FIRST_EXCEPTION)
    for future in done:
        future.result()
    return [future.result() for future in futures]
