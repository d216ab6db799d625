"""KV events: the changes to a prefix cache, which the worker reports to the orchestrator."""

from collections import defaultdict
from collections.abc import Iterable

from baton.kv_events import KvEventKind
from baton.messages import BlockHash, KvChange, build_kv_changes
from model_engine.kv_cache.eviction import CachedBlock


class KvEventLog:
    """Collects a prefix cache's changes between two reports.

    Only each block's net change is reported, and blocks that changed alike share one KvChange.
    """

    def __init__(self) -> None:
        # This counts the changes taken since the last CREATED, so a reader can tell if it lost one.
        self.num_changes = 0
        self._touched: dict[BlockHash, CachedBlock | None] = {}  # None for a block that is gone
        self._new: set[BlockHash] = set()  # the touched blocks that a reader does not know
        self._has_restarted = False

    def record(self, kind: KvEventKind, cached: CachedBlock) -> None:
        if kind is KvEventKind.STORED and cached.hash not in self._touched:
            self._new.add(cached.hash)
        self._touched[cached.hash] = None if kind is KvEventKind.REMOVED else cached

    def restart(self, all_cached: Iterable[CachedBlock]) -> None:
        """Makes the next `take` begin with CREATED, and list all of these blocks as stored."""
        self._touched = {cached.hash: cached for cached in all_cached}
        self._new = set(self._touched)
        self._has_restarted = True
        self.num_changes = 0

    def take(self) -> list[KvChange]:
        """Returns the changes since the last call."""
        if not (self._touched or self._has_restarted):
            return []
        removed = []
        present = defaultdict(list)
        for block_hash, cached in self._touched.items():
            is_new = block_hash in self._new
            if cached:
                present[is_new, cached.on_host, cached.priority].append(block_hash)
            elif not is_new:
                removed.append(block_hash)
        changes = build_kv_changes(KvEventKind.REMOVED, removed)
        for (is_new, on_host, priority), hashes in present.items():
            kind = KvEventKind.STORED if is_new else KvEventKind.UPDATED
            changes += build_kv_changes(kind, hashes, on_host, priority)
        self.num_changes += len(changes)
        created = [KvChange(KvEventKind.CREATED, [])] if self._has_restarted else []
        self._touched = {}
        self._new = set()
        self._has_restarted = False
        return created + changes
