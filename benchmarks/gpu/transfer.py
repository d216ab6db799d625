"""Times KV transfer on GPUs: the gather and scatter alone, and a link against a plain send."""

import multiprocessing
import random
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection

import torch

from baton.messages import RequestKey
from benchmarks.gpu.figures import Figure
from benchmarks.gpu.limits import device_seconds
from benchmarks.gpu.workloads import FULL, REPEATS, BenchmarkSize
from kv_transfer import nccl
from kv_transfer.link import RankLink
from kv_transfer.plan import TransferPlanner
from kv_transfer.transfer_table import Transfer
from kv_transfer.transport import RECEIVER_RANK, SENDER_RANK
from model_engine.config.model_spec import ModelSpec
from model_engine.distributed.sharding import Shard
from model_engine.kernels.reference import ReferenceKernels
from model_engine.kv_cache.slices import KvSlice, build_kv_format
from model_engine.kv_cache.tensors import KvLayout, KvTensors

_STAGING_BYTES = 64 << 20  # each of a link's two buffers, as in a cluster
_TOKENS_PER_BLOCK = 16
_PROMPT_BLOCKS = FULL.prefill.prompt_tokens // _TOKENS_PER_BLOCK
_TIMEOUT_S = 60


def measure_links(size: BenchmarkSize) -> Iterator[Figure]:
    for name, share in measure_copy_shares(size.spec).items():
        yield Figure(f"{name} of KV blocks", 100 * share, "% of a plain copy's speed", at_least=60)
    link, plain = measure_link_rates(size.spec)
    route = "between two GPUs" if torch.cuda.device_count() > 1 else "through sockets on one GPU"
    yield Figure(f"A link, {route}", link / 1e9, "GB/s")
    yield Figure(f"A link, {route}", 100 * link / plain, "% of one plain NCCL send", at_least=80)


def measure_copy_shares(spec: ModelSpec) -> dict[str, float]:
    """Returns the speed of gathering and of scattering a KV chunk, as a share of a plain copy's."""
    kv, table = _build_pool_and_table(spec, torch.device("cuda"))
    blocks = table[: _STAGING_BYTES // kv.layout.block_bytes[0]]
    staging, other = torch.empty(
        2, len(blocks) * kv.layout.block_bytes[0], dtype=torch.uint8, device="cuda"
    )
    plain = device_seconds(lambda: other.copy_(staging))
    return {
        "Gather": plain / device_seconds(lambda: kv.gather(0, blocks, staging)),
        "Scatter": plain / device_seconds(lambda: kv.scatter(0, blocks, staging)),
    }


def measure_link_rates(spec: ModelSpec) -> tuple[float, float]:
    """Returns the bytes a second of a link and of a plain NCCL send.

    They go between two GPUs, or through sockets if there is only one.
    """
    context = multiprocessing.get_context("spawn")
    ends = context.Pipe()
    with ProcessPoolExecutor(2, mp_context=context) as processes:
        sender, receiver = (
            processes.submit(_time_end, spec, rank, end) for rank, end in enumerate(ends)
        )
        sender.result()
        return receiver.result()


def _build_pool_and_table(spec: ModelSpec, device: torch.device) -> tuple[KvTensors, list[int]]:
    """Returns a KV pool of random numbers, and one prompt's block table, scattered over it."""
    kv = KvTensors(KvLayout(spec, torch.bfloat16, _TOKENS_PER_BLOCK), 4 * _PROMPT_BLOCKS, device)
    for _, blocks in kv.layers:
        blocks.normal_()
    torch.cuda.synchronize(device)
    return kv, random.Random(0).sample(range(4 * _PROMPT_BLOCKS), _PROMPT_BLOCKS)


def _time_end(spec: ModelSpec, rank: int, peer: Connection) -> tuple[float, float]:
    """Runs one end of the link, and returns its median rates: the link's and the plain send's."""

    def synchronize(message: bytes = b"") -> bytes:
        """Waits for the other end. Both ends get the sender's message."""
        peer.send_bytes(message)
        if not peer.poll(_TIMEOUT_S):
            raise TimeoutError("the other end of the link stopped")
        return peer.recv_bytes() or message

    if torch.cuda.device_count() == 1:
        nccl.share_gpu_with_peers(f"rank-{rank}")
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    kv, table = _build_pool_and_table(spec, device)
    transport = nccl.NcclTransport(device)
    plain_address, link_address = (
        synchronize(transport.open() if rank == SENDER_RANK else b"") for _ in range(2)
    )
    channel = transport.connect(plain_address, rank)
    kv_format = build_kv_format(kv.layout, Shard())._replace(staging_bytes=_STAGING_BYTES)
    planner = TransferPlanner(kv_format, kv_format)
    order = ReferenceKernels(kv.layout.dtype, device).attention.slab_order
    store = KvSlice(kv, kv_format.parts[0], _TOKENS_PER_BLOCK, order)
    link = RankLink(
        transport, planner, [link_address], 0, rank == SENDER_RANK, lambda *_: store, _TIMEOUT_S
    )
    kv_chunks = planner.split_into_chunks(0, _PROMPT_BLOCKS * _TOKENS_PER_BLOCK)
    whole = torch.empty(
        sum(kv_chunk.num_bytes for kv_chunk in kv_chunks), dtype=torch.uint8, device=device
    )

    def move_over_link() -> None:
        transfers = [
            Transfer.from_chunk(RequestKey(0, 0), number, kv_chunk, [table], _TOKENS_PER_BLOCK)
            for number, kv_chunk in enumerate(kv_chunks)
        ]
        futures = [future for transfer in transfers for future in link.post_to_routes(transfer)]
        for future in futures:
            future.result(_TIMEOUT_S)

    def move_plainly() -> None:
        if rank == RECEIVER_RANK:
            channel.receive(whole, _TIMEOUT_S)
        else:
            channel.send(whole, _TIMEOUT_S)

    rates: list[list[float]] = [[], []]
    for _ in range(1 + REPEATS):
        for move, measured in zip((move_over_link, move_plainly), rates, strict=True):
            synchronize()
            started = time.perf_counter()
            move()
            measured.append(len(whole) / (time.perf_counter() - started))
    synchronize()
    link_rates, plain_rates = rates  # the first of each is a warm-up
    return statistics.median(link_rates[1:]), statistics.median(plain_rates[1:])
