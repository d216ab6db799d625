"""The supervisor, with scripted processes in place of Ray's."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from baton import ConfigError, UnavailableError, load_config
from baton.messages import RankProcess, Started
from orchestrator.assembly import build_service
from orchestrator.supervision import ray_worker
from orchestrator.supervision.ray_worker import RayLostError, RayWorker
from orchestrator.supervision.supervisor import Supervisor
from worker_process.ranks.rank import Room

CONFIG = load_config({"mixed_servers": {}})
MODEL = SimpleNamespace(
    tokenizer=None,
    spec=SimpleNamespace(vocab_size=10, max_seq_len=64),
    compiler=None,
    grammar_trials=None,
    end_ids=[],
    sampling_defaults={},
)


class ScriptedProcess:
    def __init__(self, pid, error=None, weights=""):
        self.weights = weights
        self.pid, self.error, self.death, self.is_killed = pid, error, asyncio.Event(), False

    async def connect(self):
        pass

    async def call(self, method, *arguments):
        if self.error:
            raise self.error
        if method == "start":
            return Started(ranks=(RankProcess(self.pid, ""),), max_seq_len=8, memory_shares=arguments[0])
        return self.weights if method == "load" else [Room("node", "device", 1000 // self.pid, 0)]

    async def serve(self, on_report):
        await self.death.wait()
        return "its connection closed"

    async def cause_of_death(self):
        return "its process ended"

    def kill(self):
        self.is_killed = True

    async def wait_until_gone(self):
        assert self.is_killed


async def started(processes):
    unused = iter(processes)
    settings = [
        SimpleNamespace(name=name, role=role, tensor_size=1, engine=SimpleNamespace(kv_cache=each.kv_cache_config))
        for name, role, each in CONFIG.workers()
    ]
    supervisor = Supervisor(lambda _: next(unused))
    service = build_service(CONFIG, MODEL, first := await supervisor.start(settings), supervisor.send)
    await supervisor.supervise(service, settings, first)
    return supervisor, service


def test_a_replacement_that_cannot_start_is_tried_again_later_with_the_first_ones_memory(monkeypatch):
    full = UnavailableError("out of memory")
    processes = [ScriptedProcess(1), ScriptedProcess(2, full), ScriptedProcess(3, full), ScriptedProcess(4)]
    seen, sleep = [], asyncio.sleep

    async def run():
        supervisor, service = await started(processes)

        async def note_delay(seconds):
            [worker] = service.status()["workers"]
            seen.append((seconds, worker["state"], worker["last_death"], service.can_serve()))

        monkeypatch.setattr(asyncio, "sleep", note_delay)
        processes[0].death.set()
        while service.status()["workers"][0]["pid"] != 4:
            await sleep(0.01)
        assert [each.is_killed for each in processes] == [True, True, True, False]
        await supervisor.stop()
        return service

    service = asyncio.run(run())
    assert seen == [
        (0, "dead", "its process ended", False),
        (1, "dead", "out of memory", False),
        (2, "dead", "out of memory", False),
    ]
    assert (service.can_serve(), service.status()["workers"][0]["restarts"]) == (True, 3)
    assert service._dispatcher.workers["mixed-0"].process.memory_shares == (1000,)


def test_a_replacement_with_other_weights_never_serves():
    async def run():
        processes = [ScriptedProcess(1), ScriptedProcess(2, weights="tuned"), ScriptedProcess(3)]
        _, service = await started(processes)
        processes[0].death.set()
        async with asyncio.timeout(30):
            while (worker := service.status()["workers"][0])["pid"] in (0, 1):
                await asyncio.sleep(0.01)
        return worker

    worker = asyncio.run(run())
    assert worker["pid"] == 3
    assert "mixed-0 has other weights than the cluster" in worker["last_death"]


def test_the_event_loop_goes_on_while_ray_is_slow_to_make_a_worker(monkeypatch):
    ray_answers, waits = threading.Event(), []

    def slow_reserve(*arguments):
        waits.append(ray_answers.wait(10))
        raise ConfigError("no place")

    async def run():
        connecting = asyncio.ensure_future(RayWorker(SimpleNamespace(name="mixed-0"), None, None, 1).connect())
        await asyncio.sleep(0.05)
        ray_answers.set()
        await connecting

    monkeypatch.setattr(ray_worker, "reserve", slow_reserve)
    monkeypatch.setattr(ray_worker, "_notice_loss_of_ray", lambda: asyncio.sleep(60))
    with pytest.raises(ConfigError, match="no place"):
        asyncio.run(run())
    assert waits == [True]


def test_without_ray_the_service_is_no_longer_live(caplog):
    async def run():
        processes = [ScriptedProcess(1), ScriptedProcess(2, RayLostError("the raylet is gone"))]
        _, service = await started(processes)
        processes[0].death.set()
        async with asyncio.timeout(30):
            while service.is_live:
                await asyncio.sleep(0.01)

    asyncio.run(run())
    assert "the raylet is gone" in caplog.text
