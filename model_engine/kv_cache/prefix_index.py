"""Finds blocks by their content."""

import hashlib
from array import array
from collections.abc import Iterable

BlockHash = bytes


def root_hash(cache_salt: str, position_ids: list[int] | None = None) -> BlockHash:
    """Starts a chain. Whatever KV depends on, besides the tokens, belongs in here."""
    root = hashlib.blake2b(cache_salt.encode(), digest_size=16, person=b"root").digest()
    if position_ids is None:
        return root
    return hashlib.blake2b(root + array("I", position_ids).tobytes(), digest_size=16, person=b"positions").digest()


def chain_hash(parent: BlockHash, token_ids: list[int]) -> BlockHash:
    """Names a full block by its tokens and all that came before them, alike in every process."""
    return hashlib.blake2b(parent + array("I", token_ids).tobytes(), digest_size=16).digest()


class PrefixIndex:
    def __init__(self) -> None:
        self._blocks: dict[BlockHash, int] = {}
        self._hashes: dict[int, BlockHash] = {}

    def __contains__(self, block: int) -> bool:
        return block in self._hashes

    def match(self, hashes: Iterable[BlockHash]) -> list[int]:
        """The blocks of the longest prefix that is here."""
        blocks = []
        for block_hash in hashes:
            if block_hash not in self._blocks:
                break
            blocks.append(self._blocks[block_hash])
        return blocks

    def add(self, block_hash: BlockHash, block: int) -> None:
        if block_hash not in self._blocks:  # two requests can compute the same block at once
            self._blocks[block_hash], self._hashes[block] = block, block_hash

    def remove(self, block: int) -> None:
        del self._blocks[self._hashes.pop(block)]
