"""Divides a prompt's KV into the messages that carry it. Both ends work it out, and must agree."""

from dataclasses import dataclass

from baton.messages import Piece


@dataclass(frozen=True)
class TransferPlanner:
    tokens_per_block: int
    block_bytes: list[int]  # for each cache group
    max_piece_bytes: int  # the size of a link's staging buffer, which holds at least one block

    def pieces(self, num_tokens: int, first_block: int) -> list[Piece]:
        """The blocks of the first `num_tokens`, less those before `first_block`, which the receiver has."""
        end = -(-num_tokens // self.tokens_per_block)
        pieces = []
        for group, block_bytes in enumerate(self.block_bytes):
            blocks_per_piece = self.max_piece_bytes // block_bytes
            for start in range(first_block, end, blocks_per_piece):
                count = min(blocks_per_piece, end - start)
                pieces.append(Piece(group, start, count, count * block_bytes))
        return pieces
