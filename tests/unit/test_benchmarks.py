"""The benchmarks' arithmetic and checks, against a fake server. Nothing here depends on real time."""

import itertools
import json
import random
import shlex
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import psutil
import pytest

from benchmarks import load, speed, startup
from benchmarks.errors import BenchmarkError
from benchmarks.load import Completion, Load, complete_all
from benchmarks.server import running


class FakeServer(ThreadingHTTPServer):
    request_queue_size = 32

    def __init__(self, requests):
        super().__init__(("127.0.0.1", 0), FakeHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = requests
        self.status = 200
        self.tokens_per_chunk = 1
        self.wrong_usage = {}
        self.pool_blocks = {}
        self.most_cached = {}


class FakeHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        written = sum(len(body["prompt"]) for _, body in self.server.requests) // 16
        workers = [
            {
                "name": name,
                "kv_blocks": {"total": total, "in_use": 0, "cached": min(written, self.server.most_cached[name])},
            }
            for name, total in self.server.pool_blocks.items()
        ]
        self.reply(200, json.dumps({"data": [{"id": "fake"}]} if self.path == "/v1/models" else {"workers": workers}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.server.url, body))
        step, total = self.server.tokens_per_chunk, body["max_tokens"]
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": total}
        events = [
            {"choices": [{"text": "x"}], "usage": usage | {"completion_tokens": count}}
            for count in range(step, total + 1, step)
        ]
        events.append({"choices": [], "usage": usage | self.server.wrong_usage})
        data = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
        self.reply(self.server.status, f": keep-alive\n\n{data}data: [DONE]\n\n")

    def reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def servers():
    """Two servers that record their requests in one list."""
    requests = []
    pair = [FakeServer(requests), FakeServer(requests)]
    for server in pair:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield pair
    for server in pair:
        server.shutdown()
        server.server_close()


@pytest.fixture
def server(servers):
    return servers[0]


@pytest.fixture
def half_second_chunks(monkeypatch):
    monkeypatch.setattr(load, "time", SimpleNamespace(perf_counter=itertools.count(100, 0.5).__next__))


def test_each_figure_divides_the_right_tokens_by_the_right_time():
    early = Completion(
        prompt_tokens=600, output_tokens=41, first_chunk_tokens=1, sent_at=10, first_chunk_at=12, last_chunk_at=17
    )
    late = replace(early, output_tokens=59, sent_at=11, last_chunk_at=30)
    assert speed.decode_rate([early]) == 8
    assert speed.prefill_rate([early]) == 300
    assert speed.output_rate([late, early]) == 5


@pytest.mark.usefixtures("half_second_chunks")
@pytest.mark.parametrize("tokens_per_chunk", [1, 4])
def test_only_chunks_with_tokens_are_timed(server, tokens_per_chunk):
    server.tokens_per_chunk = tokens_per_chunk
    completions = complete_all(server.url, [[7] * 30], 12)
    assert speed.prefill_rate(completions) == 60
    assert speed.decode_rate(completions) == 2 * tokens_per_chunk
    assert speed.output_rate(completions) == 2 * tokens_per_chunk


def test_an_answer_in_one_chunk_has_no_decode_rate(server):
    server.tokens_per_chunk = 12
    with pytest.raises(BenchmarkError, match="one chunk"):
        speed.decode_rate(complete_all(server.url, [[7] * 30], 12))


@pytest.mark.parametrize(
    ("wrong_usage", "message"),
    [
        ({"completion_tokens": 11}, "completion_tokens = 11, but was asked for 12"),
        ({"prompt_tokens": 20}, "prompt_tokens = 20, but was asked for 30"),
        ({"prompt_tokens_details": {"cached_tokens": 16}}, "16 tokens of a prompt cached"),
    ],
)
def test_a_server_that_skips_work_gives_no_figure(server, wrong_usage, message):
    server.wrong_usage = wrong_usage
    with pytest.raises(BenchmarkError, match=message):
        complete_all(server.url, [[7] * 30], 12)


def test_a_refusal_gives_no_figure(server):
    server.status = 429
    with pytest.raises(BenchmarkError, match="answered 429"):
        complete_all(server.url, [[7] * 30], 12)


def test_sides_take_turns_on_the_same_new_prompts_after_a_warm_up(servers):
    baton, peer = servers
    workload = speed.Workload(
        "Row", "tokens", lambda done: done[0].output_tokens, Load(streams=1, prompt_tokens=40, output_tokens=8)
    )
    figures = speed.measure(workload, {"baton": baton.url, "peer": peer.url}, random.Random(1))

    assert figures == {"baton": [8, 8, 8], "peer": [8, 8, 8]}
    assert [url for url, _ in baton.requests] == [baton.url, peer.url] * 4
    bodies = [body for _, body in baton.requests]
    assert bodies[::2] == bodies[1::2]
    assert len({body["prompt"][0] for body in bodies}) == 4
    assert all(body["ignore_eos"] and body["temperature"] == 0 for body in bodies)


def test_the_ratio_is_of_the_medians():
    row = speed.table_row(speed.WORKLOADS[0], {"baton": [90, 30, 20], "peer": [40, 41, 10]})
    assert row.endswith("| 30.0 (20.0 to 90.0) | 40.0 (10.0 to 41.0) | 0.75 |")


def test_filling_goes_on_until_every_pool_is_full_or_stops_growing(server):
    server.pool_blocks = {"small": 256, "large": 768, "keeps half": 512}
    server.most_cached = {"small": 256, "large": 768, "keeps half": 256}
    assert startup.fill_pools(server.url) == {"small": 1, "large": 1, "keeps half": 0.5}
    assert len(server.requests) == 3 * startup.FILLING_LOAD.streams


SERVER_WITH_A_CHILD = """
import http.server, signal, subprocess, sys
child = subprocess.Popen(["sleep", "300"], start_new_session=True)
if sys.argv[1] == "tidy":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(child.kill()))
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
http.server.HTTPServer(("127.0.0.1", int(sys.argv[-1])), Handler).serve_forever()
"""


def test_a_tidy_server_leaves_nothing_behind():
    with running(shlex.join([sys.executable, "-c", SERVER_WITH_A_CHILD, "tidy"])) as server:
        assert len(server.processes()) == 2
        assert server.stop() == []


def test_a_process_left_behind_is_named_and_ended():
    with running(shlex.join([sys.executable, "-c", SERVER_WITH_A_CHILD, "careless"])) as server:
        [child] = psutil.Process(server.process.pid).children()
        assert f"sleep ({child.pid})" in server.stop(timeout=0.5)
        assert server.process.returncode is not None
    assert not _alive_after_a_wait(child)


def _alive_after_a_wait(process):
    """An orphan stays a zombie for as long as init takes to reap it."""
    psutil.wait_procs([process], timeout=2)
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def test_a_server_that_fails_to_start_shows_its_output():
    command = shlex.join([sys.executable, "-c", "raise SystemExit('no such ' + 'model')"])
    with pytest.raises(BenchmarkError, match=r"(?s)exited with status 1.*no such model"), running(command):
        pass
