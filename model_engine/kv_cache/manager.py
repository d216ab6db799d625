"""Keeps each sequence's block tables, one for every cache group."""

from collections.abc import Callable, Iterable
from collections.abc import Sequence as SequenceOf
from functools import partial

from baton.config import KvCacheConfig
from baton.messages import BlockCounts, BlockHash, NarrowerPool, TokenizedRequest
from baton.request import Retention, RetentionRange
from model_engine.kv_cache.block_hashes import extend_hashes
from model_engine.kv_cache.block_pool import BlockPool
from model_engine.kv_cache.copies import BlockCopy, CopyQueue
from model_engine.kv_cache.events import KvEventLog
from model_engine.kv_cache.prefix_index import PrefixIndex, longest_hit
from model_engine.kv_cache.sliding_window import NO_BLOCK, SlidingWindowPolicy, blocks_of
from model_engine.request import Sequence


def ranges_by_block(
    retention: Retention, prompt_length: int, size: int, num_blocks: int
) -> dict[int, RetentionRange]:
    """For the blocks that any range reaches into. Where several do, the highest priority holds."""
    spans = [(each, min(each.end or prompt_length, prompt_length)) for each in retention.ranges]
    if (priority := retention.generated_priority) is not None:
        generated = RetentionRange(
            start=prompt_length, priority=priority, duration_ms=retention.generated_duration_ms
        )
        spans.append((generated, num_blocks * size))
    by_block: dict[int, RetentionRange] = {}
    for each, end in sorted(spans, key=lambda span: span[0].priority):
        if each.start < end:
            by_block |= dict.fromkeys(
                range(each.start // size, min(-(-end // size), num_blocks)), each
            )
    return by_block


class KvCacheManager:
    def __init__(
        self,
        num_blocks: int,
        tokens_per_block: int,
        reuse: bool = True,
        window_policies: SequenceOf[SlidingWindowPolicy] = (),
        num_host_blocks: int = 0,
        offload_min_priority: int = KvCacheConfig.secondary_offload_min_priority,
        clock: Callable[[], float] = lambda: 0.0,
    ) -> None:
        """`window_policies` has the cache groups, the widest first. That one has `num_blocks`."""
        self.num_blocks = num_blocks
        self.window_policies = window_policies or [SlidingWindowPolicy(None, tokens_per_block)]
        self.has_windows = any(window_policy.window for window_policy in self.window_policies)
        self.tokens_per_block = tokens_per_block
        self.reuses_blocks = reuse
        self.clock = clock
        self.journal = KvEventLog()  # of the first group, without which no prefix is a hit
        self.copies = CopyQueue()
        self.pools = [
            BlockPool(
                window_policy.pool_size(num_blocks),
                PrefixIndex(None if group else self.journal),
                num_host_blocks,
                offload_min_priority,
                partial(self.copies.add, group),
            )
            for group, window_policy in enumerate(self.window_policies)
        ]

    def counts(self) -> BlockCounts:
        return _total([pool.counts() for pool in self.pools])

    def host_counts(self) -> BlockCounts:
        return _total([pool.host.counts() for pool in self.pools])

    def narrower_pools(self) -> tuple[NarrowerPool, ...]:
        return tuple(
            NarrowerPool(window_policy.pool_size(self.num_blocks), window_policy.prompt_blocks)
            for window_policy in self.window_policies[1:]
        )

    def list_blocks(self) -> None:
        """In the journal."""
        self.journal.start_over(self.pools[0].index.by_hash.values())

    def expire_retention(self) -> None:
        now = self.clock()
        for pool in self.pools:
            pool.index.expire(now)

    def take_copies(self) -> list[BlockCopy]:
        """To be run in this order. Each one that is done must be counted in `copies.num_done`."""
        self.copies.cut()
        for pool in self.pools:
            pool.evict_ahead()
        return self.copies.take()

    def is_settled(self, sequence: Sequence) -> bool:
        """Until it is, no step and no link may touch its blocks."""
        return sequence.awaited_copy <= self.copies.num_done

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.tokens_per_block)

    def blocks_for_all(self, tokenized: TokenizedRequest, num_tokens: int) -> int:
        """Once each of the task's sequences is so long."""
        shared = len(tokenized.prompt) // self.tokens_per_block
        return shared + tokenized.width * (self.blocks_for(num_tokens) - shared)

    def hashes(self, sequence: Sequence, num_blocks: int) -> list[BlockHash]:
        """At least so many."""
        extend_hashes(
            sequence.block_hashes,
            sequence.tokenized,
            sequence.token_ids,
            self.tokens_per_block,
            num_blocks,
        )
        return sequence.block_hashes

    def could_hold(self, claims: Iterable[tuple[TokenizedRequest, int]]) -> bool:
        """Whether empty pools would have room for tasks that take so many blocks without a window."""
        claims = list(claims)
        return all(
            sum(
                min(blocks, window_policy.prompt_blocks * tokenized.width)
                for tokenized, blocks in claims
            )
            <= window_policy.pool_size(self.num_blocks)
            for window_policy in self.window_policies
        )

    def allocate(
        self,
        sequence: Sequence,
        spare_blocks: int = 0,
        may_reuse: bool = True,
        num_growing: int = 0,
    ) -> bool:
        """Gives a sequence that has no blocks its cached prefix and room for its other tokens, or nothing.

        It leaves `spare_blocks` free, or in a group with a window the most that `num_growing` sequences can hold.
        """
        end = self.blocks_for(length := len(sequence.token_ids))
        if (
            self.has_windows and sequence.tokenized.width > 1
        ):  # the others fork at the prompt's end, whose blocks must last
            length = min(length, len(sequence.tokenized.prompt))
        # The last token is always computed, because its logits are needed.
        usable = (length - 1) // self.tokens_per_block if may_reuse and self.reuses_blocks else 0
        hashes = self.hashes(sequence, usable)
        ring_end = self.blocks_for(length)
        num_hits = longest_hit(
            [pool.index for pool in self.pools], self.window_policies, hashes[:usable]
        )
        groups = [
            (
                pool,
                window_policy,
                {
                    at: pool.index.by_hash[hashes[at]]
                    for at in window_policy.visible_after(num_hits)
                },
            )
            for pool, window_policy in zip(self.pools, self.window_policies, strict=True)
        ]
        for pool, window_policy, hits in groups:
            spare = (
                min(spare_blocks, num_growing * window_policy.decode_blocks)
                if window_policy.window
                else spare_blocks
            )
            if (
                pool.num_free_after(hits.values())
                < window_policy.count_new(num_hits, ring_end) + end - ring_end + spare
            ):
                return False
        self.copies.cut()
        for pool, window_policy, hits in groups:
            places = dict(zip(hits, pool.claim(list(hits.values())), strict=True))
            sequence.block_tables.append(
                table := [places.get(at, NO_BLOCK) for at in range(num_hits)]
            )
            window_policy.extend(table, ring_end, pool.take)
            sequence.num_new_blocks += window_policy.count_new(num_hits, ring_end)
        sequence.awaited_copy = max(
            map(BlockPool.ticket_of, self.pools, map(blocks_of, sequence.block_tables))
        )
        sequence.num_computed = sequence.num_scheduled = num_hits * self.tokens_per_block
        return self.grow(sequence)

    def slide(self, sequence: Sequence, num_tokens: int) -> None:
        """Frees what the windows hide from the last of so many computed tokens. A receiver may compute that again."""
        for pool, window_policy, table in zip(
            self.pools, self.window_policies, sequence.block_tables, strict=True
        ):
            pool.release(window_policy.slide(table, num_tokens - 1))

    def longest_chunk(self, sequence: Sequence) -> int:
        return (
            min(
                window_policy.chunk_end(sequence.num_scheduled)
                for window_policy in self.window_policies
            )
            - sequence.num_scheduled
        )

    def fork(self, child: Sequence, parent: Sequence, num_tokens: int) -> None:
        """Gives a sequence that has no blocks the KV of another's first tokens. Full blocks are shared.

        A partly filled one is only borrowed, for the child's first step to copy. The parent goes on writing to it.
        """
        num_full, num_left = divmod(num_tokens, self.tokens_per_block)
        tables = [table[: self.blocks_for(num_tokens)] for table in parent.block_tables]
        for pool, window_policy, table in zip(
            self.pools, self.window_policies, tables, strict=True
        ):
            window_policy.slide(table, num_tokens - 1)
            pool.share(blocks_of(table) if window_policy.window else table)
        child.block_tables = [table[:num_full] for table in tables]
        child.unwritten = parent.unwritten
        child.borrowed = [table[num_full] for table in tables] if num_left else None
        child.block_hashes = parent.block_hashes[:num_full]
        child.awaited_copy = parent.awaited_copy
        child.num_computed = child.num_scheduled = num_tokens

    def grow(self, sequence: Sequence, extra_tokens: int = 0) -> bool:
        """Extends the block tables to cover every known token and `extra_tokens` more, if there is room."""
        missing = self.blocks_for(len(sequence.token_ids) + extra_tokens) - len(
            sequence.block_tables[0]
        )
        if missing <= 0:
            return True
        if any(pool.num_free < missing for pool in self.pools):
            return False
        for pool, table in zip(self.pools, sequence.block_tables, strict=True):
            table.extend(pool.take() for _ in range(missing))
            sequence.awaited_copy = max(sequence.awaited_copy, pool.ticket_of(table[-missing:]))
            sequence.num_new_blocks += missing
        return True

    def mark_computed(self, sequence: Sequence, num_tokens: int) -> None:
        """The KV of the first `num_tokens` is in place, so the blocks that it has filled become hits."""
        if sequence.borrowed:
            self._give_back(sequence)
        first = sequence.num_computed // self.tokens_per_block
        end = num_tokens // self.tokens_per_block
        sequence.num_computed = num_tokens
        if end > first:
            self._publish(sequence, range(first, end))

    def distrust(self, sequence: Sequence) -> None:
        """Its KV may be corrupt, so none of its blocks is a hit any more, nor any that is computed from them."""
        for pool, table in zip(self.pools, sequence.block_tables, strict=True):
            pool.distrust(blocks_of(table))

    def free(self, sequence: Sequence) -> None:
        self._give_back(sequence)
        # Where it has duplicates, the originals may have been evicted, which would strand the blocks after them.
        self._publish(sequence, range(sequence.num_computed // self.tokens_per_block))
        if sequence.tokenized.retention and self.reuses_blocks:
            self._retain(sequence, sequence.tokenized.retention)
        for pool, table in zip(self.pools, sequence.block_tables, strict=False):
            pool.release(blocks_of(table))
        sequence.block_tables = []
        sequence.unwritten = ()
        sequence.strayed = ()
        sequence.num_computed = sequence.num_scheduled = 0

    def _give_back(self, sequence: Sequence) -> None:
        for pool, block in zip(self.pools, sequence.borrowed or (), strict=False):
            pool.release([block])
        sequence.borrowed = None

    def _publish(self, sequence: Sequence, blocks: range) -> None:
        if blocks and self.reuses_blocks:
            hashes = self.hashes(sequence, blocks.stop)
            for group, (pool, table) in enumerate(
                zip(self.pools, sequence.block_tables, strict=True)
            ):
                if self.window_policies[group].window:
                    pool.publish(
                        table, hashes, self._lasting(sequence, group, blocks), are_chained=False
                    )
                else:
                    pool.publish(table, hashes, blocks)

    def _lasting(self, sequence: Sequence, group: int, blocks: range) -> list[int]:
        """The entries whose blocks are whole, and will stay so."""
        table = sequence.block_tables[group]
        window_policy = self.window_policies[group]
        size = self.tokens_per_block
        tokens = sequence.unwritten[group] if sequence.unwritten else None
        unwritten = range(tokens.start // size, self.blocks_for(tokens.stop)) if tokens else ()
        return [
            at
            for at in blocks
            if table[at] != NO_BLOCK
            and at not in unwritten
            and not window_policy.comes_again(table, at)
        ]

    def _retain(self, sequence: Sequence, retention: Retention) -> None:
        size = self.tokens_per_block
        now = self.clock()
        hashes = self.hashes(sequence, num_blocks := sequence.num_computed // size)
        for at, wish in sorted(
            ranges_by_block(retention, len(sequence.tokenized.prompt), size, num_blocks).items()
        ):
            until = None if wish.duration_ms is None else now + wish.duration_ms / 1000
            for pool in self.pools:
                if entry := pool.index.by_hash.get(hashes[at]):
                    pool.index.retain(entry, wish.priority, until)


def _total(counts: list[BlockCounts]) -> BlockCounts:
    if len(counts) == 1:  # every step asks
        return counts[0]
    return BlockCounts(
        total=sum(each.total for each in counts),
        in_use=sum(each.in_use for each in counts),
        cached=sum(each.cached for each in counts),
    )
