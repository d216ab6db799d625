"""RouteEndpoint with two staging buffers, as on a GPU, but over gloo."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch

from baton.messages import KvChunk, KvPart, RequestKey
from kv_transfer.gloo import GlooChannel, GlooTransport
from kv_transfer.nccl import NcclTransport
from kv_transfer.plan import Route
from kv_transfer.route_endpoint import RouteEndpoint
from kv_transfer.transfer_table import Transfer
from kv_transfer.transport import RECEIVER_RANK, SENDER_RANK, TransportError

BLOCK_BYTES = 8
NUM_BLOCKS = 6
TIMEOUT_S = 5
GRACE_S = 0.05  # how long to wait for something that must not happen


class FakeBlockStore:
    """A BlockStore in which a KV chunk is one block. A block's copy can be held up or fail."""

    def __init__(self, values):
        data = torch.tensor(values, dtype=torch.uint8).repeat_interleave(BLOCK_BYTES)
        self.data = data.view(NUM_BLOCKS, -1)
        self.began = [threading.Event() for _ in values]
        self.resume = threading.Event()
        self.held = None
        self.failing = None

    def gather(self, group, blocks, tokens, staging):
        self._begin(*blocks)
        staging.copy_(self.data[blocks[0]])

    def scatter(self, group, blocks, tokens, staging):
        self._begin(*blocks)
        self.data[blocks[0]] = staging

    def warm_up(self):
        pass

    def values(self):
        return self.data[:, -1].tolist()

    def _begin(self, block):
        self.began[block].set()
        if block == self.held:
            assert self.resume.wait(TIMEOUT_S)
        if block == self.failing:
            raise TransportError("the copy failed")


class EndpointWithBlocks:
    """A RouteEndpoint with its blocks, each of which is filled with one of `values`."""

    def __init__(self, transport, address, channel_rank, values):
        self.blocks = FakeBlockStore(values)
        route = Route(0, 0, KvPart(((0, 1),)))
        self.endpoint = RouteEndpoint(
            transport,
            address,
            route,
            channel_rank,
            store=self.blocks,
            staging_bytes=BLOCK_BYTES,
            timeout_s=TIMEOUT_S,
        )

    def enqueue(self, *blocks):
        kv_chunk = KvChunk(0, 0, 1, BLOCK_BYTES)
        transfers = [
            Transfer(RequestKey(0, 0), block, kv_chunk, [block], range(1)) for block in blocks
        ]
        return [self.endpoint.enqueue(transfer, BLOCK_BYTES) for transfer in transfers]


@pytest.fixture
def ends():
    transport = GlooTransport("127.0.0.1")
    transport.num_staging_buffers = NcclTransport.num_staging_buffers
    address = transport.open()
    with ThreadPoolExecutor(1) as thread:
        joining = thread.submit(
            EndpointWithBlocks, transport, address, RECEIVER_RANK, [0] * NUM_BLOCKS
        )
        sender = EndpointWithBlocks(transport, address, SENDER_RANK, range(1, NUM_BLOCKS + 1))
    receiver = joining.result()
    yield sender, receiver
    for end in (sender, receiver):
        end.blocks.resume.set()
        end.endpoint.close()


def finish(*futures):
    for future in futures:
        future.result(TIMEOUT_S)


def test_the_next_chunk_is_gathered_while_one_is_being_sent(ends):
    sender, receiver = ends
    sent = sender.enqueue(0, 1, 2)  # No send can end, since no receive is posted.
    assert sender.blocks.began[1].wait(TIMEOUT_S)
    assert not sender.blocks.began[2].wait(GRACE_S)  # That chunk has no buffer yet.
    finish(*receiver.enqueue(0, 1, 2), *sent)
    assert receiver.blocks.values() == [1, 2, 3, 0, 0, 0]


def test_the_next_chunk_is_received_while_one_is_being_scattered(ends):
    sender, receiver = ends
    receiver.blocks.held = 0
    received = receiver.enqueue(0, 1)
    finish(*sender.enqueue(0))
    assert receiver.blocks.began[0].wait(TIMEOUT_S)
    finish(*sender.enqueue(1))
    receiver.blocks.resume.set()
    finish(*received)
    assert receiver.blocks.values() == [1, 2, 0, 0, 0, 0]


def test_a_chunk_that_is_ready_first_does_not_overtake(ends, monkeypatch):
    sender, receiver = ends
    send = GlooChannel.send
    is_sending = threading.Event()
    may_send = threading.Event()

    def slow_first_send(channel, data, timeout_s):
        if data[0] == 1:
            is_sending.set()
            may_send.wait(TIMEOUT_S)
        send(channel, data, timeout_s)

    monkeypatch.setattr(GlooChannel, "send", slow_first_send)
    futures = receiver.enqueue(*range(NUM_BLOCKS)) + sender.enqueue(*range(NUM_BLOCKS))
    assert is_sending.wait(TIMEOUT_S)
    assert not wait(futures, GRACE_S).done
    may_send.set()
    finish(*futures)
    assert receiver.blocks.values() == [1, 2, 3, 4, 5, 6]


def test_a_chunk_is_not_sent_in_place_of_one_whose_gather_failed(ends):
    sender, receiver = ends
    sender.blocks.failing = 0
    received = receiver.enqueue(0)
    for sent in sender.enqueue(0, 1, 2):
        assert isinstance(sent.exception(TIMEOUT_S), TransportError)
    wait(received, GRACE_S)
    assert receiver.blocks.values() == [0] * NUM_BLOCKS


def test_a_dropped_chunk_arrives_and_writes_nothing(ends):
    sender, receiver = ends
    received = receiver.enqueue(0, 1, 2)
    receiver.endpoint.drop(1)
    finish(*sender.enqueue(0, 1, 2), *received)
    assert receiver.blocks.values() == [1, 0, 3, 0, 0, 0]


def test_closing_waits_for_a_scatter_and_ends_every_thread(ends):
    sender, receiver = ends
    receiver.blocks.held = 0
    receiver.enqueue(0)
    finish(*sender.enqueue(0))
    assert receiver.blocks.began[0].wait(TIMEOUT_S)
    with ThreadPoolExecutor(1) as thread:
        closing = thread.submit(receiver.endpoint.close)
        assert not wait([closing], GRACE_S).done
        receiver.blocks.resume.set()
    assert receiver.blocks.values() == [1, 0, 0, 0, 0, 0]

    for thread in threading.enumerate():
        if getattr(thread, "_target", None) == receiver.endpoint._run:
            thread.join(TIMEOUT_S)
            assert not thread.is_alive()
