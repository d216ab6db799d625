"""Sends a follower only the blocks that each table has gained, so a plan's size is flat in the sequences' lengths."""

from typing import NamedTuple

_MAX_TABLES = 4096  # that are remembered; after so many, both ends start afresh


class TableDeltas(NamedTuple):
    starts_afresh: bool
    keys: list[list[int]]  # for each chunk, one for each of its tables
    new_blocks: dict[int, list[int]]  # by key


class TableEncoder:
    """Turns a step's block tables into what they have gained.

    Knows a table by its identity, since it only grows. Every result must be decoded, in order.
    """

    def __init__(self) -> None:
        # by id(): the table, which keeps that id, and how much of it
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
        return TableDeltas(
            starts_afresh, [list(map(id, tables)) for tables in tables_by_chunk], new_blocks
        )


class TableDecoder:
    """Rebuilds the block tables on a follower.

    They only grow, so they keep the blocks that a window has since hidden, which no kernel reads.
    """

    def __init__(self) -> None:
        self._tables: dict[int, list[int]] = {}

    def decode(self, deltas: TableDeltas) -> list[list[list[int]]]:
        if deltas.starts_afresh:
            self._tables.clear()
        for key, blocks in deltas.new_blocks.items():
            self._tables.setdefault(key, []).extend(blocks)
        return [[self._tables[key] for key in keys] for keys in deltas.keys]
