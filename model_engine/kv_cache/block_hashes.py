"""Names blocks by their content, alike in every process. KV events show these names, so they must never change."""

import hashlib
from array import array

from baton.messages import BlockHash, TokenizedRequest


def extend_hashes(
    hashes: list[BlockHash],
    tokenized: TokenizedRequest,
    token_ids: list[int],
    size: int,
    num_blocks: int,
) -> None:
    """Brings a sequence's list up to `num_blocks`. Each names a full block and all that came before it."""
    for index in range(len(hashes), num_blocks):
        parent = hashes[-1] if hashes else _root_hash(tokenized)
        block = token_ids[index * size : (index + 1) * size]
        content = array("I", block).tobytes()
        if tokenized.virtual:
            content += b"".join(filter(None, map(tokenized.virtual.row, block)))
        for mm_item in tokenized.media:
            if mm_item.overlaps(index * size, (index + 1) * size):
                content += mm_item.digest + mm_item.places[0][0].to_bytes(4)
        hashes.append(hashlib.blake2b(parent + content, digest_size=16).digest())


def _root_hash(tokenized: TokenizedRequest) -> BlockHash:
    """Whatever KV depends on, besides the tokens, belongs in here."""
    root = hashlib.blake2b(tokenized.cache_salt.encode(), digest_size=16, person=b"root").digest()
    if tokenized.lora:
        root = hashlib.blake2b(
            root + tokenized.lora.digest, digest_size=16, person=b"lora"
        ).digest()
    if tokenized.position_ids is None:
        return root
    return hashlib.blake2b(
        root + array("I", tokenized.position_ids).tobytes(), digest_size=16, person=b"positions"
    ).digest()
