"""The bookkeeping at one end of a link."""

from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from baton.messages import Piece, RequestKey

Job = TypeVar("Job")


@dataclass(eq=False)
class Transfer:
    """A piece, and the blocks that it is in or bound for at this end."""

    key: RequestKey
    sequence_number: int
    piece: Piece
    blocks: list[int]
    dropped: bool = False

    @classmethod
    def of(cls, key: RequestKey, sequence_number: int, piece: Piece, block_tables: list[list[int]]) -> "Transfer":
        blocks = block_tables[piece.group][piece.first_block : piece.end_block]
        return cls(key, sequence_number, piece, blocks)


class LinkEnd(Protocol):
    """What moves the bytes. None of these waits for the peer."""

    epoch: int

    def post(self, transfer: Transfer) -> None:
        """Both ends must post the same pieces in the same order. A piece that takes too long breaks the link."""

    def drop(self, transfer: Transfer) -> None:
        """At the receiver: the piece still arrives, but from now on nothing is written to its blocks."""

    def close(self) -> None:
        """From now on no block is read or written."""


@dataclass
class Ledger(Generic[Job]):
    """The requests that are using a link."""

    link: LinkEnd
    jobs: dict[RequestKey, Job] = field(default_factory=dict)
    next_sequence_number: int = 0
