"""Times a prompt's KV transfer over gloo, between like and unlike shardings and block sizes.

Each rank is a process.
"""

import argparse
import multiprocessing
import random
import statistics
import time
from collections.abc import MutableMapping
from concurrent.futures import ProcessPoolExecutor
from threading import Barrier
from typing import NamedTuple

import torch

from baton.messages import KvFormat, KvPart, RequestKey
from benchmarks.gpu.workloads import LLAMA_3_8B
from benchmarks.tables import median_and_range, print_header, print_row
from kv_transfer.gloo import GlooTransport
from kv_transfer.link import RankLink, open_routes
from kv_transfer.plan import TransferPlanner
from kv_transfer.transfer_table import Transfer
from model_engine.distributed.sharding import Shard
from model_engine.kernels.cpu.backend import CpuKernels
from model_engine.kv_cache.slices import KvSlice, build_kv_format
from model_engine.kv_cache.tensors import KvLayout, KvTensors

TOKENS = 1024
STAGING_BYTES = 16 << 20
MAX_RANKS = 4
TIMEOUT_S = 120


class PoolShape(NamedTuple):
    """How one end of a link shards its KV, and the size of its blocks."""

    tensor_size: int = 1
    num_stages: int = 1
    tokens_per_block: int = 16

    @property
    def num_ranks(self) -> int:
        return self.tensor_size * self.num_stages

    def kv_format(self) -> KvFormat:
        layout = KvLayout(LLAMA_3_8B, torch.bfloat16, self.tokens_per_block)
        kv_format = build_kv_format(layout, Shard(self.tensor_size, self.num_stages))
        return kv_format._replace(staging_bytes=STAGING_BYTES)


# Each case has the sender's shape, and then the receiver's.
CASES = {
    "Plain": (PoolShape(), PoolShape()),
    "Tensor 2 → 1": (PoolShape(2), PoolShape()),
    "Tensor 1 → 2": (PoolShape(), PoolShape(2)),
    "Tensor 2 → 4": (PoolShape(2), PoolShape(4)),
    "Pipeline 2 → 1": (PoolShape(1, 2), PoolShape()),
    "Tensor 2 × pipeline 2 → 1": (PoolShape(2, 2), PoolShape()),  # noqa: RUF001
    "Blocks of 16 → 32": (PoolShape(), PoolShape(tokens_per_block=32)),
    "Tensor 2, blocks of 64 → 1, of 16": (PoolShape(2, 1, 64), PoolShape()),
    "Blocks of 8 → 16": (PoolShape(tokens_per_block=8), PoolShape()),
}


class TransferRank:
    """One rank's KV pool and its end of the link, in one case."""

    def __init__(self, sender: PoolShape, receiver: PoolShape, sends: bool, rank: int) -> None:
        shape = sender if sends else receiver
        self._tokens_per_block = shape.tokens_per_block
        self._planner = TransferPlanner(sender.kv_format(), receiver.kv_format())
        self._sends = sends
        self._rank = rank
        self._kv_part = shape.kv_format().parts[rank]
        self._transport = GlooTransport("127.0.0.1")
        spec = Shard(shape.tensor_size, shape.num_stages, rank).local_spec(LLAMA_3_8B)
        layout = KvLayout(spec, torch.bfloat16, shape.tokens_per_block)
        num_blocks = TOKENS // shape.tokens_per_block
        self._kv = KvTensors(layout, num_blocks, torch.device("cpu"))
        self._table = random.sample(range(num_blocks), num_blocks)
        self._kv.stacks[0][0].words.fill_(1)
        self.addresses = open_routes(self._transport, self._planner, rank) if sends else {}

    def connect(self, addresses: list[bytes]) -> None:
        def build_slice(part: KvPart, grain: int) -> KvSlice:
            slab_order = CpuKernels(torch.bfloat16, 1).attention.slab_order
            return KvSlice(self._kv, part.relative_to(self._kv_part), grain, slab_order)

        self._link = RankLink(
            self._transport,
            self._planner,
            addresses,
            self._rank,
            self._sends,
            build_slice,
            TIMEOUT_S,
        )

    def move(self) -> None:
        """Sends or receives this rank's part of the prompt's KV, and waits until it has moved."""
        key = RequestKey(0, 0)
        transfers = [
            Transfer.from_chunk(key, number, kv_chunk, [self._table], self._tokens_per_block)
            for number, kv_chunk in enumerate(self._planner.split_into_chunks(0, TOKENS))
        ]
        futures = []
        for transfer in transfers:
            futures += self._link.post_to_routes(transfer)
        for future in futures:
            future.result()


def run_rank(
    sends: bool,
    rank: int,
    repeats: int,
    barrier: Barrier,
    addresses: MutableMapping[tuple[str, int], bytes],
) -> dict[str, list[tuple[float, float]]]:
    """Runs one rank in each case that has it, and returns when each repeat began and ended.

    The cases take turns. The first repeat is an extra one, which warms up.
    """
    torch.set_num_threads(1)
    ends = {}
    for name, (sender, receiver) in CASES.items():
        shape = sender if sends else receiver
        if rank < shape.num_ranks:
            ends[name] = TransferRank(sender, receiver, sends, rank)
            for route_index, address in ends[name].addresses.items():
                addresses[name, route_index] = address
    barrier.wait()
    for name, end in ends.items():
        end.connect([address for (case, _), address in sorted(addresses.items()) if case == name])
    spans: dict[str, list[tuple[float, float]]] = {name: [] for name in ends}
    for name in list(CASES) * (1 + repeats):
        barrier.wait()
        if name in ends:
            started_at = time.monotonic()
            ends[name].move()
            spans[name].append((started_at, time.monotonic()))
    barrier.wait()
    return spans


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.parallel.transfer", description=__doc__
    )
    parser.add_argument("--repeats", type=int, default=15, help="default: %(default)s")
    repeats = parser.parse_args().repeats
    spawning = multiprocessing.get_context("spawn")
    with spawning.Manager() as manager, ProcessPoolExecutor(2 * MAX_RANKS, spawning) as processes:
        barrier = manager.Barrier(2 * MAX_RANKS, timeout=TIMEOUT_S)
        addresses = manager.dict()
        jobs = [
            processes.submit(run_rank, sends, rank, repeats, barrier, addresses)
            for sends in (True, False)
            for rank in range(MAX_RANKS)
        ]
        results = [job.result() for job in jobs]
    ms: dict[str, list[float]] = {}
    for name in CASES:
        spans_by_rank = [result[name] for result in results if name in result]
        ms[name] = []
        for spans in list(zip(*spans_by_rank, strict=True))[1:]:
            starts, ends = zip(*spans, strict=True)
            ms[name].append(1000 * (max(ends) - min(starts)))
    print_header("Transfer", "ms", "Ratio to plain")
    for name, times in ms.items():
        ratio = statistics.median(
            own / plain for own, plain in zip(times, ms["Plain"], strict=True)
        )
        print_row(name, median_and_range(times, digits=0), f"{ratio:.2f}")


if __name__ == "__main__":
    main()
