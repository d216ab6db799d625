"""The main loop of a follower (any rank but 0): it starts its leader's calls in the order sent.

rank_group.py is the leader's end.
"""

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
    run_on_thread,
    serialize,
)
from worker_process.settings import HEARTBEAT_S

log = logging.getLogger("baton")


def follow(rank: Rank, index: int, leader_address: ListenerAddress) -> None:
    """Connects to the leader as rank `index`, and runs its calls on `rank` until it has gone."""
    connection = RankConnection(leader_address.connect())
    has_ended = threading.Event()
    connection.send(serialize(index))
    threading.Thread(
        target=_send_heartbeats, args=(rank, connection, has_ended), name="heartbeat", daemon=True
    ).start()
    try:
        while call := _receive_call(connection):
            method = getattr(rank, call.method_name)
            if call.mode is CallMode.NO_REPLY:
                method(*call.args, **call.kwargs)
            elif call.mode is CallMode.ENQUEUE:
                futures = method(*call.args, **call.kwargs)
                _reply_when_done(futures, connection, call.call_id)
            else:
                future = run_on_thread(method, *call.args, **call.kwargs)
                _reply_when_done([future], connection, call.call_id)
    finally:
        has_ended.set()
        connection.close()


def _receive_call(connection: RankConnection) -> RankCall | None:
    """Waits for the next call. Returns None once the leader has gone."""
    try:
        return connection.receive()
    except (EOFError, OSError):
        return None


def _reply_when_done(
    pending: Sequence[Future[Any]],
    connection: RankConnection,
    call_id: int,
    previous: Future[Any] | None = None,
) -> None:
    """Replies with the last future's result once all are done, or with the first error.

    It does not block. It makes itself the callback of each future in turn, which is then passed to
    it as `previous`.
    """
    error = previous.exception() if previous else None
    if error:
        if not isinstance(error, BatonError | TransportError):
            log.error("A rank failed", exc_info=error)
            error = RuntimeError(repr(error))  # not every exception survives pickling
        connection.send(serialize(RankReply(call_id, error=error)))
    elif pending:
        pending[0].add_done_callback(partial(_reply_when_done, pending[1:], connection, call_id))
    else:
        result = previous.result() if previous else None
        connection.send(serialize(RankReply(call_id, result)))


def _send_heartbeats(rank: Rank, connection: RankConnection, has_ended: threading.Event) -> None:
    while not has_ended.wait(HEARTBEAT_S):
        memory = rank.memory_in_use() if rank.is_serving else MemoryUsage()
        connection.send(serialize(RankReply(call_id=None, result=memory)))
