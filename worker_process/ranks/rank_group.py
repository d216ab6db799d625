"""Calls a method on every rank of a worker, from its leader, and notices a follower's death.

`group.call(Rank.load, ...)` is the counterpart of vLLM's `collective_rpc("load_model")`.
follower.py is the other end.
"""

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
    run_on_thread,
    serialize,
    wait_for_results,
)

P = ParamSpec("P")
T = TypeVar("T")
RankMethod = Callable[Concatenate[Rank, P], T]  # such as `Rank.load`

# This is the heartbeat timeout during start-up. Compiling and loading can hold the GIL for far
# longer than a step does.
LOADING_SILENCE_S = 60.0
_TICK_S = 0.25


class RankGroup:
    """All the ranks of a worker: the leader, in this process, and a connection to each follower.

    Each rank starts calls in the order that they were made. `call` and `call_async` get a thread
    each, but `enqueue` and `call_without_reply` take effect before the next call starts. So once a
    block's transfer is dropped or its link closed, the block can go to another request at once: no
    rank hears of its new use first.
    """

    def __init__(self, leader: Rank, follower_sockets: list[socket.socket]) -> None:
        self.leader = leader
        # This is called when a rank is lost or fails a step. `watch_followers` sets it.
        self.on_failure: Callable[[Exception], None] = lambda error: None
        self._call_ids = count()
        followers = [
            _Follower(RankConnection(connected), on_lost=lambda error: self.on_failure(error))
            for connected in follower_sockets
        ]
        self._followers = sorted(followers, key=lambda follower: follower.index)

    def call(self, method: RankMethod[P, T], /, *args: P.args, **kwargs: P.kwargs) -> list[T]:
        """Calls a method on all ranks at once, and returns their results in the ranks' order."""
        if not self._followers:
            return [method(self.leader, *args, **kwargs)]
        return wait_for_results(self.call_async(method, *args, **kwargs))

    def call_async(
        self, method: RankMethod[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[Future[T]]:
        """Starts a method on a thread of each rank, and returns the futures of their results."""
        leader_result = run_on_thread(method, self.leader, *args, **kwargs)
        return [leader_result, *self._send(CallMode.ON_THREAD, method, args, kwargs)]

    def enqueue(
        self, method: RankMethod[P, list[Future[None]]], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[Future[None]]:
        """Queues work on every rank, by a method that returns that work's futures without blocking.

        The work has ended everywhere once all of the returned futures are done.
        """
        replies = self.enqueue_on_followers(method, *args, **kwargs)
        return [*replies, *method(self.leader, *args, **kwargs)]

    def enqueue_on_followers(
        self, method: RankMethod[P, list[Future[None]]], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[Future[None]]:
        """Does what `enqueue` does, but not on the leader. Returns a future for each follower."""
        return self._send(CallMode.ENQUEUE, method, args, kwargs)

    def call_without_reply(
        self, method: RankMethod[P, None], /, *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Calls a method on the leader now, and on each follower before any later call."""
        self._send(CallMode.NO_REPLY, method, args, kwargs)
        method(self.leader, *args, **kwargs)

    def watch_followers(
        self, silence_timeout_s: float, on_failure: Callable[[Exception], None]
    ) -> None:
        """Has a follower's loss reported to `on_failure`, even if it has happened already.

        Call it once the worker serves. The timeout takes the place of `LOADING_SILENCE_S`.
        """
        self.on_failure = on_failure
        for follower in self._followers:
            follower.silence_timeout_s = silence_timeout_s
            if follower.loss:
                on_failure(follower.loss)

    def memory_in_use(self) -> MemoryUsage:
        """Returns the sum over the ranks. A follower's figure is from its last heartbeat."""
        usages = [self.leader.memory_in_use(), *(follower.memory for follower in self._followers)]
        return MemoryUsage(
            host_bytes=sum(usage.host_bytes for usage in usages),
            gpu_bytes=sum(usage.gpu_bytes for usage in usages),
        )

    def disconnect_followers(self) -> None:
        """Closes the followers' connections, which ends their main loops."""
        for follower in self._followers:
            follower.connection.close()

    def _send(
        self,
        mode: CallMode,
        method: Callable[..., object],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> list[Future[Any]]:
        """Sends a call to every follower, and returns the futures of their replies, if any."""
        if not self._followers:
            return []
        call = RankCall(next(self._call_ids), mode, method_name(method), args, kwargs)
        replies = []
        if mode is not CallMode.NO_REPLY:
            replies = [follower.expect_reply(call.call_id) for follower in self._followers]
        message = serialize(call)
        for follower in self._followers:
            follower.connection.send(message)
        return replies


class _Follower:
    """The leader's record of one follower, with a thread that reads its replies and heartbeats."""

    def __init__(self, connection: RankConnection, on_lost: Callable[[Exception], None]) -> None:
        self.connection = connection
        self.memory = MemoryUsage()
        self.silence_timeout_s = LOADING_SILENCE_S
        self.index: int = connection.receive()
        self.loss: Exception | None = None  # how the follower was lost, once it is
        self._pending_replies: dict[int, Future[Any]] = {}  # by call ID
        self._lock = threading.Lock()
        threading.Thread(
            target=self._read_until_lost, args=(on_lost,), name="follower", daemon=True
        ).start()

    def expect_reply(self, call_id: int) -> Future[Any]:
        """Returns the future of a call's reply, which fails if the follower is or gets lost."""
        reply: Future[Any] = Future()
        with self._lock:
            if self.loss:
                reply.set_exception(self.loss)
            else:
                self._pending_replies[call_id] = reply
        return reply

    def _read_until_lost(self, on_lost: Callable[[Exception], None]) -> None:
        try:
            while self._wait_for_message():
                self._on_reply(self.connection.receive())
            cause = f"sent no heartbeat for {self.silence_timeout_s:g} s"
        except (EOFError, OSError):
            cause = "ended"
        # Closing comes first, because a thread that is stuck in a send may hold the worker's lock.
        self.connection.close()
        loss = UnavailableError(f"its rank {self.index} {cause}")
        with self._lock:
            self.loss = loss
        on_lost(loss)
        for reply in self._pending_replies.values():
            reply.set_exception(loss)

    def _wait_for_message(self) -> bool:
        """Returns True once there is something to read, or False after the silence timeout."""
        # Ticks are counted, so that time which the leader itself spent suspended is not held
        # against the follower.
        silent_s = 0.0
        while silent_s < self.silence_timeout_s and not self.connection.poll(_TICK_S):
            silent_s += _TICK_S
        return silent_s < self.silence_timeout_s

    def _on_reply(self, reply: RankReply) -> None:
        if reply.call_id is None:
            self.memory = reply.result
        elif reply.error:
            self._pending_replies.pop(reply.call_id).set_exception(reply.error)
        else:
            self._pending_replies.pop(reply.call_id).set_result(reply.result)
