"""The prefix cache's index: finds blocks by their hash, in the pool or in the host tier."""

from collections.abc import Sequence
from itertools import cycle

from baton.kv_events import KvEventKind
from baton.messages import BlockHash
from baton.request import DEFAULT_RETENTION_PRIORITY
from model_engine.kv_cache.events import KvEventLog
from model_engine.kv_cache.eviction import CachedBlock, KeyedHeap
from model_engine.kv_cache.sliding_window import SlidingWindowPolicy


class PrefixIndex:
    """One cache group's cached blocks and their priorities. Every change goes to `event_log`."""

    def __init__(self, event_log: KvEventLog | None = None) -> None:
        self.by_hash: dict[BlockHash, CachedBlock] = {}
        self.by_block: dict[int, CachedBlock] = {}  # only those in the pool
        self._event_log = event_log
        self._expiries: KeyedHeap[CachedBlock] = KeyedHeap()

    def __contains__(self, block: int) -> bool:
        return block in self.by_block

    def add(self, cached: CachedBlock) -> None:
        self.by_hash[cached.hash] = cached
        self.by_block[cached.location] = cached
        self._record(KvEventKind.STORED, cached)

    def switch_tier(self, cached: CachedBlock, location: int) -> None:
        """Records that a block has moved to `location` in the other tier."""
        if cached.on_host:
            self.by_block[location] = cached
        else:
            del self.by_block[cached.location]
        cached.location = location
        cached.on_host = not cached.on_host
        self._record(KvEventKind.UPDATED, cached)

    def remove(self, cached: CachedBlock) -> None:
        del self.by_hash[cached.hash]
        if not cached.on_host:
            del self.by_block[cached.location]
        self._expiries.discard(cached)
        self._record(KvEventKind.REMOVED, cached)

    def set_priority(self, cached: CachedBlock, priority: int, until: float | None) -> None:
        """Sets a block's retention priority, until a time on the clock or else for good."""
        if until is None:
            self._expiries.discard(cached)
        else:
            self._expiries.put(cached, until)
        if priority != cached.priority:
            cached.priority = priority
            if cached.eviction_order:
                cached.eviction_order.update_rank(cached)
            self._record(KvEventKind.UPDATED, cached)

    def expire(self, now: float) -> None:
        """Returns the blocks whose priority has run out to the default one."""
        while self._expiries:
            until, cached = self._expiries.peek()
            if until > now:
                break
            self.set_priority(cached, DEFAULT_RETENTION_PRIORITY, until=None)

    def _record(self, kind: KvEventKind, cached: CachedBlock) -> None:
        if self._event_log:
            self._event_log.record(kind, cached)


def find_longest_hit(
    indexes: Sequence[PrefixIndex],
    window_policies: Sequence[SlidingWindowPolicy],
    hashes: Sequence[BlockHash],
) -> int:
    """Returns the longest prefix, in blocks, after which every cache group can continue.

    A group with a sliding window needs only the blocks in the window. So when one group shortens
    the prefix, the others must be asked again.
    """
    num_hits = len(hashes)
    num_agreeing = 0
    groups = cycle(zip(indexes, window_policies, strict=True))
    while num_agreeing < len(indexes):
        index, policy = next(groups)
        is_satisfied = False
        while not is_satisfied:
            is_satisfied = True
            for entry in policy.visible_entries(num_hits):
                if hashes[entry] not in index.by_hash:
                    # Any shorter prefix that includes the missing block would need it too.
                    num_hits = entry
                    num_agreeing = 0
                    is_satisfied = False
                    break
        num_agreeing += 1
    return num_hits
