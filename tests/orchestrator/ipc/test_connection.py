"""Both ends of the connection between the orchestrator and a scripted worker, over loopback."""

import asyncio
import queue
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton.messages import (
    Cancel,
    Failed,
    Prefill,
    RequestKey,
    TokenizedRequest,
    WorkerReport,
    WorkerStats,
)
from orchestrator.ipc import codec
from orchestrator.ipc.worker_connection import WorkerConnection
from orchestrator.ipc.worker_server import WorkerServer

KEY = RequestKey(1, 0)
HEARTBEAT = WorkerReport([], WorkerStats())


class ScriptedWorker:
    """Publishes the reports in `script`, or else heartbeats, and raises an error found there."""

    def __init__(self):
        self.script = queue.SimpleQueue()
        self.commands = []
        self.num_published = 0

    def submit(self, commands):
        self.commands += commands

    def report_to(self, publish):
        while True:
            try:
                step = self.script.get(timeout=0.01)
            except queue.Empty:
                publish(HEARTBEAT)
                continue
            if isinstance(step, Exception):
                raise step
            publish(step)
            self.num_published += 1

    def fail(self, error):
        self.script.put(error)


@pytest.fixture
def served():
    worker = ScriptedWorker()
    server = WorkerServer("127.0.0.1")
    with ThreadPoolExecutor(1) as pool:
        yield worker, server.address, pool.submit(server.serve, worker)
        worker.fail(RuntimeError("the test is over"))


async def wait_until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.mark.parametrize("cut", [1, 3, 8, 1000])
def test_messages_survive_any_cut_of_the_stream(cut):
    messages = [b"", b"a", bytes(range(256)), b"last"]
    reader = codec.FrameReader()
    stream = b"".join(map(codec.frame, messages))
    received = []
    for start in range(0, len(stream), cut):
        received += reader.feed(stream[start : start + cut])
    assert received == messages


def test_commands_arrive_in_order_and_a_closed_connection_ends_the_worker(served):
    worker, address, serving = served
    commands = [
        Prefill(KEY, TokenizedRequest(list(range(300_000)), 1)),
        *(Cancel(RequestKey(global_id, 0)) for global_id in range(100)),
    ]

    async def run():
        connection = WorkerConnection()
        await connection.connect(address)
        for command in commands:
            connection.send([command])
        await wait_until(lambda: worker.commands == commands)
        connection.close()
        await connection.wait_closed()

    asyncio.run(run())
    assert isinstance(serving.exception(30), ConnectionError)


def test_a_worker_never_waits_for_an_orchestrator_that_does_not_read(served):
    worker, address, _ = served
    reports = [
        WorkerReport([Failed(KEY, str(index) * (1 << 20))], WorkerStats()) for index in range(20)
    ]
    with socket.create_connection(address[:2], timeout=30) as connection:
        connection.sendall(address.secret)
        for report in reports:
            worker.script.put(report)
        asyncio.run(wait_until(lambda: worker.num_published == len(reports)))
        reader = codec.FrameReader()
        received = []
        while len(received) < len(reports):
            frames = reader.feed(connection.recv(1 << 20))
            decoded = map(codec.decode_report, filter(None, frames))
            received += [report for report in decoded if report.events]
    assert received == reports


@pytest.mark.parametrize("shown", [b"", b"short", bytes(32)])
def test_only_a_caller_with_the_secret_is_served_and_then_the_port_closes(served, shown):
    _, address, _ = served
    with socket.create_connection(address[:2], timeout=30) as stranger:
        stranger.sendall(shown)
        stranger.shutdown(socket.SHUT_WR)
        assert stranger.recv(1) == b""
    with socket.create_connection(address[:2], timeout=30) as orchestrator:
        orchestrator.sendall(address.secret)
        assert orchestrator.recv(1)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address[:2])


def test_a_worker_that_is_still_loading_sends_heartbeats_but_no_report():
    async def run():
        reports = []
        server = WorkerServer("127.0.0.1")
        connection = WorkerConnection(reports.append)
        await connection.connect(server.address)
        await wait_until(lambda: connection.num_frames)
        connection.close()
        return reports, server

    reports, server = asyncio.run(run())
    assert reports == []
    with pytest.raises(ConnectionError):
        server.serve(ScriptedWorker())


def test_a_report_that_cannot_be_handled_closes_the_connection_with_its_error(served):
    _, address, _ = served

    async def run():
        connection = WorkerConnection(lambda report: {}["unknown"])
        await connection.connect(address)
        await connection.wait_closed()

    with pytest.raises(KeyError, match="unknown"):
        asyncio.run(run())
