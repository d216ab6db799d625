"""Names blocks by their content, alike in every process. KV events show these names, so they must never change."""

import hashlib
from array import array

from baton.messages import BlockHash, Task


def extend_hashes(hashes: list[BlockHash], task: Task, token_ids: list[int], size: int, num_blocks: int) -> None:
    """Brings a sequence's list up to `num_blocks`. Each names a full block and all that came before it."""
    for index in range(len(hashes), num_blocks):
        parent = hashes[-1] if hashes else _root_hash(task)
        block = token_ids[index * size : (index + 1) * size]
        content = array("I", block).tobytes()
        if task.virtual:
            content += b"".join(filter(None, map(task.virtual.row, block)))
        for medium in task.media:
            if medium.overlaps(index * size, (index + 1) * size):
                content += medium.digest + medium.places[0][0].to_bytes(4)
        hashes.append(hashlib.blake2b(parent + content, digest_size=16).digest())


def _root_hash(task: Task) -> BlockHash:
    """Whatever KV depends on, besides the tokens, belongs in here."""
    root = hashlib.blake2b(task.cache_salt.encode(), digest_size=16, person=b"root").digest()
    if task.lora:
        root = hashlib.blake2b(root + task.lora.digest, digest_size=16, person=b"lora").digest()
    if task.position_ids is None:
        return root
    return hashlib.blake2b(root + array("I", task.position_ids).tobytes(), digest_size=16, person=b"positions").digest()
