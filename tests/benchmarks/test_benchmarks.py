"""The benchmarks' arithmetic, searches and checks, against mock servers and not real time."""

import asyncio
import itertools
import shlex
import sys
from dataclasses import dataclass, field, replace

import psutil
import pytest
from aiohttp import web

from benchmarks import goodput, interference, machine, speed, startup
from benchmarks.contenders import Contender, build_comparison_parser, start_contenders
from benchmarks.errors import BenchmarkError, clean_exit
from benchmarks.exact import send_together
from benchmarks.handoff import compute_hand_off
from benchmarks.model_specs import change_spec
from benchmarks.rate_search import RateSearch
from benchmarks.server import running_server
from benchmarks.tables import median_and_range
from orchestrator.cli.bench.endpoint import connect
from orchestrator.cli.bench.load_generator import LoadGenerator
from orchestrator.cli.bench.timing import RequestTiming
from orchestrator.cli.bench.workload import RandomPrompts, RequestShape
from tests.support.clusters import wait_for
from tests.support.mock_openai import MockServer, simulate
from tests.support.pipeline import TINY_SPEC

BATON = Contender("baton", "", "")
PEER = Contender("peer", "a", "")
OTHER_PEER = Contender("peer", "b", "")


@pytest.fixture
def server():
    with MockServer().on_a_thread() as server:
        yield server


def run_against(server, measure):
    async def run():
        async with server.serving():
            return await measure(server.url)

    return simulate(run())


def make_timing(sent_at, token_times, input_tokens=600, output_tokens=None, first_chunk_tokens=1):
    shape = RequestShape(input_tokens, output_tokens or len(token_times))
    counts = {"output_tokens": shape.output_tokens, "first_chunk_tokens": first_chunk_tokens}
    return RequestTiming(shape, sent_at, token_times[-1], token_times, failure=None, **counts)


def test_each_figure_divides_the_right_tokens_by_the_right_time():
    early = make_timing(10, [12, 17], output_tokens=41)
    late = make_timing(11, [12, 30], output_tokens=59)
    assert speed.decode_rate([early]) == 8
    assert speed.prefill_rate([early]) == 300
    assert speed.output_rate([late, early]) == 5


@pytest.mark.parametrize("tokens_per_chunk", [1, 4])
def test_only_chunks_with_tokens_are_timed(tokens_per_chunk):
    async def send(url):
        async with connect(url) as endpoint:
            generator = LoadGenerator(endpoint, RandomPrompts(0))
            await generator.send_concurrently([RequestShape(30, 12)], 1)
        return generator.timings

    timings = run_against(
        MockServer(ttft_s=0.5, gap_s=0.5, tokens_per_chunk=tokens_per_chunk), send
    )
    assert speed.prefill_rate(timings) == pytest.approx(60)
    assert speed.decode_rate(timings) == pytest.approx(2 * tokens_per_chunk)
    assert speed.output_rate(timings) == pytest.approx(2 * tokens_per_chunk)


def test_an_output_in_one_chunk_has_no_decode_rate(server):
    server.tokens_per_chunk = 12
    with pytest.raises(BenchmarkError, match="at once"):
        speed.decode_rate(send_together(server.url, [RequestShape(30, 12)], seed=0))


@pytest.mark.parametrize(
    ("wrong_usage", "message"),
    [
        ({"completion_tokens": 11}, "output_tokens = 11, but was asked for 12"),
        ({"prompt_tokens": 20}, "input_tokens = 20, but was asked for 30"),
        ({"prompt_tokens_details": {"cached_tokens": 16}}, "16 tokens of a prompt cached"),
    ],
)
def test_a_server_that_skips_work_gives_no_figure(server, wrong_usage, message):
    server.wrong_usage = wrong_usage
    with pytest.raises(BenchmarkError, match=message):
        send_together(server.url, [RequestShape(30, 12)], seed=0)


def test_a_refusal_gives_no_figure(server):
    server.faults = {0: 429}
    with pytest.raises(BenchmarkError, match="HTTP 429"):
        send_together(server.url, [RequestShape(30, 12)], seed=0)


def test_sides_take_turns_on_the_same_new_prompts_after_a_warm_up():
    bodies = []
    with (
        MockServer(models=("baton",), bodies=bodies).on_a_thread() as baton,
        MockServer(models=("peer",), bodies=bodies).on_a_thread() as peer,
    ):
        contenders = [replace(BATON, url=baton.url), replace(PEER, url=peer.url)]
        bound = replace(speed.MEMORY, supply_per_s=lambda: len(bodies))
        workload = speed.SpeedWorkload(
            "Row", lambda done: done[0].output_tokens, RequestShape(40, 8), bound=bound
        )
        row = speed.measure(workload, contenders, 3, itertools.count())

    assert list(row.rates.values()) == [[8, 8, 8], [8, 8, 8]]
    assert row.supplies == [4, 6, 8]
    assert [body["model"] for body in bodies] == [
        "baton",
        "baton",
        "peer",
        "peer",
        "peer",
        "baton",
        "baton",
        "peer",
    ]
    to_baton, to_peer = (
        [body["prompt"] for body in bodies if body["model"] == name] for name in ("baton", "peer")
    )
    assert to_baton == to_peer
    assert len({prompt[0] for prompt in to_baton}) == 4
    assert all(body["ignore_eos"] and body["temperature"] == 0 for body in bodies)


def test_the_ratio_is_of_the_medians_and_to_the_best_peer():
    row = speed.SpeedRow({BATON: [90, 30, 20], OTHER_PEER: [99, 5, 6], PEER: [40, 41, 10]}, [])
    assert row.ratio() == "0.75"
    assert median_and_range(row.rates[BATON]) == "30.0 (20.0 to 90.0)"


@pytest.mark.parametrize("tied", [True, False])
def test_the_limits_count_what_a_token_needs(tied):
    shape = {
        "vocab_size": 10,
        "hidden_size": 8,
        "num_layers": 3,
        "num_heads": 4,
        "num_kv_heads": 2,
        "head_dim": 5,
    }
    spec = change_spec(TINY_SPEC, tie_word_embeddings=tied, intermediate_size=10, **shape)
    in_layers = 3 * 8 * (20 + 10 + 10 + 20 + 3 * 10)
    assert machine.decode_bytes(spec, context_tokens=7, bytes_per_number=2) == 2 * (
        in_layers + 80 + 7 * 60
    )
    assert machine.prefill_flops_per_token(spec, prompt_tokens=9) == 2 * (in_layers + 5 * 120)
    row = speed.SpeedRow({BATON: [60]}, [100 * 2 * (in_layers + 80 + 96 * 60)])
    assert speed.format_limit_cells(speed.WORKLOADS["one"], row, spec)[1] == "60% of 100.0"


def test_only_gaps_that_overlap_a_long_prefill_are_interference():
    steady = make_timing(0, [1, 9.9, 10.4, 10.5, 11.2, 30])
    trial = interference.summarize_trial([steady], [make_timing(10, [11, 20])])
    assert (trial.max_gap_ms, trial.p99_gap_ms, trial.ttft_ms) == pytest.approx((700, 696, 1000))


@dataclass
class StallingServer(MockServer):
    """A mock server whose decoding stands still during the prefill of a long prompt."""

    prefill_s: float = 0
    prefill_lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def before_first_token(self, body):
        async with self.prefill_lock:
            await asyncio.sleep(self.prefill_s if len(body["prompt"]) > 1000 else 0)

    async def between_tokens(self):
        await asyncio.sleep(self.gap_s)
        async with self.prefill_lock:
            pass


@pytest.mark.parametrize(("prefill_s", "long_prompts", "ttft_ms"), [(3, 5, 3000), (9, 3, 10000)])
def test_interference_sees_a_stall_and_gives_up_on_a_server_that_falls_behind(
    prefill_s, long_prompts, ttft_ms
):
    server = StallingServer(gap_s=0.5, prefill_s=prefill_s)
    trial = run_against(server, lambda url: interference.run_trial(url, (1, 2)))
    assert [len(body["prompt"]) for body in server.bodies] == [32] * 4 + [1024] * long_prompts
    assert trial.keeps_up == (prefill_s == 3)
    assert prefill_s <= trial.max_gap_ms / 1000 <= prefill_s + server.gap_s
    assert trial.ttft_ms == pytest.approx(ttft_ms)


def test_a_failed_stream_ends_interference_with_one_message():
    with pytest.raises(SystemExit, match="HTTP 503"), clean_exit():
        run_against(
            MockServer(gap_s=0.5, faults={1: 503}), lambda url: interference.run_trial(url, (1, 2))
        )


def test_interference_is_compared_with_the_smoothest_peer_that_keeps_up():
    trial = interference.InterferenceTrial(
        p99_gap_ms=200, max_gap_ms=300, ttft_ms=5000, keeps_up=True
    )
    results = {
        BATON: [replace(trial, p99_gap_ms=20)],
        Contender("peer", "large", ""): [replace(trial, p99_gap_ms=900)],
        OTHER_PEER: [replace(trial, p99_gap_ms=100, keeps_up=False)],
        PEER: [trial],
    }
    assert interference.choose_baseline(results) == PEER


@pytest.mark.parametrize(
    ("start", "tried"), [(1, [1, 1, 2, 2, 4, 4, 8, 8]), (16, [16, 16, 8, 8, 4, 4])]
)
def test_the_rate_search_brackets_the_limit_from_either_side(start, tried):
    search = RateSearch(start, step=2, repeats=3)
    rates = []
    while not search.is_done:
        rates.append(search.rate)
        search.record(search.rate < 5)
    assert (rates, search.highest_passed, search.lowest_failed) == (tried, 4, 8)


def test_a_split_vote_gets_a_third_trial():
    search = RateSearch(1, step=2, repeats=3)
    for passed in (False, True, True, True, False, False):
        assert not search.is_done
        search.record(passed)
    assert (search.is_done, search.highest_passed, search.lowest_failed) == (True, 1, 2)


def test_the_search_ends_if_no_rate_passes():
    search = RateSearch(1, step=2, repeats=1, max_rates=3)
    for _ in range(3):
        assert not search.is_done
        search.record(False)
    assert (search.is_done, search.highest_passed, search.lowest_failed) == (True, None, 0.25)


@pytest.mark.parametrize(("refused", "sent"), [([3, 5], 20), ([3, 5, 6], 7)])
def test_a_goodput_trial_stops_once_it_cannot_reach_nine_in_ten(refused, sent):
    server = MockServer(ttft_s=0.5, faults=dict.fromkeys(refused, 429))
    shapes = [RequestShape(5, 3, arrival_s=index) for index in range(20)]
    ended = run_against(server, lambda url: goodput.run_trial(url, shapes, seed=0))
    assert len(server.bodies) == sent
    assert goodput.describe_trial(ended).startswith(f"{len(refused)} of {sent} missed")


def test_each_server_gets_its_own_goodput(monkeypatch, capsys):
    async def trial(url, shapes, seed):
        rate = len(shapes) / shapes[-1].arrival_s
        assert len(shapes) >= 40
        # The first request arrives at 0, so the last comes one interval short of a minute.
        assert shapes[-1].arrival_s > 55
        misses = len(shapes) // 10 + (rate >= float(url))
        return [make_timing(0, [9 if index < misses else 1]) for index in range(len(shapes))]

    monkeypatch.setattr(goodput, "run_trial", trial)
    limits = {BATON: 12, PEER: 3, OTHER_PEER: 1.5}
    searches = {
        replace(contender, url=str(limit)): RateSearch(2, step=2, repeats=3)
        for contender, limit in limits.items()
    }
    goodput.run_searches(searches, [RequestShape(5, 3)], min_requests=40, seed=0)
    goodput.print_results(searches)
    assert capsys.readouterr().out.splitlines()[-3:] == [
        "| Baton | 8.00 | 16.00 | 4.00 | 2.00 |",
        "| Peer `a` | 2.00 | 4.00 | 1.00 |  |",
        "| Peer `b` | 1.00 | 2.00 | 0.50 |  |",
    ]


def test_a_sample_has_the_mix_of_the_whole_trace_in_an_order_of_its_own():
    trace = [RequestShape(length, 1) for length in range(1000)]
    first, second = (
        [shape.input_tokens for shape in goodput.sample_trace(trace, 10, seed)] for seed in (0, 1)
    )
    assert sorted(first) == sorted(second) == list(range(50, 1000, 100))
    assert first != second


def test_the_hand_off_is_counted_in_typical_decode_steps():
    hand_off = compute_hand_off(make_timing(0, [4, 4.1, 4.12, 4.14, 4.5]))
    assert (hand_off.ttft_ms, hand_off.steps) == pytest.approx((4000, 5))


@dataclass
class ServerWithPools(MockServer):
    """A mock server with KV pools, each given as (total blocks, the most that it caches)."""

    pools: dict = field(default_factory=dict)

    def routes(self):
        return [*super().routes(), web.get("/v1/cluster", self._cluster)]

    async def _cluster(self, http):
        written = sum(len(body["prompt"]) for body in self.bodies) // 16
        workers = [
            {"name": name, "kv_blocks": {"total": total, "in_use": 0, "cached": min(written, most)}}
            for name, (total, most) in self.pools.items()
        ]
        return web.json_response({"workers": workers})


def test_filling_goes_on_until_every_pool_is_full_or_stops_growing():
    pools = {"small": (256, 256), "large": (768, 768), "keeps half": (512, 256)}
    with ServerWithPools(pools=pools).on_a_thread() as server:
        assert startup.fill_pools(server.url) == {"small": 1, "large": 1, "keeps half": 0.5}
    assert len(server.bodies) == 3 * len(startup.FILLING_LOAD)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "name a server"),
        (["--peer", "-b 8"], "needs --peer-command"),
        (["--peer", "x", "--peer-url", "u"], "cannot go"),
    ],
)
def test_candidates_that_cannot_be_started_are_refused(arguments, cause):
    with (
        pytest.raises(BenchmarkError, match=cause),
        start_contenders(build_comparison_parser("x", None).parse_args(arguments), 0),
    ):
        pass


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
    with running_server(shlex.join([sys.executable, "-c", SERVER_WITH_A_CHILD, "tidy"])) as server:
        assert len(server.processes()) == 2
        assert server.stop() == []


def test_a_process_left_behind_is_named_and_ended():
    with running_server(
        shlex.join([sys.executable, "-c", SERVER_WITH_A_CHILD, "careless"])
    ) as server:
        [child] = psutil.Process(server.process.pid).children()
        assert f"sleep ({child.pid})" in server.stop(timeout=0.5)
        assert server.process.returncode is not None
    assert not _alive_after_a_wait(child)


def _alive_after_a_wait(process):
    """Returns whether the process still runs. An orphan is a zombie until init reaps it."""
    psutil.wait_procs([process], timeout=2)
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def test_a_server_that_fails_to_start_shows_its_output():
    command = shlex.join([sys.executable, "-c", "raise SystemExit('no such ' + 'model')"])
    with (
        pytest.raises(BenchmarkError, match=r"(?s)exited with status 1.*no such model"),
        running_server(command),
    ):
        pass


def test_a_server_and_its_children_run_only_in_their_turn_and_still_stop_tidily():
    with running_server(shlex.join([sys.executable, "-c", SERVER_WITH_A_CHILD, "tidy"])) as server:
        contender = replace(PEER, server=server)

        def paused():
            return [process.status() == psutil.STATUS_STOPPED for process in server.processes()]

        for _ in range(2):
            with contender.turn():
                assert paused() == [False, False]
            wait_for(lambda: paused() == [True, True])
        assert server.stop() == []
