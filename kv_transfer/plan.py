"""Divides a prompt's KV into the messages that carry it. The sender cuts the pieces, and the receiver checks them."""

from dataclasses import dataclass

from baton.messages import Piece

MAX_PIECE_TOKENS = 1024  # a short prompt's pieces wait behind the ones that are on the link already


@dataclass(frozen=True)
class TransferPlanner:
    tokens_per_block: int
    block_bytes: list[int]  # for each cache group
    max_piece_bytes: int  # the size of a link's staging buffer, which holds at least one block

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.tokens_per_block)

    def first_piece(self, group: int, first_block: int, end_block: int) -> Piece:
        """As many of those blocks as one message carries."""
        block_bytes = self.block_bytes[group]
        most = min(self.max_piece_bytes // block_bytes, self.blocks_for(MAX_PIECE_TOKENS))
        count = min(most, end_block - first_block)
        return Piece(group, first_block, count, count * block_bytes)

    def pieces(self, first_block: int, end_block: int) -> list[Piece]:
        """Of a prompt whose blocks are all ready."""
        pieces = []
        for group in range(len(self.block_bytes)):
            start = first_block
            while start < end_block:
                pieces.append(self.first_piece(group, start, end_block))
                start = pieces[-1].end_block
        return pieces

    def is_sound(self, piece: Piece) -> bool:
        """Whether this end would give those blocks the same size, and has room to stage them."""
        return (
            0 <= piece.group < len(self.block_bytes)
            and 0 < piece.num_bytes == piece.num_blocks * self.block_bytes[piece.group] <= self.max_piece_bytes
        )
