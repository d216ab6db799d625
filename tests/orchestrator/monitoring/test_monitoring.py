"""Timelines, stats, the log and the KV event buffers, against a scripted clock."""

import asyncio
import logging
from contextlib import ExitStack

import pytest
from prometheus_client.parser import text_string_to_metric_families

from baton import (
    FinishReason,
    InvalidRequestError,
    KvEventKind,
    OverloadedError,
    Timings,
    load_config,
)
from baton.messages import (
    Admitted,
    BlockCounts,
    BlocksAdded,
    Grant,
    KvChange,
    KvReceived,
    PoolingParams,
    Preempted,
    PrefillProgress,
    RequestCounts,
    RequestKey,
    Token,
    TokenizedRequest,
    WorkerReport,
    WorkerStats,
)
from orchestrator.monitoring.monitor import MAX_KV_READERS, Monitor
from tests.support.dispatching import ScriptedCluster, requests
from tests.support.pipeline import new_request

KEY = RequestKey(1, 0)


class MonitoredCluster(ScriptedCluster):
    def __init__(self, **settings):
        super().__init__(settings)
        self.monitor = Monitor(load_config(settings), self, model_name='a "model"\n')

    def request_stats(self):
        [request] = asyncio.run(self.monitor.stats(None))["requests"]
        return (
            request["stage"],
            request["prefill_position"],
            request["paused"],
            request["transfer_ms"],
        )

    def series(self, name):
        families = text_string_to_metric_families(asyncio.run(self.monitor.metrics()).decode())
        return [sample for family in families for sample in family.samples if sample.name == name]

    def metric(self, name, **labels):
        """Returns the value of the only series that has these labels."""
        [sample] = [
            sample for sample in self.series(name) if labels.items() <= sample.labels.items()
        ]
        assert sample.labels["model_name"] == 'a "model"\n'
        return sample.value

    def store(self, number):
        stats = WorkerStats(num_kv_changes=self.workers["context-0"].stats.num_kv_changes + 1)
        self.on_report(
            "context-0", WorkerReport([], stats, [KvChange(KvEventKind.STORED, [bytes([number])])])
        )


def test_a_requests_progress_shows_in_its_stats_its_timings_and_the_metrics():
    cluster = MonitoredCluster()
    cluster.submit(requests(1, prompt=range(10), max_tokens=3, return_timings=True))
    history = [cluster.request_stats()]
    for worker, event in [
        ("context-0", Admitted(KEY, waited_s=1, num_tokens=10, cached_tokens=2, num_new_blocks=8)),
        ("context-0", PrefillProgress(KEY, 6)),
        ("context-0", 0),
        (
            "generation-0",
            Admitted(KEY, waited_s=0, num_tokens=11, cached_tokens=0, num_new_blocks=11),
        ),
        ("generation-0", Grant("generation-0", "context-0", KEY, 0, 0, accepted=True)),
        ("generation-0", KvReceived(KEY, kv_bytes=77)),
        ("generation-0", 1),
        ("generation-0", Preempted(KEY)),
        (
            "generation-0",
            Admitted(KEY, waited_s=0, num_tokens=12, cached_tokens=11, num_new_blocks=1),
        ),
        ("generation-0", BlocksAdded(KEY, 1)),
    ]:
        cluster.wait(1)
        if isinstance(event, int):
            cluster.token(worker, event)
        else:
            cluster.report(worker, event)
        history.append(cluster.request_stats())
    assert list(dict.fromkeys(history)) == [
        ("queued", 0, False, None),
        ("context", 2, False, None),
        ("context", 6, False, None),
        ("transfer", 10, False, None),
        ("generation", 10, False, 1000),
        ("context", 0, True, 1000),
    ]
    cluster.cancel(1, None)
    assert cluster.take_decisions().responses[-1].result.timings == Timings(
        arrival_time=0,
        first_scheduled_ms=1000,
        first_token_ms=3000,
        transfer_start_ms=5000,
        transfer_end_ms=6000,
        last_token_ms=7000,
        allocated_blocks=21,
        missed_blocks=10,
    )
    sums = {
        "time_to_first_token": 3,
        "inter_token_latency": 4,
        "e2e_request_latency": 10,
        "kv_transfer": 1,
    }
    sums |= {"request_queue_time": 1, "request_prefill_time": 2, "request_decode_time": 4}
    assert {name: cluster.metric(f"baton_{name}_seconds_sum") for name in sums} == sums
    assert [
        cluster.metric("baton_time_to_first_token_seconds_bucket", le=le) for le in ("2.5", "4.0")
    ] == [0, 1]
    assert cluster.metric("baton_prefix_cache_hits_total", worker="context-0") == 2
    assert cluster.metric("baton_prefix_cache_hits_total", worker="generation-0") == 0
    assert cluster.metric("baton_num_preemptions_total", worker="generation-0") == 1
    assert cluster.metric("baton_request_success_total", finished_reason="abort") == 1
    assert cluster.metric("baton_kv_transfer_bytes_total") == 77


def test_refusals_and_failovers_are_counted_and_the_log_names_the_request(caplog):
    caplog.set_level(logging.INFO, "baton")
    cluster = MonitoredCluster(
        max_queue_size=1, max_request_tries=2, metrics_prefix="vllm:", log_requests=True
    )
    cluster.submit(requests(1))
    with pytest.raises(OverloadedError):
        cluster.submit(requests(1))
    for _ in range(2):
        cluster.acknowledge()
        cluster.on_worker_lost(cluster.req_states()[0].context.name, "100% killed")
    assert cluster.metric("vllm:failovers_total", cause="worker_lost") == 1
    assert [
        cluster.metric("vllm:requests_dropped_total", reason=reason)
        for reason in ("overloaded", "error")
    ] == [1, 1]
    assert [(record.global_id, record.getMessage()[:31]) for record in caplog.records] == [
        (1, "Request 1 starts again: context"),
        (1, "Request 1 failed: given up afte"),
        (1, "Request 1 ended as error after "),
    ]


def gateway_view(cluster):
    names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    return tuple(cluster.metric(f"vllm:{name}") for name in names)


def test_a_gateway_gets_one_series_of_each_of_vllms_gauges():
    sides = {"context_servers": {"num_instances": 1}, "generation_servers": {"num_instances": 2}}
    cluster = MonitoredCluster(metrics_prefix="vllm:", lora_config={"max_loras": 2}, **sides)
    cluster.submit(requests(1, adapter="sql") + requests(1) + requests(2, adapter="poems"))
    for global_id in (1, 2):
        cluster.report(
            "context-0",
            Admitted(RequestKey(global_id, 0), 0, num_tokens=2, cached_tokens=0, num_new_blocks=1),
        )
    cluster.token("context-0", 0, global_id=2)  # it now waits for its generation worker's blocks
    for name, blocks, counts in [
        (
            "context-0",
            BlockCounts(total=100, in_use=10),
            RequestCounts(queued=2, context=1, transfer=1),
        ),
        ("generation-0", BlockCounts(total=100, in_use=90), RequestCounts(queued=1)),
        ("generation-1", BlockCounts(total=300, in_use=30), RequestCounts(queued=1)),
    ]:
        cluster.on_report(name, WorkerReport([], WorkerStats(kv_blocks=blocks, requests=counts)))
    assert gateway_view(cluster) == (1, 3, 120 / 400)
    assert cluster.metric("vllm:cache_config_info", block_size="1", num_gpu_blocks="100") == 1
    adapters = {"max_lora": "2", "running_lora_adapters": "sql", "waiting_lora_adapters": "poems"}
    assert cluster.metric("vllm:lora_requests_info", **adapters) > 1e9
    assert [sample.value for sample in cluster.series("vllm:worker_num_requests_running")] == [
        1,
        0,
        0,
    ]
    assert [sample.value for sample in cluster.series("vllm:worker_num_requests_waiting")] == [
        2,
        1,
        1,
    ]
    assert [sample.value for sample in cluster.series("vllm:worker_kv_cache_usage_perc")] == [
        0.1,
        0.9,
        0.1,
    ]

    for name in list(cluster.workers):
        cluster.on_worker_lost(name, "killed")
    assert gateway_view(cluster) == (0, 4, 1)


def test_no_worker_is_ready_while_the_cluster_drains():
    cluster = MonitoredCluster()
    assert cluster.metric("baton_worker_ready", worker="context-0") == 1
    cluster.drain_all()
    assert {sample.value for sample in cluster.series("baton_worker_ready")} == {0}


def test_a_request_that_never_leaves_the_queue_counts_in_the_queue_time():
    cluster = MonitoredCluster()
    cluster.submit(requests(1, allotted_time_ms=9000))
    cluster.wait(9)
    assert cluster.metric("baton_request_queue_time_seconds_sum") == 9


def test_an_embedding_generates_no_token_and_is_not_cut_short():
    cluster = MonitoredCluster()
    cluster.submit([new_request(TokenizedRequest([1, 2, 3], 1, pooling=PoolingParams("mean")))])
    cluster.report("context-0", Token(KEY, 0, 0, 0, FinishReason.LENGTH))
    assert [cluster.metric(f"baton_{name}_tokens_total") for name in ("prompt", "generation")] == [
        3,
        0,
    ]
    assert cluster.metric("baton_request_success_total", finished_reason="stop") == 1


def test_the_stats_show_a_cached_prompt_decoding_and_not_in_transfer():
    cluster = MonitoredCluster()
    cluster.submit(requests(1))
    cluster.report(
        "context-0", Admitted(KEY, waited_s=0, num_tokens=2, cached_tokens=0, num_new_blocks=1)
    )
    cluster.token("context-0", 0)
    cluster.report(
        "generation-0", Admitted(KEY, waited_s=0, num_tokens=3, cached_tokens=2, num_new_blocks=1)
    )
    assert cluster.request_stats() == ("generation", 2, False, None)


def test_a_slow_reader_is_told_what_it_missed_and_then_gets_all_that_is_there():
    async def read():
        cluster = MonitoredCluster(kv_cache_config={"event_buffer_max_size": 3})
        cluster.store(0)
        with (
            cluster.monitor.kv_events("context-0") as slow,
            cluster.monitor.kv_events("context-0") as quick,
        ):
            received = {reader: [await reader.next() for _ in range(2)] for reader in (slow, quick)}
            for number in range(1, 6):
                cluster.store(number)
                received[quick].append(await quick.next())
            received[slow] += [await slow.next() for _ in range(3)]
        assert cluster.workers["context-0"].load_estimate.prefix_index.listeners == []
        return [
            [(event.kind, event.num_missed, list(b"".join(event.block_hashes))) for event in events]
            for events in received.values()
        ]

    slow, quick = asyncio.run(read())
    assert quick == [("created", 0, []), *(("stored", 0, [number]) for number in range(6))]
    assert slow == [
        *quick[:2],
        ("missed", 5, []),
        ("created", 0, []),
        ("stored", 0, list(range(6))),
    ]


def test_readers_are_limited_and_what_is_off_says_so():
    monitor = MonitoredCluster(
        context_servers={"kv_cache_config": {"event_buffer_max_size": 0}}, enable_metrics=False
    ).monitor
    assert asyncio.run(monitor.metrics()) is None
    with (
        pytest.raises(InvalidRequestError, match="event_buffer_max_size"),
        monitor.kv_events("context-0"),
    ):
        pass
    with ExitStack() as readers:
        for _ in range(MAX_KV_READERS):
            readers.enter_context(monitor.kv_events(None))
        with pytest.raises(OverloadedError):
            readers.enter_context(monitor.kv_events(None))
    with monitor.kv_events(None):
        pass
