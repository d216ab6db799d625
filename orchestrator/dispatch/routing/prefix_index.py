"""The orchestrator's copy of which KV blocks one worker has cached, for cache-aware routing."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from baton.kv_events import KvEventKind
from baton.messages import BlockHash, KvChange, WorkerReport, build_kv_changes

ASK_AGAIN_S = 2.0  # the wait for a worker's list of blocks, before it is asked again


class RemotePrefixIndex:
    """The hashes in one worker's prefix cache, kept up to date from the KV events in its reports.

    Every report says how many changes there have been. If one was lost, the index is emptied, and
    ignores further changes until the worker has sent a full list, which begins with CREATED.
    """

    def __init__(self) -> None:
        # A value is 2 * priority + on_host. The garbage collector need not follow an integer.
        self.blocks: dict[BlockHash, int] = {}
        self.listeners: list[Callable[[KvChange], None]] = []  # told of each change
        self._num_changes = 0  # since the last CREATED
        self._asked_at: float | None = None  # None unless a full list is awaited

    def apply_report(self, report: WorkerReport, now: float) -> bool:
        """Applies a report's changes. Returns True if the worker must be asked for a full list."""
        for change in report.kv_changes or ():
            if change.kind is KvEventKind.CREATED:
                self.reset()
            elif self._asked_at is None:
                self._apply(change)
        if self._asked_at is None:
            if self._num_changes == report.stats.num_kv_changes:
                return False
            self.reset()
        elif now - self._asked_at < ASK_AGAIN_S:
            return False
        self._asked_at = now
        return True

    def reset(self) -> None:
        """Empties the index, and tells the listeners."""
        self.blocks = {}
        self._num_changes = 0
        self._asked_at = None
        for listener in self.listeners:
            listener(KvChange(KvEventKind.CREATED, []))

    def snapshot(self) -> Iterator[KvChange]:
        """Yields changes that lead from nothing to the present state, for a new listener."""
        hashes_by_state = defaultdict(list)
        for block_hash, state in self.blocks.items():
            hashes_by_state[state].append(block_hash)
        yield KvChange(KvEventKind.CREATED, [])
        for state, hashes in hashes_by_state.items():
            priority, on_host = divmod(state, 2)
            yield from build_kv_changes(
                KvEventKind.STORED, hashes, on_host=bool(on_host), priority=priority
            )

    def _apply(self, change: KvChange) -> None:
        self._num_changes += 1
        if change.kind is KvEventKind.REMOVED:
            for block_hash in change.hashes:
                self.blocks.pop(block_hash, None)
        else:
            self.blocks.update(dict.fromkeys(change.hashes, 2 * change.priority + change.on_host))
        for listener in self.listeners:
            listener(change)
