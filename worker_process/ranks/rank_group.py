"""All the ranks of a worker, as its leader calls them."""

import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from itertools import count
from typing import Any, Concatenate, ParamSpec, TypeVar

from baton.errors import UnavailableError
from baton.messages import MemoryUsage
from worker_process.ranks.rank import Rank
from worker_process.ranks.rpc import (
    CallMode,
    RankCall,
    RankConnection,
    RankReply,
    method_name,
    on_a_thread,
    pickled,
    results_of,
)

P = ParamSpec("P")
T = TypeVar("T")
RankMethod = Callable[Concatenate[Rank, P], T]

LOADING_SILENCE_S = 60.0  # compiling and loading can hold the GIL for far longer than a step does
_TICK_S = 0.25


class RankGroup:
    """Each rank takes calls in the order that they were made. So once a block's transfer is dropped or its link closed,
    the block can be given to another request at once: no rank hears of its new use first.
    """

    def __init__(self, leader: Rank, followers: list[socket.socket]) -> None:
        self.leader = leader
        self.fail: Callable[[Exception], None] = lambda error: None  # for when a rank is lost
        self._numbers = count()
        joined = [
            _Follower(RankConnection(each), lambda error: self.fail(error)) for each in followers
        ]
        self._followers = sorted(joined, key=lambda follower: follower.index)

    def call(self, method: RankMethod[P, T], /, *args: P.args, **kwargs: P.kwargs) -> list[T]:
        """Each rank's result."""
        if not self._followers:
            return [method(self.leader, *args, **kwargs)]
        return results_of(self.begin(method, *args, **kwargs))

    def begin(
        self, method: RankMethod[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[Future[T]]:
        return [
            on_a_thread(method, self.leader, *args, **kwargs),
            *self._send(CallMode.WAITS, method, args, kwargs),
        ]

    def post(
        self, method: RankMethod[P, list[Future[None]]], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[Future[None]]:
        return [
            *self.post_to_followers(method, *args, **kwargs),
            *method(self.leader, *args, **kwargs),
        ]

    def post_to_followers(
        self, method: RankMethod[P, list[Future[None]]], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[Future[None]]:
        return self._send(CallMode.POSTS, method, args, kwargs)

    def tell(self, method: RankMethod[P, None], /, *args: P.args, **kwargs: P.kwargs) -> None:
        self._send(CallMode.TELLS, method, args, kwargs)
        method(self.leader, *args, **kwargs)

    def watch(self, silence_timeout_s: float, fail: Callable[[Exception], None]) -> None:
        """Once the worker serves."""
        self.fail = fail
        for follower in self._followers:
            follower.silence_timeout_s = silence_timeout_s
            if follower.loss:
                fail(follower.loss)

    def memory_in_use(self) -> MemoryUsage:
        each = [self.leader.memory_in_use(), *(follower.memory for follower in self._followers)]
        return MemoryUsage(
            sum(memory.host_bytes for memory in each), sum(memory.gpu_bytes for memory in each)
        )

    def dismiss(self) -> None:
        for follower in self._followers:
            follower.line.hang_up()

    def _send(
        self,
        manner: CallMode,
        method: Callable[..., object],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> list[Future[Any]]:
        if not self._followers:
            return []
        call = RankCall(next(self._numbers), manner, method_name(method), args, kwargs)
        replies = (
            []
            if manner is CallMode.TELLS
            else [follower.expect(call.number) for follower in self._followers]
        )
        message = pickled(call)
        for follower in self._followers:
            follower.line.send(message)
        return replies


class _Follower:
    def __init__(self, line: RankConnection, on_lost: Callable[[Exception], None]) -> None:
        self.line = line
        self.memory = MemoryUsage()
        self.silence_timeout_s = LOADING_SILENCE_S
        self.index: int = line.receive()
        self.loss: Exception | None = None
        self._expected: dict[int, Future[Any]] = {}
        self._lock = threading.Lock()
        threading.Thread(target=self._listen, args=(on_lost,), name="follower", daemon=True).start()

    def expect(self, number: int) -> Future[Any]:
        reply: Future[Any] = Future()
        with self._lock:
            if self.loss:
                reply.set_exception(self.loss)
            else:
                self._expected[number] = reply
        return reply

    def _listen(self, on_lost: Callable[[Exception], None]) -> None:
        try:
            while self._has_spoken():
                self._take(self.line.receive())
            cause = f"sent no heartbeat for {self.silence_timeout_s:g} s"
        except (EOFError, OSError):
            cause = "ended"
        # first, because a thread that is stuck in a send may hold the worker's lock
        self.line.hang_up()
        with self._lock:
            self.loss = loss = UnavailableError(f"its rank {self.index} {cause}")
        on_lost(loss)
        for reply in self._expected.values():
            reply.set_exception(loss)

    def _has_spoken(self) -> bool:
        # Counted in ticks, so that time which the leader itself spent suspended is not held against the follower.
        silent_s = 0.0
        while silent_s < self.silence_timeout_s and not self.line.poll(_TICK_S):
            silent_s += _TICK_S
        return silent_s < self.silence_timeout_s

    def _take(self, reply: RankReply) -> None:
        if reply.number is None:
            self.memory = reply.result
        elif reply.error:
            self._expected.pop(reply.number).set_exception(reply.error)
        else:
            self._expected.pop(reply.number).set_result(reply.result)
