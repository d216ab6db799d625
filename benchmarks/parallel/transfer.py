"""Times a prompt's KV from pool to pool over gloo, resharded against plain. Each rank is a process."""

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

from baton.messages import KvPart, RequestKey
from benchmarks.gpu.workloads import LLAMA_3_8B
from benchmarks.tables import median_and_range, print_header, print_row
from kv_transfer.gloo import GlooTransport
from kv_transfer.link import Link, open_routes
from kv_transfer.plan import TransferPlanner
from kv_transfer.transfer_table import Transfer
from model_engine.distributed.sharding import Shard
from model_engine.kernels.cpu.backend import CpuKernels
from model_engine.kv_cache.slices import KvSlice, build_kv_format
from model_engine.kv_cache.tensors import KvLayout, KvTensors

TOKENS = 1024
STAGING_BYTES = 16 << 20
MOST_RANKS = 4
TIMEOUT_S = 120


class Layout(NamedTuple):
    tensor_size: int = 1
    num_stages: int = 1
    tokens_per_block: int = 16


CASES = {
    "Plain": (Layout(), Layout()),
    "Tensor 2 → 1": (Layout(2), Layout()),
    "Tensor 1 → 2": (Layout(), Layout(2)),
    "Tensor 2 → 4": (Layout(2), Layout(4)),
    "Pipeline 2 → 1": (Layout(1, 2), Layout()),
    "Tensor 2 × pipeline 2 → 1": (Layout(2, 2), Layout()),  # noqa: RUF001
    "Blocks of 16 → 32": (Layout(), Layout(tokens_per_block=32)),
    "Tensor 2, blocks of 64 → 1, of 16": (Layout(2, 1, 64), Layout()),
    "Blocks of 8 → 16": (Layout(tokens_per_block=8), Layout()),
}


class End:
    """One rank's part in one case."""

    def __init__(self, layouts: tuple[Layout, Layout], sends: bool, rank: int) -> None:
        formats = [
            build_kv_format(KvLayout(LLAMA_3_8B, torch.bfloat16, size), Shard(*sizes))._replace(
                staging_bytes=STAGING_BYTES
            )
            for *sizes, size in layouts
        ]
        tensor_size, num_stages, self._block_size = layouts[not sends]
        self._planner = TransferPlanner(*formats)
        self._sends = sends
        self._rank = rank
        self._own = formats[not sends].parts[rank]
        self._transport = GlooTransport("127.0.0.1")
        layout = KvLayout(
            Shard(tensor_size, num_stages, rank).local_spec(LLAMA_3_8B),
            torch.bfloat16,
            self._block_size,
        )
        num_blocks = TOKENS // self._block_size
        self._kv = KvTensors(layout, num_blocks, torch.device("cpu"))
        self._table = random.sample(range(num_blocks), num_blocks)
        self._kv.words(0).fill_(1)
        self.addresses = open_routes(self._transport, self._planner, rank) if sends else {}

    def connect(self, addresses: list[bytes]) -> None:
        def store_of(part: KvPart, grain: int) -> KvSlice:
            return KvSlice(
                self._kv,
                part.relative_to(self._own),
                grain,
                CpuKernels(torch.bfloat16, 1).slab_order,
            )

        self._link = Link(
            self._transport, self._planner, addresses, self._rank, self._sends, store_of, TIMEOUT_S
        )

    def move(self) -> None:
        pieces = enumerate(self._planner.split_into_chunks(0, TOKENS))
        transfers = [
            Transfer.from_chunk(RequestKey(0, 0), *each, [self._table], self._block_size)
            for each in pieces
        ]
        for moved in [
            moved for transfer in transfers for moved in self._link.post_to_routes(transfer)
        ]:
            moved.result()


def take_part(
    sends: bool,
    rank: int,
    repeats: int,
    meeting: Barrier,
    addresses: MutableMapping[tuple[str, int], bytes],
) -> dict[str, list[tuple[float, float]]]:
    """When it began and ended each repeat of each case that it has a part in. The cases take turns."""
    torch.set_num_threads(1)
    ends = {
        name: End(case, sends, rank)
        for name, case in CASES.items()
        if rank < case[not sends][0] * case[not sends][1]
    }
    addresses.update(
        {(name, index): each for name, end in ends.items() for index, each in end.addresses.items()}
    )
    meeting.wait()
    for name, end in ends.items():
        end.connect([address for (case, _), address in sorted(addresses.items()) if case == name])
    spans: dict[str, list[tuple[float, float]]] = {name: [] for name in ends}
    for name in list(CASES) * (1 + repeats):
        meeting.wait()
        if name in ends:
            began = time.monotonic()
            ends[name].move()
            spans[name].append((began, time.monotonic()))
    meeting.wait()
    return spans


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.parallel.transfer", description=__doc__
    )
    parser.add_argument("--repeats", type=int, default=15, help="default: %(default)s")
    repeats = parser.parse_args().repeats
    spawning = multiprocessing.get_context("spawn")
    with spawning.Manager() as manager, ProcessPoolExecutor(2 * MOST_RANKS, spawning) as processes:
        shared = manager.Barrier(2 * MOST_RANKS, timeout=TIMEOUT_S), manager.dict()
        jobs = [
            processes.submit(take_part, sends, rank, repeats, *shared)
            for sends in (True, False)
            for rank in range(MOST_RANKS)
        ]
        of_ranks = [job.result() for job in jobs]
    ms = {
        name: [
            1000 * (max(end for _, end in spans) - min(spans)[0])
            for spans in zip(*(each[name] for each in of_ranks if name in each), strict=True)
        ][1:]
        for name in CASES
    }
    print_header("Transfer", "ms", "Ratio to plain")
    for name, times in ms.items():
        ratio = statistics.median(
            own / plain for own, plain in zip(times, ms["Plain"], strict=True)
        )
        print_row(name, median_and_range(times, digits=0), f"{ratio:.2f}")


if __name__ == "__main__":
    main()
