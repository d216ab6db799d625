"""Metrics, stats, timings, KV events and traces, as an operator's tools read them."""

import asyncio
import json
import re
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from pathlib import Path
from string import Template

import grpc
import openai
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from baton import AsyncClient, InvalidRequestError, KvEventKind, Retention, RetentionRange, protobuf
from baton.v1.baton_pb2_grpc import BatonStub
from orchestrator.monitoring.traces import Tracer
from tests.support.clusters import greedy, wait_for, wait_until_clean, workers_of
from tests.support.paths import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]

PROMTOOL = shutil.which("promtool") or shutil.which("promtool", path=Path(sys.executable).parent)
PROMPT = list(range(1, 41))
GRAFANA = json.loads((ROOT / "cluster_configs/grafana/baton.json").read_text())
TARGETS = [target for panel in GRAFANA["panels"] for target in panel["targets"]]


def get(cluster, path):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        cluster.http_url + path
    ) as reply:
        return reply.read()


def metrics(cluster):
    """Returns each metric's value, by its name and worker."""
    samples = [
        each
        for family in text_string_to_metric_families(get(cluster, "/metrics").decode())
        for each in family.samples
    ]
    return {
        (each.name.removeprefix("baton_"), each.labels.get("worker")): each.value
        for each in samples
    }


def complete(api, salt, stream=False, **fields):
    fields = {"ignore_eos": True, "cache_salt": salt} | fields
    return api.completions.create(
        model="tiny", prompt=PROMPT, max_tokens=5, stream=stream, extra_body=fields
    )


def test_metrics_and_stats_agree_with_what_the_client_saw(cluster, client):
    wait_until_clean(client)
    before = metrics(cluster)
    usages = [
        list(client.generate(greedy(PROMPT, 5, cache_salt="metrics")))[-1].result.usage
        for _ in range(2)
    ]
    wait_until_clean(client)
    expected = {
        ("prompt_tokens_total", None): 80,
        ("prompt_tokens_cached_total", None): 32,
        ("generation_tokens_total", None): 10,
        ("time_to_first_token_seconds_count", None): 2,
        ("inter_token_latency_seconds_count", None): 8,
        ("kv_transfer_seconds_count", None): 2,
        ("kv_transfer_bytes_total", None): sum(usage.kv_bytes_moved for usage in usages),
        ("prefix_cache_queries_total", "context-0"): 80,
        ("prefix_cache_hits_total", "context-0"): 32,
        ("iteration_tokens_sum", "context-0"): 48,
        ("iteration_batch_size_count", "generation-0"): 8,
    }
    after = metrics(cluster)
    assert {key: after[key] - before[key] for key in expected} == expected
    assert after["host_memory_bytes", "context-0"] > 10e6

    stats = client.stats(iterations=2)
    over_http = json.loads(get(cluster, "/v1/stats?iterations=2"))
    shown = [
        (each["worker"], each["context_tokens"], each["batch_tokens"], each["new_requests"])
        for each in stats["iterations"]
    ]
    assert shown == [
        ("context-0", 40, 40, 1),
        ("context-0", 8, 8, 1),
        *[("generation-0", 0, 1, 0)] * 2,
    ]
    assert [
        each | {"time": pytest.approx(each["time"], abs=0.1)} for each in stats["iterations"]
    ] == over_http["iterations"]


@pytest.mark.skipif(not PROMTOOL, reason="promtool is not installed")
def test_promtool_finds_nothing_wrong(cluster, api):
    complete(api, "promtool")
    checked = subprocess.run(
        [PROMTOOL, "check", "metrics"], input=get(cluster, "/metrics"), capture_output=True
    )
    assert (checked.returncode, checked.stderr) == (0, b"")


def test_grafana_asks_only_for_metrics_and_labels_that_there_are(cluster):
    families = text_string_to_metric_families(get(cluster, "/metrics").decode())
    labels_of = {
        sample.name: set(sample.labels) for family in families for sample in family.samples
    }
    [model_query] = [
        each["query"] for each in GRAFANA["templating"]["list"] if each["type"] == "query"
    ]
    name, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", model_query).groups()
    assert label in labels_of[name]
    for target in [each for each in TARGETS if each["legendFormat"] != "limit"]:
        query = target["expr"]
        names = re.findall(r"([\w:]+)\{", query)
        assert names == re.findall(r"baton_\w+", query) != []
        used = re.findall(r"(\w+)=", query) + re.findall(r"\{\{(\w+)", target["legendFormat"])
        used += [
            label for group in re.findall(r"by \((.*?)\)", query) for label in group.split(", ")
        ]
        for name in names:
            assert set(used) <= labels_of[name], query


@pytest.mark.skipif(not PROMTOOL, reason="promtool is not installed")
def test_grafanas_queries_parse(tmp_path):
    values = {each["name"]: "1" for each in GRAFANA["templating"]["list"]} | {
        "__rate_interval": "1m"
    }
    rules = [
        {"record": "query", "expr": Template(target["expr"]).substitute(values)}
        for target in TARGETS
    ]
    (file := tmp_path / "rules.json").write_text(
        json.dumps({"groups": [{"name": "grafana", "rules": rules}]})
    )
    checked = subprocess.run(
        [PROMTOOL, "check", "rules", "--lint=none", file], capture_output=True, text=True
    )
    assert f"SUCCESS: {len(TARGETS)} rules found" in checked.stdout, checked.stderr


def test_a_request_between_its_phases_shows_in_the_stats(client):
    [global_id] = client.enqueue_context([greedy(PROMPT)])
    client.await_context_responses()
    [shown] = [each for each in client.stats(0)["requests"] if each["global_id"] == global_id]
    assert (shown["stage"], shown["prefill_position"], shown["transfer_ms"]) == (
        "between_phases",
        40,
        None,
    )
    client.cancel(global_id)


@pytest.mark.parametrize("asked", ["-1", "1001", "many"])
def test_a_wrong_number_of_iterations_is_refused(cluster, asked):
    with pytest.raises(urllib.error.HTTPError, match="400") as refusal:
        get(cluster, f"/v1/stats?iterations={asked}")
    assert b"iterations must be" in refusal.value.read()


def test_timings_come_over_http_only_on_demand(api):
    assert "timings" not in complete(api, "timings").model_extra
    for reply in (
        complete(api, "timings", return_timings=True),
        list(complete(api, "timings", stream=True, return_timings=True))[-1],
    ):
        [timings] = reply.timings
        assert (timings["reused_blocks"], timings["missed_blocks"]) == (2, 1)
        assert 0 < timings["first_token_ms"] < timings["last_token_ms"]
        assert timings["arrival_time"] == pytest.approx(reply.created, abs=60)


@pytest.mark.parametrize(
    ("retention", "message"),
    [
        (
            {"ranges": [{"start": 8, "priority": 1}, {"end": 9}]},
            r"ranges\[1\] and retention.ranges\[0\] overlap at token 8",
        ),
        ({"ranges": [{"end": None, "priority": None}, {"start": 900}]}, "overlap"),
        ({"ranges": [{"priority": 101}]}, r"ranges\[0\].priority must be from 0 to 100"),
        ({"ranges": [{"start": 4, "end": 4}]}, r"ranges\[0\].end"),
        ({"ranges": [{"duration_ms": 0}]}, r"ranges\[0\].duration_ms"),
        ({"ranges": [{"priorty": 80}]}, "'priorty' is not one of start, end, priority"),
        ({"generated_priority": -1}, "generated_priority must be from 0 to 100"),
        ({"generated_duration_ms": 5}, "needs generated_priority"),
    ],
)
def test_a_wrong_retention_is_refused_by_name(api, retention, message):
    with pytest.raises(openai.BadRequestError, match=f"retention.*{message}"):
        complete(api, "", retention=retention)


def test_kv_events_list_the_cache_and_then_follow_it(cluster, client):
    wait_until_clean(client)
    with closing(client.kv_events("context-0", timeout=30)) as events:
        created = next(events)
        blocks = workers_of(client)["context-0"]["kv_blocks"]
        assert (created.kind, created.tokens_per_block, created.num_blocks) == (
            KvEventKind.CREATED,
            16,
            blocks["total"],
        )
        num_listed = 0
        while num_listed < blocks["cached"]:
            num_listed += len(next(events).block_hashes)
        retention = Retention(ranges=[RetentionRange(end=16, priority=90, duration_ms=1)])
        for each in (None, retention):
            client.run([greedy(PROMPT, 1, cache_salt="events", retention=each)])
        stored, raised, expired = islice(
            (each for each in events if each.kind is not KvEventKind.REMOVED), 3
        )
    assert (stored.kind, len(stored.block_hashes)) == (KvEventKind.STORED, 2)
    updates = [(each.kind, each.block_hashes, each.priority) for each in (raised, expired)]
    assert updates == [
        (KvEventKind.UPDATED, stored.block_hashes[:1], priority) for priority in (90, 35)
    ]
    wait_for(lambda: not cluster._service.monitor._readers)


def test_the_async_client_reads_them_too(cluster):
    async def read():
        async with AsyncClient(cluster.grpc_address) as client:
            assert (await client.stats(0))["iterations"] == []
            assert (await anext(client.kv_events())).worker == "context-0"
            with pytest.raises(InvalidRequestError, match="no worker 'nobody'"):
                await anext(client.kv_events("nobody"))

    asyncio.run(read())


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        self.spans += [
            span
            for each in request.resource_spans
            for scope in each.scope_spans
            for span in scope.spans
        ]
        return trace_service_pb2.ExportTraceServiceResponse()


def test_each_phase_is_a_span_in_the_callers_trace(cluster, api, monkeypatch):
    collector = Collector()
    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    tracer = Tracer(f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}", "tiny")
    server.start()
    monkeypatch.setattr(cluster._service._dispatcher.observer, "trace", tracer.trace)
    header = "00-{}-00f067aa0ba902b7-01".format
    reply = complete(api.with_options(default_headers={"traceparent": header("a" * 32)}), "traced")
    with grpc.insecure_channel(cluster.grpc_address) as channel:
        call = protobuf.request_to_proto(greedy(PROMPT, 1))
        [response] = BatonStub(channel).Generate(call, metadata=[("traceparent", header("b" * 32))])
    tracer.close()
    server.stop(None)
    for letter, global_id, phases in (
        ("a", int(reply.id.removeprefix("cmpl-")), ["queue", "prefill", "transfer", "decode"]),
        ("b", response.global_id, ["queue", "prefill"]),
    ):
        *children, root = [span for span in collector.spans if span.trace_id.hex() == letter * 32]
        assert (root.parent_span_id.hex(), [span.name for span in children]) == (
            "00f067aa0ba902b7",
            phases,
        )
        for span in children:
            assert (span.parent_span_id, span.attributes[0].value.int_value) == (
                root.span_id,
                global_id,
            )
            assert (
                root.start_time_unix_nano
                <= span.start_time_unix_nano
                < span.end_time_unix_nano
                <= root.end_time_unix_nano
            )
