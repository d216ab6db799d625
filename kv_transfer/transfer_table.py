"""The bookkeeping at one end of a link."""

from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from baton.messages import KvChunk, RequestKey
from kv_transfer.plan import TransferPlanner

Job = TypeVar("Job")


@dataclass(eq=False)
class Transfer:
    """A piece, and the blocks that it is in or bound for at this end."""

    key: RequestKey
    sequence_number: int
    piece: KvChunk
    blocks: list[int]
    tokens: range  # counted from the start of the first block

    @classmethod
    def of(
        cls, key: RequestKey, number: int, piece: KvChunk, tables: list[list[int]], block_size: int
    ) -> "Transfer":
        first, offset = divmod(piece.start, block_size)
        blocks = tables[piece.group][first : -(-piece.end // block_size)]
        return cls(key, number, piece, blocks, range(offset, offset + piece.end - piece.start))


class LinkEnd(Protocol):
    """What moves the bytes. None of these waits for the peer."""

    epoch: int
    planner: TransferPlanner

    def post(self, transfer: Transfer) -> None:
        """Both ends must post the same pieces in the same order. A piece that takes too long breaks the link."""

    def drop(self, transfer: Transfer) -> None:
        """At the receiver: the piece still arrives, but from now on nothing is written to its blocks."""

    def close(self) -> None:
        """From now on no block is read or written."""


@dataclass
class TransferTable(Generic[Job]):
    """The requests that are using a link."""

    link: LinkEnd
    jobs: dict[RequestKey, Job] = field(default_factory=dict)
    next_sequence_number: int = 0
