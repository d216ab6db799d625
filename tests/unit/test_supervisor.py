"""The supervisor, with scripted processes in place of Ray's."""

import asyncio
import threading
from types import SimpleNamespace

from baton import UnavailableError, load_config
from baton.messages import Started
from orchestrator.assembly import build_service
from orchestrator.supervision.ray_worker import RayLostError
from orchestrator.supervision.supervisor import Supervisor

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
    def __init__(self, pid, error=None):
        self.pid, self.error, self.death, self.is_killed = pid, error, asyncio.Event(), False

    async def connect(self):
        pass

    async def call(self, method, *arguments):
        if self.error:
            raise self.error
        if method == "start":
            return Started(pid=self.pid, node="", max_seq_len=8, kv_format="", memory_share=arguments[0])
        return "device", 1000 // self.pid

    async def serve(self, on_report):
        await self.death.wait()
        return "its connection closed"

    async def cause_of_death(self):
        return "its process ended"

    def kill(self):
        self.is_killed = True


async def started(processes, before_spawn=lambda: None):
    unused = iter(processes)
    settings = [
        SimpleNamespace(name=name, role=role, engine=SimpleNamespace(kv_cache=each.kv_cache_config))
        for name, role, each in CONFIG.workers()
    ]
    supervisor = Supervisor(settings, lambda _: before_spawn() or next(unused))
    return supervisor, build_service(CONFIG, MODEL, await supervisor.start(), supervisor.send)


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
        await supervisor.supervise(service)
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
    assert service._dispatcher.workers["mixed-0"].process.memory_share == 1000


def test_the_event_loop_goes_on_while_ray_is_slow_to_make_a_replacement():
    processes, ray_answers, waits = [ScriptedProcess(1), ScriptedProcess(2)], threading.Event(), []

    async def run():
        ray_answers.set()
        supervisor, service = await started(processes, before_spawn=lambda: waits.append(ray_answers.wait(10)))
        ray_answers.clear()
        await supervisor.supervise(service)
        processes[0].death.set()
        while not service.status()["workers"][0]["restarts"]:
            await asyncio.sleep(0.01)
        ray_answers.set()
        while not service.can_serve():
            await asyncio.sleep(0.01)

    asyncio.run(run())
    assert waits == [True, True]


def test_without_ray_the_service_is_no_longer_live(caplog):
    async def run():
        processes = [ScriptedProcess(1), ScriptedProcess(2, RayLostError("the raylet is gone"))]
        supervisor, service = await started(processes)
        await supervisor.supervise(service)
        processes[0].death.set()
        async with asyncio.timeout(30):
            while service.is_live:
                await asyncio.sleep(0.01)

    asyncio.run(run())
    assert "the raylet is gone" in caplog.text
