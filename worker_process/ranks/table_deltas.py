"""Delta-encodes the block tables that a leader sends to its followers with each step.

Only the blocks that a table has gained are sent, so a plan's size does not grow with the lengths of
its sequences.
"""

from typing import NamedTuple

# Once more tables than this are remembered, both ends forget them all and start afresh.
_MAX_TABLES = 4096


class TableDeltas(NamedTuple):
    """One step's block tables, as the changes since the steps before it."""

    starts_afresh: bool
    keys: list[list[int]]  # for each chunk, the key of each of its tables
    new_blocks: dict[int, list[int]]  # by key


class TableEncoder:
    """The leader's end, which turns a step's block tables into what they have gained.

    It knows a table by its identity, since a table only grows. Every result must be decoded, in
    order.
    """

    def __init__(self) -> None:
        # This maps id(table) to the table and the number of its blocks that were sent. Holding the
        # table keeps its id from being reused.
        self._sent: dict[int, tuple[list[int], int]] = {}

    def encode(self, tables_by_chunk: list[list[list[int]]]) -> TableDeltas:
        starts_afresh = len(self._sent) > _MAX_TABLES
        if starts_afresh:
            self._sent.clear()
        new_blocks = {}
        for tables in tables_by_chunk:
            for table in tables:
                _, num_sent = self._sent.get(id(table), (table, 0))
                if len(table) > num_sent:
                    new_blocks[id(table)] = table[num_sent:]
                    self._sent[id(table)] = table, len(table)
        keys = [list(map(id, tables)) for tables in tables_by_chunk]
        return TableDeltas(starts_afresh, keys, new_blocks)


class TableDecoder:
    """A follower's end, which rebuilds the block tables.

    Its tables only grow, so they keep blocks that have since left a sliding window. No kernel reads
    those.
    """

    def __init__(self) -> None:
        self._tables: dict[int, list[int]] = {}

    def decode(self, deltas: TableDeltas) -> list[list[list[int]]]:
        if deltas.starts_afresh:
            self._tables.clear()
        for key, blocks in deltas.new_blocks.items():
            self._tables.setdefault(key, []).extend(blocks)
        return [[self._tables[key] for key in keys] for keys in deltas.keys]
