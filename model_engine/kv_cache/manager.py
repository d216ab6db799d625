"""Keeps each sequence's block tables, one for every cache group."""

from baton.messages import BlockCounts, Task
from model_engine.kv_cache.block_pool import BlockPool
from model_engine.kv_cache.prefix_index import BlockHash, chain_hash, root_hash
from model_engine.request import Sequence


class KvCacheManager:
    def __init__(self, num_blocks: int, tokens_per_block: int, reuse: bool = True, num_groups: int = 1) -> None:
        self.num_blocks = num_blocks  # of each cache group
        self.tokens_per_block = tokens_per_block
        self.pools = [BlockPool(num_blocks) for _ in range(num_groups)]
        self._reuse = reuse

    def counts(self) -> BlockCounts:
        counts = [pool.counts() for pool in self.pools]
        return BlockCounts(
            total=sum(each.total for each in counts),
            in_use=sum(each.in_use for each in counts),
            cached=sum(each.cached for each in counts),
        )

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.tokens_per_block)

    def blocks_for_all(self, task: Task, num_tokens: int) -> int:
        """Once each of the task's sequences is so long."""
        shared = len(task.prompt) // self.tokens_per_block
        return shared + task.width * (self.blocks_for(num_tokens) - shared)

    def allocate(self, sequence: Sequence, spare_blocks: int = 0, may_reuse: bool = True) -> bool:
        """Gives a sequence that has no blocks its cached prefix and room for its other tokens, or nothing."""
        # The last token is always computed, because its logits are needed.
        hashes = self._hashes(sequence, len(sequence.token_ids) - 1) if may_reuse else []
        matches = [pool.index.match(hashes) for pool in self.pools]
        num_hits = min(map(len, matches))
        hits = [match[:num_hits] for match in matches]
        needed = self.blocks_for(len(sequence.token_ids)) - num_hits + spare_blocks
        if any(pool.num_free - pool.num_free_among(hit) < needed for pool, hit in zip(self.pools, hits, strict=True)):
            return False
        for pool, hit in zip(self.pools, hits, strict=True):
            pool.share(hit)
        sequence.block_tables = hits
        sequence.num_computed = sequence.num_scheduled = num_hits * self.tokens_per_block
        return self.grow(sequence)

    def fork(self, child: Sequence, parent: Sequence, num_tokens: int) -> None:
        """Gives a sequence that has no blocks the KV of another's first tokens. Full blocks are shared.

        A partly filled one is only borrowed, for the child's first step to copy. The parent goes on writing to it.
        """
        num_full, num_left = divmod(num_tokens, self.tokens_per_block)
        for pool, table in zip(self.pools, parent.block_tables, strict=True):
            pool.share(table[: self.blocks_for(num_tokens)])
        child.block_tables = [table[:num_full] for table in parent.block_tables]
        child.borrowed = [table[num_full] for table in parent.block_tables] if num_left else None
        child.block_hashes = parent.block_hashes[:num_full]
        child.num_computed = child.num_scheduled = num_tokens

    def grow(self, sequence: Sequence, extra_tokens: int = 0) -> bool:
        """Extends the block tables to cover every known token and `extra_tokens` more, if there is room."""
        missing = self.blocks_for(len(sequence.token_ids) + extra_tokens) - len(sequence.block_tables[0])
        if missing <= 0:
            return True
        if any(pool.num_free < missing for pool in self.pools):
            return False
        for pool, table in zip(self.pools, sequence.block_tables, strict=True):
            table.extend(pool.take() for _ in range(missing))
        return True

    def mark_computed(self, sequence: Sequence, num_tokens: int) -> None:
        """The KV of the first `num_tokens` is in place, so the blocks that it has filled become hits."""
        if sequence.borrowed:
            self._give_back(sequence)
        first = sequence.num_computed // self.tokens_per_block
        sequence.num_computed = num_tokens
        if num_tokens // self.tokens_per_block > first:
            hashes = self._hashes(sequence, num_tokens, first)
            for pool, table in zip(self.pools, sequence.block_tables, strict=True):
                pool.publish(table, first, hashes)

    def distrust(self, sequence: Sequence) -> None:
        """Its KV may be corrupt, so none of its blocks is a hit any more, nor any that is computed from them."""
        for pool, table in zip(self.pools, sequence.block_tables, strict=True):
            pool.distrust(table)

    def free(self, sequence: Sequence) -> None:
        self._give_back(sequence)
        for pool, table in zip(self.pools, sequence.block_tables, strict=False):
            pool.release(table)
        sequence.block_tables = []
        sequence.num_computed = sequence.num_scheduled = 0

    def _give_back(self, sequence: Sequence) -> None:
        for pool, block in zip(self.pools, sequence.borrowed or (), strict=False):
            pool.release([block])
        sequence.borrowed = None

    def _hashes(self, sequence: Sequence, num_tokens: int, first_block: int = 0) -> list[BlockHash]:
        """Of the full blocks within the first `num_tokens`."""
        if not self._reuse:
            return []
        hashes, size = sequence.block_hashes, self.tokens_per_block
        for index in range(len(hashes), num_tokens // size):
            parent = hashes[-1] if hashes else root_hash(sequence.task.cache_salt, sequence.task.position_ids)
            hashes.append(chain_hash(parent, sequence.token_ids[index * size : (index + 1) * size]))
        return hashes[first_block : num_tokens // size]
