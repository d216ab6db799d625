"""Finds blocks by their content, in the pool or on the host."""

from collections.abc import Sequence

from baton.kv_events import KvEventKind
from baton.messages import BlockHash
from baton.request import DEFAULT_RETENTION_PRIORITY
from model_engine.kv_cache.events import KvEventLog
from model_engine.kv_cache.eviction import CachedBlock, KeyedHeap
from model_engine.kv_cache.sliding_window import SlidingWindowPolicy


class PrefixIndex:
    def __init__(self, journal: KvEventLog | None = None) -> None:
        self.by_hash: dict[BlockHash, CachedBlock] = {}
        self.by_block: dict[int, CachedBlock] = {}  # those in the pool
        self._journal = journal
        self._expiries: KeyedHeap[CachedBlock] = KeyedHeap()

    def __contains__(self, block: int) -> bool:
        return block in self.by_block

    def add(self, entry: CachedBlock) -> None:
        self.by_hash[entry.hash] = self.by_block[entry.place] = entry
        self._note(KvEventKind.STORED, entry)

    def move(self, entry: CachedBlock, place: int) -> None:
        """To the other tier."""
        if entry.on_host:
            self.by_block[place] = entry
        else:
            del self.by_block[entry.place]
        entry.place, entry.on_host = place, not entry.on_host
        self._note(KvEventKind.UPDATED, entry)

    def remove(self, entry: CachedBlock) -> None:
        del self.by_hash[entry.hash]
        if not entry.on_host:
            del self.by_block[entry.place]
        self._expiries.discard(entry)
        self._note(KvEventKind.REMOVED, entry)

    def retain(self, entry: CachedBlock, priority: int, until: float | None) -> None:
        if until is None:
            self._expiries.discard(entry)
        else:
            self._expiries.put(entry, until)
        if priority != entry.priority:
            entry.priority = priority
            if entry.order:
                entry.order.rank(entry)
            self._note(KvEventKind.UPDATED, entry)

    def expire(self, now: float) -> None:
        while self._expiries and (first := self._expiries.first())[0] <= now:
            self.retain(first[1], DEFAULT_RETENTION_PRIORITY, until=None)

    def _note(self, kind: KvEventKind, entry: CachedBlock) -> None:
        if self._journal:
            self._journal.note(kind, entry)


def longest_hit(
    indexes: Sequence[PrefixIndex],
    window_policies: Sequence[SlidingWindowPolicy],
    hashes: Sequence[BlockHash],
) -> int:
    """In blocks: the longest prefix after which every cache group has all that it needs to go on."""
    num_hits = len(hashes)
    is_agreed = False
    while not is_agreed:
        is_agreed = True
        for index, window_policy in zip(indexes, window_policies, strict=True):
            # A shorter prefix that has the missing block would need it too.
            missing = next(
                (
                    at
                    for at in window_policy.visible_after(num_hits)
                    if hashes[at] not in index.by_hash
                ),
                None,
            )
            if missing is not None:
                num_hits = missing
                is_agreed = False
    return num_hits
