"""The changes of a prefix cache, until they are reported."""

from collections.abc import Iterable

from baton.kv_events import KvEventKind
from baton.messages import MAX_HASHES_PER_CHANGE, KvChange
from model_engine.kv_cache.eviction import Entry


class Journal:
    def __init__(self) -> None:
        self.num_changes = 0  # since the last CREATED, by which a reader can tell that it has lost one
        self._unreported: list[KvChange] = []

    def note(self, kind: KvEventKind, entry: Entry) -> None:
        if self._unreported:
            last = self._unreported[-1]
            is_alike = last.kind is kind and last.on_host == entry.on_host and last.priority == entry.priority
            if is_alike and len(last.hashes) < MAX_HASHES_PER_CHANGE:
                last.hashes.append(entry.hash)
                return
        self._unreported.append(KvChange(kind, [entry.hash], entry.on_host, entry.priority))
        self.num_changes += 1

    def start_over(self, entries: Iterable[Entry]) -> None:
        self._unreported, self.num_changes = [KvChange(KvEventKind.CREATED, [])], 0
        for entry in sorted(entries, key=lambda each: (each.on_host, each.priority)):
            self.note(KvEventKind.STORED, entry)

    def take(self) -> list[KvChange]:
        changes, self._unreported = self._unreported, []
        return changes
