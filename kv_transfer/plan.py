"""Divides a prompt's KV into the messages that carry it. The sender cuts the pieces, and the receiver checks them."""

from dataclasses import dataclass

from baton.messages import Piece


@dataclass(frozen=True)
class TransferPlanner:
    tokens_per_block: int
    block_bytes: list[int]  # for each cache group
    max_piece_bytes: int  # the size of a link's staging buffer, which holds at least one block

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.tokens_per_block)

    def pieces(self, first_block: int, end_block: int) -> list[Piece]:
        pieces = []
        for group, block_bytes in enumerate(self.block_bytes):
            blocks_per_piece = self.max_piece_bytes // block_bytes
            for start in range(first_block, end_block, blocks_per_piece):
                count = min(blocks_per_piece, end_block - start)
                pieces.append(Piece(group, start, count, count * block_bytes))
        return pieces

    def is_sound(self, piece: Piece) -> bool:
        """Whether this end would give those blocks the same size, and has room to stage them."""
        return (
            0 <= piece.group < len(self.block_bytes)
            and 0 < piece.num_bytes == piece.num_blocks * self.block_bytes[piece.group] <= self.max_piece_bytes
        )
