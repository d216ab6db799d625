"""`baton bench` as a user calls it, against a mock server."""

import json
import os
import signal
import subprocess
from unittest import mock

import pytest

from orchestrator.cli.bench.endpoint import ApiFeatures
from orchestrator.cli.bench.plot import build_figure
from orchestrator.cli.bench.report import BenchReport
from orchestrator.cli.bench.settings import BenchSettings
from orchestrator.cli.bench.timing import Failure, LatencyLimits, RequestTiming
from orchestrator.cli.bench.workload import RequestShape
from tests.support.clusters import wait_for
from tests.support.commands import baton_here
from tests.support.mock_openai import MockServer
from tests.support.processes import BATON, free_ports, spawn

pytestmark = pytest.mark.slow


NO_LIMITS = ["--ttft-ms", "1e9", "--gap-ms", "1e9"]


@pytest.fixture
def server():
    with MockServer().on_a_thread() as server:
        yield server


def bench(*arguments, api_key=""):
    with mock.patch.dict(os.environ, BATON_API_KEY=api_key):
        return baton_here("bench", *arguments)


def assert_one_message(result, status, cause):
    [message] = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (status, "")
    assert cause in message


def test_a_run_gives_progress_a_table_json_and_a_plot(server, tmp_path):
    server.faults = {2: 503}
    shape = ["--input-tokens", 20, "--output-tokens", 5, "--requests", 4, "--seed", 0]
    result = bench(server.url, *shape, *NO_LIMITS, "--json", "--plot", tmp_path / "run.png")

    assert result.returncode == 0
    for expected in (
        "4/4",
        "3 succeeded and 1 failed",
        "HTTP 503: request 2 is refused",
        "3 of 4 (75.0%)",
    ):
        assert expected in result.stderr
    report = json.loads(result.stdout)
    assert report["format_version"] == 1
    assert (report["server"]["model"], report["settings"]["seed"]) == ("mock", 0)
    assert (report["summary"]["input_tokens"], report["summary"]["output_tokens"]) == (60, 15)
    assert [request["within_limits"] for request in report["requests"]] == [True, True, False, True]
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_each_limit_is_applied(server):
    server.ttft_s = server.gap_s = 0.05
    for flag in ("--ttft-ms", "--gap-ms"):
        result = bench(server.url, "--requests", 1, "--output-tokens", 8, *NO_LIMITS, flag, 1e-9)
        assert "0 of 1 (0.0%)" in result.stdout


def test_runs_have_new_prompts_unless_they_name_a_seed(server):
    for flags in ([], [], ["--seed", 5], ["--seed", 5]):
        bench(server.url, "--requests", 1, *flags)
    first, second, third, fourth = (body["prompt"] for body in server.bodies)
    assert first != second != third == fourth


@pytest.mark.parametrize(
    ("pace", "last_sent_after_s"), [([], 0.3), (["--rate", 1], 0.3), (["--concurrency", 1], 0)]
)
def test_a_trace_gives_the_lengths_and_the_shared_prefixes(
    server, tmp_path, pace, last_sent_after_s
):
    rows = [(0, 1024, 64, [1, 2]), (600, 640, 96, [1, 3]), (700, 32, 32, [4])]
    keys = ("timestamp", "input_length", "output_length", "hash_ids")
    trace = tmp_path / "trace.jsonl"
    trace.write_text("\n".join(json.dumps(dict(zip(keys, row, strict=True))) for row in rows))
    result = bench(
        server.url, "--trace", trace, "--shrink", 32, "--requests", 2, "--seed", 1, "--json", *pace
    )

    lengths = [(len(body["prompt"]), body["max_tokens"]) for body in server.bodies]
    assert lengths == [(32, 2), (20, 3)]
    assert server.bodies[0]["prompt"][:16] == server.bodies[1]["prompt"][:16]
    assert "30.8% of input tokens could be reused" in result.stderr
    assert json.loads(result.stdout)["requests"][1]["sent_s"] > last_sent_after_s
    assert_one_message(bench(server.url, "--trace", trace, "--requests", 4), 2, "holds only 3")


def test_a_plainer_server_is_measured_and_the_report_says_how(server):
    server.takes_token_ids = server.takes_extensions = False
    server.wrong_usage = {"completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 10}}
    result = bench(server.url, "--requests", 1, "--input-tokens", 12)
    assert len(server.bodies[0]["prompt"].split()) == 12
    for note in (
        "refuses token IDs",
        "refuses ignore_eos",
        "1 of the answers had fewer",
        "10 input tokens cached",
    ):
        assert note in result.stdout


def test_the_api_key_comes_from_the_flag_or_the_environment_and_is_not_reported(server):
    server.api_key = "sesame"
    assert_one_message(bench(server.url), 2, "--api-key")
    assert bench(server.url, "--requests", 1, api_key="sesame").returncode == 0
    result = bench(server.url, "--requests", 1, "--api-key", "sesame", "--json", api_key="another")
    assert result.returncode == 0
    assert "sesame" not in result.stdout + result.stderr


def test_one_of_several_models_must_be_named(server):
    server.models = ("small", "large")
    assert_one_message(bench(server.url), 2, "--model: small, large")
    assert_one_message(bench(server.url, "--model", "huge"), 2, "no model huge")
    assert bench(server.url, "--model", "large", "--requests", 1).returncode == 0
    assert server.bodies[0]["model"] == "large"


@pytest.mark.parametrize(("status", "exit_status"), [(400, 2), (503, 1)])
def test_a_run_with_no_success_fails(server, tmp_path, status, exit_status):
    server.faults = {0: status}
    result = bench(server.url, "--requests", 1, "--plot", tmp_path / "run.svg")
    assert result.returncode == exit_status
    last_line = result.stderr.splitlines()[-1]
    assert last_line == f"baton: every request failed: HTTP {status}: request 0 is refused"


def test_a_server_that_is_not_there_is_named():
    address = f"127.0.0.1:{free_ports(1)[0]}"
    assert_one_message(bench(address), 1, address)


def test_ctrl_c_reports_what_was_sent(server):
    server.faults = {2: "hang"}
    with spawn([*BATON, "bench", server.url, "--json"], stdout=subprocess.PIPE) as process:
        wait_for(lambda: len(server.bodies) == 3)
        process.send_signal(signal.SIGINT)
        summary = json.load(process.stdout)["summary"]
        assert process.wait() == 130
    assert (summary["sent"], summary["succeeded"]) == (3, 2)
    assert summary["failures"][0]["kind"] == "interrupted"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--rate", "2", "--concurrency", "2"], "not allowed with"),
        (["--rate", "nan"], "above 0, not 'nan'"),
        (["--requests", "0"], "above 0, not '0'"),
        (["--concurrency", "8", "--requests", "4"], "needs as many requests"),
        (["--shrink", "4"], "needs --trace"),
        (["--trace", "missing.csv"], "cannot read missing.csv"),
        (["--trace", "missing.csv", "--input-tokens", "5"], "leave out --input-tokens"),
        (["--plot", "run.txt"], ".png"),
        (["--plot", "no/such/run.png"], "no/such is not a folder"),
    ],
)
def test_a_wrong_call_exits_2_before_anything_is_sent(server, arguments, cause):
    assert_one_message(bench(server.url, *arguments), 2, cause)
    assert server.bodies == []


def test_the_plot_shows_good_slow_and_failed_requests_where_they_belong():
    shape = RequestShape(5, 2)
    timings = [
        RequestTiming(shape, 10, 10.75, [10.5, 10.75], output_tokens=2, failure=None),
        RequestTiming(shape, 11, 13.25, [13, 13.25], output_tokens=2, failure=None),
        RequestTiming(shape, 12, 12, failure=Failure("HTTP 429", "full")),
    ]
    settings = BenchSettings(
        trace=None,
        shrink=None,
        input_tokens=5,
        output_tokens=2,
        requests=3,
        concurrency=None,
        rate=1,
        seed=0,
    )
    report = BenchReport(
        url="",
        model="mock",
        features=ApiFeatures(token_ids=True, ignore_eos=True),
        settings=settings,
        limits=LatencyLimits(ttft_ms=1000, gap_ms=300),
        timings=timings,
        max_send_delay_s=0,
    )
    ttft_axes = build_figure(report).axes[0]
    good, slow, failed = (points.get_offsets().tolist() for points in ttft_axes.collections)
    assert (good, slow, [sent_s for sent_s, _ in failed]) == ([[0, 500]], [[1, 2000]], [2])
