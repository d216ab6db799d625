"""The load generator and its statistics, against a mock server on a simulated clock."""

import json
from dataclasses import astuple

import numpy as np
import pytest

from baton import ConfigError
from orchestrator.cli.bench.endpoint import connect, parse_api_url
from orchestrator.cli.bench.load_generator import LoadGenerator
from orchestrator.cli.bench.stream import CompletionStreamReader
from orchestrator.cli.bench.summary import LatencyStats, summarize
from orchestrator.cli.bench.timing import LatencyLimits, RequestTiming
from orchestrator.cli.bench.workload import RandomPrompts, RequestShape, with_poisson_arrivals
from tests.support.mock_openai import MockServer, simulate

LIMITS = LatencyLimits(ttft_ms=1000, gap_ms=100)


def send(server, shapes, streams=None, **options):
    async def run():
        async with server.serving(), connect(server.url) as endpoint:
            sender = LoadGenerator(endpoint, RandomPrompts(seed=1))
            if streams:
                await sender.send_concurrently(shapes, streams)
            else:
                await sender.send_on_schedule(shapes, **options)
            return sender.timings

    return simulate(run())


def sending_times(timings):
    return [timing.sent_at - timings[0].sent_at for timing in timings]


def test_the_figures_are_those_of_the_servers_timings():
    server = MockServer(ttft_s=0.5, gap_s=0.05)
    summary = summarize(send(server, [RequestShape(30, 11)] * 6, streams=2), LIMITS)

    assert server.max_open == 2
    assert summary.duration_s == pytest.approx(3)
    assert astuple(summary.ttft_ms) == pytest.approx([500] * 6)
    assert astuple(summary.gap_ms) == pytest.approx([50] * 6)
    assert astuple(summary.latency_ms) == pytest.approx([1000] * 6)
    assert (summary.input_tokens_per_s, summary.output_tokens_per_s) == pytest.approx((60, 22))
    assert (summary.requests_per_s, summary.goodput_per_s) == pytest.approx((2, 2))
    assert summary.goodput_share == pytest.approx(1)


def test_failures_count_against_goodput_and_are_left_out_of_the_times():
    server = MockServer(ttft_s=0.5, gap_s=0.05, faults={1: 429, 2: "drop", 3: 429})
    summary = summarize(send(server, [RequestShape(30, 11)] * 5, streams=1), LIMITS)

    assert (summary.sent, summary.succeeded, summary.output_tokens) == (5, 2, 22)
    assert (summary.goodput_share, summary.goodput_per_s) == pytest.approx((0.4, 2 / 2.5))
    assert summary.latency_ms.mean == pytest.approx(1000)
    counts = [(failure.kind, failure.count) for failure in summary.failures]
    assert counts == [("HTTP 429", 2), ("connection failed", 1)]
    assert summary.failures[0].first_message == "request 1 is refused"


def test_a_silent_server_fails_the_request_instead_of_hanging_the_run():
    timings = send(MockServer(faults={0: "hang"}), [RequestShape(5, 3)] * 2, streams=1)
    assert [timing.failure and timing.failure.kind for timing in timings] == ["timeout", None]


def test_arrivals_do_not_wait_for_responses():
    arrivals = [0, 0.25, 0.5, 7]
    server = MockServer(ttft_s=2)
    timings = send(server, [RequestShape(5, 1, arrival) for arrival in arrivals])
    assert sending_times(timings) == pytest.approx(arrivals)
    assert server.max_open == 3


def test_more_requests_are_open_than_a_default_connection_pool_holds():
    server = MockServer(ttft_s=1)
    send(server, [RequestShape(5, 1, index / 1000) for index in range(120)])
    assert server.max_open == 120


def test_skipping_idle_time_keeps_every_overlap():
    shapes = [RequestShape(5, 1, arrival) for arrival in (0, 1.5, 60, 60.5, 100)]
    timings = send(MockServer(ttft_s=2), shapes, skip_idle=True)
    assert sending_times(timings) == pytest.approx([0, 1.5, 3.5, 4, 6])


def test_poisson_arrivals_have_the_rate_and_the_spread_of_an_exponential():
    shapes = [RequestShape(5, 1)] * 5000
    arrivals = [shape.arrival_s for shape in with_poisson_arrivals(shapes, rate=4, seed=3)]
    intervals = np.diff(arrivals)
    assert intervals.mean() == pytest.approx(0.25, rel=0.005)
    assert np.median(intervals) == pytest.approx(0.25 * np.log(2), rel=0.06)
    assert with_poisson_arrivals(shapes, 4, seed=3) == with_poisson_arrivals(shapes, 4, seed=3)
    assert with_poisson_arrivals(shapes, 4, seed=3) != with_poisson_arrivals(shapes, 4, seed=4)


def completed(ttft_s, gaps_s):
    times = np.cumsum([ttft_s, *gaps_s]).tolist()
    return RequestTiming(
        RequestShape(5, len(times)), 0, times[-1], times, output_tokens=len(times), failure=None
    )


@pytest.mark.parametrize(
    ("ttft_s", "gaps_s", "is_within"),
    [
        (1.0, [], True),
        (1.01, [0.01], False),
        (0.1, [0.01] * 96 + [5] * 4, True),
        (0.1, [0.01] * 94 + [0.2] * 6, False),
    ],
)
def test_goodput_holds_a_request_to_its_first_token_and_its_p95_gap(ttft_s, gaps_s, is_within):
    summary = summarize([completed(ttft_s, gaps_s)], LIMITS)
    assert (summary.succeeded, summary.within_limits) == (1, is_within)


def test_percentiles_are_over_the_gaps_of_all_requests():
    gaps = np.arange(1, 102) / 1000
    summary = summarize([completed(1, gaps[:10]), completed(2, gaps[10:])], LIMITS)
    expected = LatencyStats(mean=51, p50=51, p90=91, p95=96, p99=100, max=101)
    assert astuple(summary.gap_ms) == pytest.approx(astuple(expected))


def chunk(text, finish_reason=None, tokens=None):
    usage = None if tokens is None else {"prompt_tokens": 9, "completion_tokens": tokens}
    data = json.dumps({"choices": [{"text": text, "finish_reason": finish_reason}], "usage": usage})
    return f"data: {data}\n\n".encode()


def read(*reads):
    """Feeds the reads to a stream reader. Read N arrives at N seconds."""
    timing = RequestTiming(RequestShape(9, 3), sent_at=0, ended_at=0)
    reader = CompletionStreamReader(timing)
    for second, data in enumerate(reads, 1):
        reader.feed(data, second)
    timing.failure = reader.finish(len(reads))
    return timing


@pytest.mark.parametrize(
    ("reads", "times", "tokens"),
    [
        pytest.param(
            [chunk("a"), chunk("b"), chunk("", "length", 2)],
            [1, 2],
            2,
            id="closing chunk with usage",
        ),
        pytest.param(
            [chunk(""), chunk("a"), chunk(""), chunk("", "stop")],
            [2, 3],
            2,
            id="opening and closing chunks",
        ),
        pytest.param(
            [chunk("", None, 1), chunk("", "length", 2)],
            [1, 2],
            2,
            id="counted tokens without text",
        ),
        pytest.param(
            [chunk("", None, 0), chunk("abc", "length", 3)], [2], 3, id="three tokens in a chunk"
        ),
        pytest.param(
            [chunk("a")[:9], chunk("a")[9:] + chunk("b", "stop")],
            [2, 2],
            2,
            id="cut and joined reads",
        ),
        pytest.param(
            [b'data:{"choices":[{"text":"\xe2"}]}\r\n\r\n', b"data:[DONE]"],
            [1],
            1,
            id="CRLF, broken UTF-8",
        ),
    ],
)
def test_only_chunks_that_bring_tokens_are_timed(reads, times, tokens):
    timing = read(*reads)
    assert (timing.token_times, timing.output_tokens, timing.failure) == (times, tokens, None)


@pytest.mark.parametrize(
    ("reads", "failure"),
    [
        ([chunk("a")], "cut off"),
        (
            [chunk("a"), b'data: {"error": {"message": "a worker\\ndied"}}\n\ndata: [DONE]\n\n'],
            "stream: a worker died",
        ),
        ([chunk("a"), b"data: {oops\n\n", chunk("b", "stop")], "bad chunk"),
        ([b'{"choices": [{"text": "not streamed"}]}'], "no tokens"),
    ],
)
def test_a_stream_that_is_no_whole_completion_fails(reads, failure):
    assert failure in str(read(*reads).failure)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("host:8000", "http://host:8000/v1"),
        ("http://[::1]:80/v1/", "http://[::1]:80/v1"),
        ("https://host/v1/chat/completions", "https://host/v1"),
        ("https://host/team/v2/completions", "https://host/team/v2"),
    ],
)
def test_a_url_may_be_written_in_the_usual_ways(given, expected):
    assert parse_api_url(given) == expected


@pytest.mark.parametrize(
    "url", ["", "ftp://host", "http://host:port", "http://[::1", "http://me:secret@host"]
)
def test_a_wrong_url_is_refused(url):
    with pytest.raises(ConfigError):
        parse_api_url(url)
