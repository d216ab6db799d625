"""What a prefix cache keeps, on which tier and for how long, with no model."""

import hashlib
import random
import struct

import pytest

from baton import Retention, RetentionRange
from baton.config import KvCacheConfig
from baton.messages import TokenizedRequest, WorkerReport, WorkerStats
from model_engine.kv_cache.eviction import CachedBlock, EvictionOrder
from model_engine.kv_cache.manager import KvCacheManager
from model_engine.request import Sequence
from orchestrator.dispatch.routing.prefix_index import RemotePrefixIndex

BLOCK = 4
DEFAULT_MIN_PRIORITY = KvCacheConfig.secondary_offload_min_priority


class Cache:
    """A cache that is seen through its KV events alone. A prompt has a letter for each block."""

    def __init__(self, num_blocks, num_host_blocks=0, min_priority=DEFAULT_MIN_PRIORITY):
        self.now = 0.0
        self.manager = KvCacheManager(
            num_blocks,
            BLOCK,
            num_host_blocks=num_host_blocks,
            secondary_offload_min_priority=min_priority,
            clock=lambda: self.now,
        )
        self.remote_index = RemotePrefixIndex()

    def run(self, prompt, *ranges, generated="", **retention):
        """Computes a prompt and frees it, and returns how many blocks were hits."""
        retention = Retention(ranges=list(ranges), **retention) if ranges or retention else None
        tokenized = TokenizedRequest(tokens_of(prompt), max_tokens=99, retention=retention)
        sequence = Sequence(tokenized, 0, tokens_of(prompt + generated))
        assert self.manager.allocate(sequence)
        num_hits = sequence.num_computed // BLOCK
        self.manager.mark_computed(sequence, len(sequence.token_ids))
        self.manager.free(sequence)
        return num_hits

    def wait(self, seconds):
        self.now += seconds
        self.manager.expire_retention()

    def states(self, prompt):
        """Returns for each block whether it is on the host and its priority, or None."""
        event_log = self.manager.event_log
        self.changes = event_log.take()
        report = WorkerReport([], WorkerStats(num_kv_changes=event_log.num_changes), self.changes)
        assert not self.remote_index.apply_report(report, 0)
        known = {
            block_hash: (change.on_host, change.priority)
            for change in self.remote_index.snapshot()
            for block_hash in change.hashes
        }
        return list(map(known.get, documented_hashes(tokens_of(prompt))))

    def tiers(self, prompt):
        """Returns a letter for each block: p in the pool, h on the host, or - if it is gone."""
        letters = {False: "p", True: "h"}
        return "".join(letters[state[0]] if state else "-" for state in self.states(prompt))

    def priorities(self, prompt):
        return [priority for _, priority in self.states(prompt)]


def tokens_of(prompt):
    return [ord(letter) for letter in prompt for _ in range(BLOCK)]


def documented_hashes(token_ids):
    block_hash = hashlib.blake2b(b"", digest_size=16, person=b"root").digest()
    for start in range(0, len(token_ids), BLOCK):
        content = struct.pack(f"<{BLOCK}I", *token_ids[start : start + BLOCK])
        block_hash = hashlib.blake2b(block_hash + content, digest_size=16).digest()
        yield block_hash


def test_the_order_of_eviction_is_that_of_a_full_search():
    rng = random.Random(0)
    order = EvictionOrder()
    members = []
    entries = [
        CachedBlock(bytes([at]), bytes([rng.randrange(at)]) if at else None, at) for at in range(40)
    ]
    for tick in range(4000):
        entry = rng.choice(entries)
        if entry not in members:
            entry.last_used = tick
            order.add(entry)
            members.append(entry)
        elif (action := rng.random()) < 0.4:
            entry.priority = rng.choice([0, 35, 100])
            order.update_rank(entry)
        elif action < 0.7:
            order.remove(entry)
            members.remove(entry)
        else:
            leaves = [
                block for block in members if all(other.parent != block.hash for other in members)
            ]
            expected = min(leaves, key=lambda block: (block.priority, block.last_used))
            members.remove(expected)
            assert order.pop() is expected


def test_using_a_prefix_again_and_again_takes_no_more_memory():
    cache = Cache(8)
    for _ in range(500):
        cache.run("abc", RetentionRange(priority=50, duration_ms=1e9))
    [pool] = cache.manager.pools
    assert len(pool._cached._leaves._heap) + len(pool.index._expiries._heap) < 50


def test_a_high_priority_outlasts_newer_blocks_and_a_low_one_goes_first():
    cache = Cache(6)
    cache.run("ab", RetentionRange(priority=80))
    cache.run("cd")
    cache.run("ef", RetentionRange(priority=10))
    cache.run("gh")
    assert list(map(cache.tiers, ["ab", "cd", "ef"])) == ["pp", "pp", "--"]
    cache.run("ij")
    assert list(map(cache.tiers, ["ab", "cd", "gh"])) == ["pp", "--", "pp"]


def test_a_kept_range_keeps_the_prefix_that_it_is_useless_without():
    cache = Cache(5)
    cache.run("abc", RetentionRange(start=BLOCK, end=2 * BLOCK, priority=90))
    for other in ("de", "fg", "hij"):
        cache.run(other)
    assert (cache.tiers("abc"), cache.run("abc")) == ("pp-", 2)


def test_a_block_takes_the_highest_priority_that_reaches_into_it():
    cache = Cache(9)
    ranges = [RetentionRange(end=5, priority=10), RetentionRange(start=5, end=6, priority=20)]
    ranges += [
        RetentionRange(start=15, end=999, priority=60),
        RetentionRange(start=999, priority=100),
    ]
    cache.run("abcd", *ranges, generated="ef", generated_priority=0)
    assert cache.priorities("abcdef") == [10, 20, 35, 60, 0, 0]
    cache.run("abcdg")
    assert cache.priorities("abcd") == [10, 20, 35, 60]


def test_after_its_duration_a_block_is_evicted_like_any_other():
    cache = Cache(4)
    cache.run(
        "a",
        RetentionRange(priority=90, duration_ms=2000),
        generated="b",
        generated_priority=80,
        generated_duration_ms=1000,
    )
    cache.run("cd")
    cache.wait(1.5)
    assert cache.priorities("ab") == [90, 35]
    cache.run("a", RetentionRange(priority=90, duration_ms=2000))
    cache.wait(1.5)
    assert cache.priorities("a") == [90]
    cache.wait(0.5)
    cache.run("efgh")
    assert cache.tiers("ab") == "--"


def test_evicted_blocks_go_to_the_host_and_come_back():
    cache = Cache(4, num_host_blocks=6)
    cache.run("abc")
    cache.run("def")
    assert (cache.tiers("abc"), cache.tiers("def")) == ("phh", "ppp")
    assert cache.run("abcx") == 3
    assert (cache.tiers("abcx"), cache.tiers("def")) == ("pppp", "hhh")


@pytest.mark.parametrize(("minimum", "tiers"), [(30, "h-"), (0, "hh"), (36, "--")])
def test_only_blocks_with_the_minimum_priority_are_offloaded(minimum, tiers):
    cache = Cache(2, num_host_blocks=8, min_priority=minimum)
    cache.run("ab", RetentionRange(start=BLOCK, priority=29))
    cache.run("cd")
    assert cache.tiers("ab") == tiers


def test_a_full_host_keeps_what_is_worth_more():
    cache = Cache(2, num_host_blocks=2)
    cache.run("ab", RetentionRange(priority=50))
    cache.run("cd")
    cache.run("ef")
    assert (cache.tiers("ab"), cache.tiers("cd")) == ("hh", "--")


def test_a_growing_sequence_finds_blocks_that_were_offloaded_ahead():
    cache = Cache(32, num_host_blocks=32)
    cache.run("a" * 32)
    cache.manager.copies.num_done += len(cache.manager.take_copies())
    decoding = Sequence(TokenizedRequest([1], 99), 0, [1])
    assert cache.manager.allocate(decoding)
    assert cache.manager.copies_done(decoding)
    prompt = Sequence(TokenizedRequest([2] * 40, 1), 0, [2] * 40)
    assert cache.manager.allocate(prompt)
    assert not cache.manager.copies_done(prompt)
    child = Sequence(prompt.tokenized, 1, [2] * 40)
    cache.manager.fork(child, prompt, 40)
    assert not cache.manager.copies_done(child)


def test_two_prompts_that_fill_both_tiers_swap_tiers_in_a_few_events():
    cache = Cache(30, num_host_blocks=31)
    prompts = ["a" * 30, "b" * 30, "c" * 30]
    for prompt in prompts:
        cache.states(prompt)
        cache.run(prompt)
    assert [cache.tiers(prompt) for prompt in prompts[:1]] == ["h" + "-" * 29]
    assert sorted(change.kind for change in cache.changes) == ["removed", "stored", "updated"]
    assert [cache.run(prompt) for prompt in prompts[1:] * 2] == [29] * 4


def test_a_duplicate_replaces_an_original_that_was_evicted():
    cache = Cache(7)
    twin = Sequence(TokenizedRequest(tokens_of("abc"), 1), 0, tokens_of("abc"))
    cache.manager.allocate(twin)
    cache.run("ab")
    cache.manager.mark_computed(twin, len(twin.token_ids))
    cache.run("wxyz")
    cache.manager.free(twin)
    assert cache.run("abcd") == 3
