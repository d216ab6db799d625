"""The orchestrator's copy of one worker's prefix index."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from baton.kv_events import KvEventKind
from baton.messages import BlockHash, KvChange, Report, kv_changes_of

ASK_AGAIN_S = 2.0


class RemotePrefixIndex:
    """Every report says how many changes there have been. If one is missing, the copy starts over from a full list."""

    def __init__(self) -> None:
        # tier and priority as an integer, which the collector need not follow
        self.blocks: dict[BlockHash, int] = {}
        self.listeners: list[Callable[[KvChange], None]] = []
        self._num_changes = 0
        self._asked_at: float | None = None

    def follow(self, report: Report, now: float) -> bool:
        """True if the worker must be asked to list its blocks."""
        for change in report.kv_changes or ():
            if change.kind is KvEventKind.CREATED:
                self.reset()
            elif self._asked_at is None:
                self._apply(change)
        if self._asked_at is None:
            if self._num_changes == report.stats.kv_changes:
                return False
            self.reset()
        elif now - self._asked_at < ASK_AGAIN_S:
            return False
        self._asked_at = now
        return True

    def reset(self) -> None:
        self.blocks = {}
        self._num_changes = 0
        self._asked_at = None
        for listener in self.listeners:
            listener(KvChange(KvEventKind.CREATED, []))

    def snapshot(self) -> Iterator[KvChange]:
        """The changes that lead to the present state."""
        by_state = defaultdict(list)
        for block_hash, state in self.blocks.items():
            by_state[state].append(block_hash)
        yield KvChange(KvEventKind.CREATED, [])
        for state, hashes in by_state.items():
            yield from kv_changes_of(
                KvEventKind.STORED, hashes, on_host=bool(state % 2), priority=state // 2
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
