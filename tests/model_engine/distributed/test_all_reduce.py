"""The fixed-order all-reduce over gloo, against NumPy."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import torch

from kv_transfer.gloo import GlooTransport
from model_engine.distributed.communicator import Communicator
from model_engine.distributed.sharding import Shard

WIDTH = 1001
FEW_ROWS = 3


class CountingGroup:
    """Records each collective, with the bytes that it receives from the other ranks."""

    def __init__(self, group):
        self._group = group
        self.calls = []

    def all_gather(self, part, parts):
        self.calls.append(("all_gather", parts.nbytes - part.nbytes))
        self._group.all_gather(part, parts)

    def all_to_all(self, sent, received):
        self.calls.append(("all_to_all", received[1:].nbytes))
        self._group.all_to_all(sent, received)


def on_every_rank(function, *arguments):
    with ThreadPoolExecutor(len(arguments[0])) as threads:
        return list(threads.map(function, *arguments))


@pytest.fixture(scope="module")
def make_communicators():
    @cache
    def groups(size):
        transport = GlooTransport("127.0.0.1")
        address = transport.open()
        return on_every_rank(lambda rank: transport.join_group(address, rank, size), range(size))

    yield lambda size: [
        Communicator(Shard(size, 1, rank), CountingGroup(group))
        for rank, group in enumerate(groups(size))
    ]
    groups.cache_clear()


def order_sensitive_parts(size, rows, dtype):
    """Returns large numbers that cancel, so that any other order of sums gives other bits."""
    parts = torch.randn(size, rows, WIDTH, generator=torch.Generator().manual_seed(size))
    parts[0] *= 4096
    parts[-1] = -parts[0]
    parts[:, :, 0] = -0.0
    return parts.to(dtype)


def sum_with_numpy(parts):
    return torch.from_numpy(np.add.accumulate(parts.float().numpy())[-1]).to(parts.dtype)


@pytest.mark.parametrize(
    ("size", "rows", "dtype"),
    [(3, 801, torch.float32), (4, 701, torch.float16), (8, 201, torch.bfloat16)],
    ids=str,
)
def test_large_and_small_batches_give_the_bits_of_a_sum_in_rank_order(
    make_communicators, size, rows, dtype
):
    communicators = make_communicators(size)
    parts = order_sensitive_parts(size, rows, dtype)
    expected = sum_with_numpy(parts)
    assert not torch.equal(sum_with_numpy(parts.roll(1, 0)), expected)
    for num_rows in (rows, FEW_ROWS):
        for total in on_every_rank(
            Communicator.all_reduce, communicators, parts[:, :num_rows].clone()
        ):
            assert torch.equal(total.view(torch.uint8), expected[:num_rows].view(torch.uint8))

    *large, small = communicators[0].tp_group.calls
    ring_bytes = 2 * (size - 1) * parts[0].nbytes / size
    assert sum(num_bytes for _, num_bytes in large) == pytest.approx(ring_bytes, rel=0.001)
    assert small == ("all_gather", (size - 1) * parts[0, :FEW_ROWS].nbytes)


def test_two_ranks_always_gather_since_that_moves_no_more(make_communicators):
    communicators = make_communicators(2)
    on_every_rank(Communicator.warm_up, communicators, ["cpu"] * 2)
    on_every_rank(Communicator.all_reduce, communicators, torch.zeros(2, 2000, WIDTH))
    assert [name for name, _ in communicators[0].tp_group.calls] == ["all_gather"]
