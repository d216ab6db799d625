"""What the context and generation roles know of a link: its interface, and the transfers on it.

This is bookkeeping only, with no torch and no threads, so the simulator uses it too.
"""

from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from baton.messages import KvChunk, RequestKey
from kv_transfer.plan import TransferPlanner

Progress = TypeVar("Progress")  # a role's record of how far one request's KV has got


@dataclass(eq=False)
class Transfer:
    """One KV chunk of a request, with the blocks at this end that it is read from or written to."""

    key: RequestKey
    sequence_number: int  # the chunk's number on its link, which is the same at both ends
    kv_chunk: KvChunk
    blocks: list[int]
    tokens: range  # counted from the start of the first block

    @classmethod
    def from_chunk(
        cls,
        key: RequestKey,
        sequence_number: int,
        kv_chunk: KvChunk,
        block_tables: list[list[int]],
        tokens_per_block: int,
    ) -> "Transfer":
        """Finds a chunk's blocks in the request's block tables, of which each group has one."""
        first_block, offset = divmod(kv_chunk.start, tokens_per_block)
        end_block = -(-kv_chunk.end // tokens_per_block)
        blocks = block_tables[kv_chunk.group][first_block:end_block]
        tokens = range(offset, offset + kv_chunk.end - kv_chunk.start)
        return cls(key, sequence_number, kv_chunk, blocks, tokens)


class LinkEnd(Protocol):
    """A whole worker's end of a link, as its role calls it. No method waits for the peer.

    `RankGroupLink` (worker_process/link_maker.py) implements it over a `RankLink` at each rank, and
    `SimulatedLinkEnd` implements it in the simulator.
    """

    epoch: int  # tells this link from earlier ones between the same two workers
    planner: TransferPlanner

    def post_transfer(self, transfer: Transfer) -> None:
        """Starts to send or receive a KV chunk. The role's `on_transferred` is told when it ends.

        Both ends must post the same chunks in the same order. A chunk that takes too long breaks
        the link.
        """

    def drop(self, transfer: Transfer) -> None:
        """Discards a posted chunk at the receiver: it still arrives, but is written to no block."""

    def close(self) -> None:
        """Closes the link, which from now on reads and writes no block."""


@dataclass
class TransferTable(Generic[Progress]):
    """A role's end of the link to one peer, with the requests whose KV is crossing it."""

    link: LinkEnd
    requests: dict[RequestKey, Progress] = field(default_factory=dict)
    # The sender gives this number to its next offer, and the receiver accepts no lower one.
    next_sequence_number: int = 0
