"""Between any two layouts, each byte of KV arrives once, in its slot, and no other is touched."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from baton import ConfigError
from baton.messages import KvFormat, KvPart, RequestKey
from benchmarks.model_specs import change_spec
from kv_transfer.plan import TransferPlanner
from kv_transfer.transfer_table import Transfer
from model_engine.distributed.sharding import Shard, require_divisible
from model_engine.kernels.cpu.backend import CpuKernels
from model_engine.kernels.reference import ReferenceKernels
from model_engine.kv_cache.slices import KvSlice, build_kv_format
from model_engine.kv_cache.tensors import KvLayout, KvTensors
from tests.support.pipeline import TINY_SPEC

CPU = torch.device("cpu")
UNTOUCHED = -1
ORDERS = [
    CpuKernels(torch.float32, 1).attention.slab_order,
    ReferenceKernels(torch.float32, CPU).attention.slab_order,
]


class WorkerKv:
    """A worker's ranks, with scattered blocks for `length` tokens."""

    def __init__(self, spec, shard, block_size, length, staging_bytes, order, rng):
        self.spec = spec
        self.shards = shard.all_shards()
        self.block_size = block_size
        self.order = order
        kv_format = build_kv_format(KvLayout(spec, torch.float32, block_size), shard)
        self.format = kv_format._replace(staging_bytes=staging_bytes)
        num_blocks = -(-length // block_size)
        self.table = rng.sample(range(num_blocks + 2), num_blocks)
        self.pools = []
        for rank_shard in self.shards:
            layout = KvLayout(rank_shard.local_spec(spec), torch.float32, block_size)
            self.pools.append(KvTensors(layout, num_blocks + 2, CPU))
        for pool in self.pools:
            for _, blocks in pool.layers:
                blocks.fill_(UNTOUCHED)

    def expected(self, rank, tokens):
        """Returns a rank's pool with only `tokens` written. Each element of KV has a unique ID."""
        spec = self.spec
        part = self.format.parts[rank]
        pool = self.pools[rank]
        shape = spec.num_layers, 2, spec.num_kv_heads, 1024, spec.head_dim
        model_ids = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        ids = model_ids[part.first_layer : part.end_layer, :, part.first_head : part.end_head]
        slabs = np.full((len(ids), *pool.layers[0][1].flatten(3).shape), UNTOUCHED, np.float32)
        offsets = self.order(self.block_size, spec.head_dim)
        for token in tokens:
            block = self.table[token // self.block_size]
            slot = token % self.block_size
            for kind in (0, 1):
                slabs[:, block, kind][..., offsets[kind, slot]] = ids[:, kind, :, token]
        return torch.from_numpy(slabs)

    def copy(self, method, rank, route, grain, kv_chunk, staging):
        part = route.part.relative_to(self.format.parts[rank])
        transfer = Transfer.from_chunk(RequestKey(0, 0), 0, kv_chunk, [self.table], self.block_size)
        kv_slice = KvSlice(self.pools[rank], part, grain, self.order)
        method(kv_slice, 0, transfer.blocks, transfer.tokens, staging)


def valid_tensor_sizes(spec):
    def works(size):
        try:
            return require_divisible(spec, size, 1) is None
        except ConfigError:
            return False

    return list(filter(works, range(1, spec.num_heads + 1)))


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.data(), st.randoms(use_true_random=False))
@pytest.mark.slow
def test_every_byte_arrives_exactly_once(data, rng):
    def choose(*options):
        return data.draw(st.sampled_from(options))

    kv_heads = choose(1, 2, 3, 4, 6)
    shape = {"num_layers": choose(1, 2, 3, 5), "head_dim": choose(2, 16, 24, 32)}
    spec = change_spec(TINY_SPEC, num_kv_heads=kv_heads, num_heads=kv_heads * choose(1, 2), **shape)
    length = data.draw(st.integers(1, 100))
    order = choose(*ORDERS)
    staging_bytes = choose(10_000, 1 << 20)

    def choose_worker():
        shard = Shard(choose(*valid_tensor_sizes(spec)), min(choose(1, 2, 3), spec.num_layers))
        block_size = choose(3, 8, 16, 24, 32, 48)
        return WorkerKv(spec, shard, block_size, length, staging_bytes, order, rng)

    sender = choose_worker()
    receiver = choose_worker()
    planner = TransferPlanner(sender.format, receiver.format)
    start = choose(*range(0, length, receiver.block_size))
    end = planner.round_up(length)
    for rank, pool in enumerate(sender.pools):
        for (_, blocks), values in zip(pool.layers, sender.expected(rank, range(end)), strict=True):
            blocks.flatten(3).copy_(values)

    arrived = [0] * len(receiver.pools)
    for kv_chunk in planner.split_into_chunks(start, end):
        assert planner.is_valid_chunk(kv_chunk)
        assert not planner.is_valid_chunk(kv_chunk._replace(num_bytes=kv_chunk.num_bytes + 1))
        assert kv_chunk.num_bytes == sum(
            planner.bytes_on_route(route, kv_chunk) for route in planner.routes
        )
        for route in planner.routes:
            buffer = torch.empty(planner.staging_bytes(route), dtype=torch.uint8)
            staging = buffer[: planner.bytes_on_route(route, kv_chunk)]
            sender.copy(KvSlice.gather, route.sender, route, planner.grain, kv_chunk, staging)
            receiver.copy(KvSlice.scatter, route.receiver, route, planner.grain, kv_chunk, staging)
            arrived[route.receiver] += len(staging)

    for rank, pool in enumerate(receiver.pools):
        expected = receiver.expected(rank, range(start, end))
        assert torch.equal(torch.stack([blocks.flatten(3) for _, blocks in pool.layers]), expected)
        assert arrived[rank] == 4 * (expected != UNTOUCHED).sum()  # No byte came twice.


def test_ranks_that_have_the_same_heads_share_the_sending():
    halves = tuple(KvPart(0, 1, head, head + 1) for head in (0, 0, 1, 1))
    routes = TransferPlanner(KvFormat(parts=halves), KvFormat(parts=halves)).routes
    assert [route[:2] for route in routes] == [(0, 0), (1, 1), (2, 2), (3, 3)]


@pytest.mark.parametrize("difference", [{"weights_fingerprint": "tuned"}, {"dtype": "float32"}])
def test_the_ends_of_a_link_refuse_each_other(difference):
    with pytest.raises(ConfigError, match=next(iter(difference.values()))):
        TransferPlanner(KvFormat(), KvFormat(**difference))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "sizes", "message"),
    [
        (
            9,
            3,
            (2, 1),
            "tensor_parallel_size 2 .* 9 heads and 3 KV heads; the sizes that work are 1, 3, 9$",
        ),
        (28, 4, (7, 1), "the sizes that work are 1, 2, 4, 28$"),
        (4, 2, (1, 3), "pipeline_parallel_size 3 .* the sizes that work are 1 to 2$"),
    ],
)
def test_a_size_that_does_not_divide_the_model_is_refused_with_those_that_do(
    heads, kv_heads, sizes, message
):
    with pytest.raises(ConfigError, match=message):
        require_divisible(change_spec(TINY_SPEC, num_heads=heads, num_kv_heads=kv_heads), *sizes)
