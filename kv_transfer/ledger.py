"""The bookkeeping at one end of a link."""

from collections.abc import Callable
from dataclasses import dataclass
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
        blocks = block_tables[piece.group][piece.first_block : piece.first_block + piece.num_blocks]
        return cls(key, sequence_number, piece, blocks)


class LinkEnd(Protocol):
    """What moves the bytes. None of these waits for the peer."""

    epoch: int

    def post(self, transfer: Transfer) -> None:
        """Both ends must post the same pieces in the same order."""

    def drop(self, transfer: Transfer) -> None:
        """At the receiver: the piece still arrives, but from now on nothing is written to its blocks."""

    def close(self) -> None:
        """From now on no block is read or written."""


class Ledger(Generic[Job]):
    """The requests that are using a link, and how long it has been since any of them made progress."""

    def __init__(self, link: LinkEnd, clock: Callable[[], float]) -> None:
        self.link = link
        self.jobs: dict[RequestKey, Job] = {}
        self.next_sequence_number = 0
        self._clock = clock
        self._last_progress = clock()

    def add(self, key: RequestKey, job: Job) -> None:
        if not self.jobs:  # otherwise a stream of new requests would keep a dead link alive
            self.note_progress()
        self.jobs[key] = job

    def note_progress(self) -> None:
        self._last_progress = self._clock()

    def is_stalled(self, timeout_s: float) -> bool:
        return bool(self.jobs) and self._clock() - self._last_progress > timeout_s
