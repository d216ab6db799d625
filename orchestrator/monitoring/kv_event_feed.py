"""Passes the workers' KV events to outside readers. Each has bounded buffers, so that none can hold anything up."""

import asyncio
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from baton.kv_events import KvEvent, KvEventKind
from baton.messages import KvChange
from orchestrator.dispatch.routing.worker_record import WorkerRecord


class _Buffer:
    """One worker's changes for one reader."""

    def __init__(self, worker: WorkerRecord, size: int, has_news: asyncio.Event) -> None:
        self._worker = worker
        self._size = size
        self._has_news = has_news
        self._changes: deque[KvChange] = deque()
        # goes first, and is as large as the pools make it
        self._snapshot: deque[KvChange] = deque()
        self._needs_snapshot = True
        self._num_missed = 0

    def add(self, change: KvChange) -> None:
        if self._num_missed or len(self._changes) == self._size:
            self._num_missed += len(self._changes) + len(self._snapshot) + 1
            self._changes.clear()
            self._snapshot.clear()
        elif not self._needs_snapshot:
            self._changes.append(change)
        self._has_news.set()

    def take(self) -> KvEvent | None:
        if num_missed := self._num_missed:
            self._needs_snapshot = True
            self._num_missed = 0
            return KvEvent(worker=self._worker.name, kind=KvEventKind.MISSED, num_missed=num_missed)
        if self._needs_snapshot:
            self._snapshot = deque(self._worker.load_estimate.prefix_index.snapshot())
            self._needs_snapshot = False
        waiting = self._snapshot or self._changes
        return self._event_of(waiting.popleft()) if waiting else None

    def _event_of(self, change: KvChange) -> KvEvent:
        name = self._worker.name
        process = self._worker.process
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


class KvReader:
    def __init__(self, listening: ExitStack) -> None:
        self._listening = listening
        self._has_news = asyncio.Event()
        self._buffers: deque[_Buffer] = deque()

    def listen_to(self, worker: WorkerRecord, buffer_size: int) -> None:
        buffer = _Buffer(worker, buffer_size, self._has_news)
        listeners = worker.load_estimate.prefix_index.listeners
        listeners.append(buffer.add)
        self._listening.callback(listeners.remove, buffer.add)
        self._buffers.append(buffer)
        self._has_news.set()

    async def next(self) -> KvEvent:
        """The workers take turns."""
        while True:
            for _ in range(len(self._buffers)):
                self._buffers.rotate(-1)
                if event := self._buffers[-1].take():
                    return event
            self._has_news.clear()
            await self._has_news.wait()


@contextmanager
def reading(buffer_sizes: Mapping[WorkerRecord, int]) -> Iterator[KvReader]:
    with ExitStack() as listening:
        reader = KvReader(listening)
        for worker, size in buffer_sizes.items():
            reader.listen_to(worker, size)
        yield reader
