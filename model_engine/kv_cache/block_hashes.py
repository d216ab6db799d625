"""Block hashes for prefix caching, which are the same in every process.

Workers and the orchestrator's router both compute them. KV events show them to clients, so they
must never change.
"""

import hashlib
from array import array

from baton.messages import BlockHash, TokenizedRequest


def extend_hashes(
    hashes: list[BlockHash],
    tokenized: TokenizedRequest,
    token_ids: list[int],
    tokens_per_block: int,
    num_blocks: int,
) -> None:
    """Appends to a sequence's `hashes` until it has `num_blocks`.

    Each hash covers one full block and, through its parent's hash, all that came before it.
    """
    for index in range(len(hashes), num_blocks):
        parent = hashes[-1] if hashes else _root_hash(tokenized)
        start = index * tokens_per_block
        end = start + tokens_per_block
        block = token_ids[start:end]
        content = array("I", block).tobytes()
        if tokenized.virtual_tokens:
            content += b"".join(filter(None, map(tokenized.virtual_tokens.row, block)))
        for mm_item in tokenized.mm_items:
            if mm_item.overlaps(start, end):
                content += mm_item.digest + mm_item.prompt_ranges[0][0].to_bytes(4)
        hashes.append(hashlib.blake2b(parent + content, digest_size=16).digest())


def _root_hash(tokenized: TokenizedRequest) -> BlockHash:
    """Returns the first block's parent. Whatever else the KV depends on belongs in this hash."""
    root = _labelled_hash(b"root", tokenized.cache_salt.encode())
    if tokenized.lora:
        root = _labelled_hash(b"lora", root + tokenized.lora.digest)
    if tokenized.position_ids is not None:
        root = _labelled_hash(b"positions", root + array("I", tokenized.position_ids).tobytes())
    return root


def _labelled_hash(label: bytes, content: bytes) -> BlockHash:
    return hashlib.blake2b(content, digest_size=16, person=label).digest()
