"""The changes of a prefix cache, until they are reported."""

from collections import defaultdict
from collections.abc import Iterable

from baton.kv_events import KvEventKind
from baton.messages import BlockHash, KvChange, kv_changes_of
from model_engine.kv_cache.eviction import CachedBlock


class KvEventLog:
    """Only a block's net change is reported, so that the many blocks of a prompt make few changes."""

    def __init__(self) -> None:
        # taken since the last CREATED, by which a reader can tell that it has lost one
        self.num_changes = 0
        self._touched: dict[BlockHash, CachedBlock | None] = {}  # None for those that are gone
        self._new: set[BlockHash] = set()  # those that a reader does not know
        self._starts_over = False

    def note(self, kind: KvEventKind, entry: CachedBlock) -> None:
        if kind is KvEventKind.STORED and entry.hash not in self._touched:
            self._new.add(entry.hash)
        self._touched[entry.hash] = None if kind is KvEventKind.REMOVED else entry

    def start_over(self, entries: Iterable[CachedBlock]) -> None:
        self._touched = {entry.hash: entry for entry in entries}
        self._new = set(self._touched)
        self._starts_over = True
        self.num_changes = 0

    def take(self) -> list[KvChange]:
        if not (self._touched or self._starts_over):
            return []
        removed = []
        present = defaultdict(list)
        for block_hash, entry in self._touched.items():
            if entry:
                present[block_hash in self._new, entry.on_host, entry.priority].append(block_hash)
            elif block_hash not in self._new:
                removed.append(block_hash)
        changes = kv_changes_of(KvEventKind.REMOVED, removed)
        for (is_new, on_host, priority), hashes in present.items():
            changes += kv_changes_of(
                KvEventKind.STORED if is_new else KvEventKind.UPDATED, hashes, on_host, priority
            )
        self.num_changes += len(changes)
        created = [KvChange(KvEventKind.CREATED, [])] if self._starts_over else []
        self._touched = {}
        self._new = set()
        self._starts_over = False
        return created + changes
