"""Which cached block goes next."""

from dataclasses import dataclass

from baton.messages import BlockHash
from baton.request import DEFAULT_RETENTION_PRIORITY
from model_engine.kv_cache.keyed_heap import KeyedHeap

_TICKS_PER_PRIORITY = 1 << 56


@dataclass(eq=False, slots=True)
class Entry:
    """A full block that prompts can hit."""

    hash: BlockHash
    parent: BlockHash | None
    place: int  # a block of the pool, or a slot on the host
    on_host: bool = False
    priority: int = DEFAULT_RETENTION_PRIORITY
    last_used: int = 0  # a tick of its pool
    order: "EvictionOrder | None" = None  # unless it is in use


class EvictionOrder:
    """The lowest priority, and within it the longest unused. But none goes before a block that continues it."""

    def __init__(self) -> None:
        self._members: dict[BlockHash, Entry] = {}
        self._num_children: dict[BlockHash | None, int] = {}  # among the members
        self._leaves: KeyedHeap[Entry] = KeyedHeap()

    def __len__(self) -> int:
        return len(self._members)

    def continues(self, entry: Entry) -> bool:
        return entry.hash in self._num_children

    def add(self, entry: Entry) -> None:
        entry.order, self._members[entry.hash] = self, entry
        self._num_children[entry.parent] = self._num_children.get(entry.parent, 0) + 1
        if entry.parent in self._members:
            self._leaves.discard(self._members[entry.parent])
        self.rank(entry)

    def remove(self, entry: Entry) -> None:
        entry.order = None
        del self._members[entry.hash]
        self._leaves.discard(entry)
        if num_siblings := self._num_children.pop(entry.parent) - 1:
            self._num_children[entry.parent] = num_siblings
        elif entry.parent in self._members:
            self.rank(self._members[entry.parent])

    def rank(self, member: Entry) -> None:
        if member.hash not in self._num_children:
            self._leaves.put(member, member.priority * _TICKS_PER_PRIORITY + member.last_used)

    def pop(self) -> Entry:
        _, entry = self._leaves.first()
        self.remove(entry)
        return entry
