"""Passes the workers' KV cache events to outside readers, such as a cache-aware router.

Each reader has bounded buffers, so a slow one holds nothing up.
"""

import asyncio
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from baton.kv_events import KvEvent, KvEventKind
from baton.messages import KvChange
from orchestrator.dispatch.routing.worker_record import WorkerRecord


class _EventBuffer:
    """One worker's KV changes that one reader has yet to read.

    The reader first gets a snapshot of the worker's cache. If the buffer overflows, it is emptied,
    and the reader gets a MISSED event and then a new snapshot.
    """

    def __init__(self, worker: WorkerRecord, size: int, has_events: asyncio.Event) -> None:
        self._worker = worker
        self._max_size = size
        self._has_events = has_events
        self._changes: deque[KvChange] = deque()
        # The snapshot is read before the changes. Only the size of the worker's pools limits it.
        self._snapshot: deque[KvChange] = deque()
        self._needs_snapshot = True
        self._num_missed = 0

    def add(self, change: KvChange) -> None:
        if self._num_missed or len(self._changes) == self._max_size:
            self._num_missed += len(self._changes) + len(self._snapshot) + 1
            self._changes.clear()
            self._snapshot.clear()
        elif not self._needs_snapshot:
            self._changes.append(change)
        self._has_events.set()

    def take(self) -> KvEvent | None:
        """Returns the next event, or None if there is none yet."""
        if num_missed := self._num_missed:
            self._needs_snapshot = True
            self._num_missed = 0
            return KvEvent(worker=self._worker.name, kind=KvEventKind.MISSED, num_missed=num_missed)
        if self._needs_snapshot:
            self._snapshot = deque(self._worker.load_estimate.prefix_index.snapshot())
            self._needs_snapshot = False
        queue = self._snapshot or self._changes
        return self._to_event(queue.popleft()) if queue else None

    def _to_event(self, change: KvChange) -> KvEvent:
        name = self._worker.name
        process = self._worker.info
        if change.kind is KvEventKind.CREATED:
            return KvEvent(
                worker=name,
                kind=change.kind,
                tokens_per_block=process.tokens_per_block,
                num_blocks=process.stats.kv_blocks.total,
                num_host_blocks=process.stats.host_blocks.total,
            )
        return KvEvent(
            worker=name,
            kind=change.kind,
            block_hashes=change.hashes,
            on_host=change.on_host,
            priority=change.priority,
        )


class KvEventReader:
    """One client's subscription to the KV events of some workers."""

    def __init__(self, subscriptions: ExitStack) -> None:
        self._subscriptions = subscriptions
        self._has_events = asyncio.Event()
        self._buffers: deque[_EventBuffer] = deque()

    def subscribe(self, worker: WorkerRecord, buffer_size: int) -> None:
        buffer = _EventBuffer(worker, buffer_size, self._has_events)
        listeners = worker.load_estimate.prefix_index.listeners
        listeners.append(buffer.add)
        self._subscriptions.callback(listeners.remove, buffer.add)
        self._buffers.append(buffer)
        self._has_events.set()

    async def next(self) -> KvEvent:
        """Waits for the next event, taking from the workers in turn."""
        while True:
            for _ in range(len(self._buffers)):
                self._buffers.rotate(-1)
                if event := self._buffers[-1].take():
                    return event
            self._has_events.clear()
            await self._has_events.wait()


@contextmanager
def open_reader(buffer_sizes: Mapping[WorkerRecord, int]) -> Iterator[KvEventReader]:
    """Yields a reader that is subscribed to these workers, and unsubscribes it on exit."""
    with ExitStack() as subscriptions:
        reader = KvEventReader(subscriptions)
        for worker, size in buffer_sizes.items():
            reader.subscribe(worker, size)
        yield reader
