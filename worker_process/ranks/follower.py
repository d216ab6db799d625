"""A rank that does what its leader says, in that order."""

import logging
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from baton.errors import BatonError
from baton.messages import MemoryUsage
from kv_transfer.transport import TransportError
from worker_process.authenticated_listener import ListenerAddress
from worker_process.ranks.rank import Rank
from worker_process.ranks.rpc import (
    CallMode,
    RankCall,
    RankConnection,
    RankReply,
    on_a_thread,
    pickled,
)
from worker_process.settings import HEARTBEAT_S

log = logging.getLogger("baton")


def follow(rank: Rank, index: int, invitation: ListenerAddress) -> None:
    """Returns once the leader has gone."""
    line = RankConnection(invitation.accept())
    has_ended = threading.Event()
    line.send(pickled(index))
    threading.Thread(
        target=_beat, args=(rank, line, has_ended), name="heartbeat", daemon=True
    ).start()
    try:
        while call := _next_call(line):
            method = getattr(rank, call.method_name)
            if call.manner is CallMode.TELLS:
                method(*call.args, **call.kwargs)
            elif call.manner is CallMode.POSTS:
                _reply_after(method(*call.args, **call.kwargs), line, call.number)
            else:
                _reply_after([on_a_thread(method, *call.args, **call.kwargs)], line, call.number)
    finally:
        has_ended.set()
        line.hang_up()


def _next_call(line: RankConnection) -> RankCall | None:
    try:
        return line.receive()
    except (EOFError, OSError):
        return None


def _reply_after(
    futures: Sequence[Future[Any]],
    line: RankConnection,
    number: int,
    last: Future[Any] | None = None,
) -> None:
    """With the last one's result, or the first error."""
    if last and (error := last.exception()):
        if not isinstance(error, BatonError | TransportError):
            log.error("A rank failed", exc_info=error)
            error = RuntimeError(repr(error))  # not every exception survives pickling
        line.send(pickled(RankReply(number, error=error)))
    elif futures:
        futures[0].add_done_callback(partial(_reply_after, futures[1:], line, number))
    else:
        line.send(pickled(RankReply(number, last.result() if last else None)))


def _beat(rank: Rank, line: RankConnection, has_ended: threading.Event) -> None:
    while not has_ended.wait(HEARTBEAT_S):
        line.send(
            pickled(RankReply(None, rank.memory_in_use() if rank.is_serving else MemoryUsage()))
        )
