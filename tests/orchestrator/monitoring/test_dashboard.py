"""The dashboard's snapshots, against a scripted clock."""

import random
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton import FinishReason, RequestType
from baton.config import Role
from baton.messages import (
    Admitted,
    Grant,
    IterationStats,
    KvReceived,
    Preempted,
    RequestCounts,
    RequestKey,
    Token,
    WorkerReport,
    WorkerStats,
)
from orchestrator.dispatch.routing.worker_record import WorkerRecord, WorkerState
from orchestrator.dispatch.timeline import Arrival
from orchestrator.monitoring.dashboard.bottleneck import find_bottleneck
from orchestrator.monitoring.dashboard.snapshot import MAX_TIMELINE_ROWS, WINDOW_S
from orchestrator.monitoring.demand import Demand
from orchestrator.monitoring.history import MAX_HISTORY
from orchestrator.monitoring.status_table import format_status_table
from orchestrator.monitoring.summary import p95
from tests.support.dispatching import requests
from tests.support.watching import ADMITTED, KEY, Watched, streaming

GRANT = Grant("generation-0", "context-0", KEY, 0, 0, accepted=True)
ROLES = {role[0]: role for role in Role}


def test_a_request_has_its_phases_and_its_transfer_counts_for_a_while():
    cluster = Watched()
    cluster.submit(requests(1, max_tokens=3))
    cluster.play(("context-0", ADMITTED), ("context-0", 0))
    cluster.wait(5)
    waiting = [("queue", 0, 1), ("prefill", 1, 2), ("queue", 2, 7)]
    assert cluster.spans() == waiting
    cluster.play(
        ("generation-0", GRANT), ("generation-0", KvReceived(KEY, 77)), ("generation-0", 1)
    )
    cluster.play(("generation-0", Token(KEY, 0, 2, 7, FinishReason.LENGTH)))
    assert cluster.spans() == [*waiting[:2], ("queue", 2, 8), ("transfer", 8, 9), ("decode", 9, 11)]
    pair = {"from": "context-0", "to": "generation-0", "count": 1, "bytes": 77, "mean_ms": 1000}
    assert cluster.snapshot()["transfers"]["pairs"] == [pair]
    cluster.wait(WINDOW_S + 1)
    later = cluster.snapshot()
    assert (later["transfers"]["count"], later["latency"]["judged"], len(later["timeline"])) == (
        0,
        0,
        1,
    )


def test_a_transfer_delays_a_long_prompt_only_after_its_first_token():
    cluster = Watched()
    cluster.submit(requests(1))
    cluster.play(("context-0", ADMITTED), ("generation-0", GRANT))
    cluster.wait(5)
    cluster.play(("context-0", 0), ("generation-0", KvReceived(KEY, 77)))
    assert cluster.spans() == [
        ("queue", 0, 1),
        ("prefill", 1, 8),
        ("transfer", 8, 9),
        ("early transfer", 2, 8),
    ]
    assert cluster.snapshot()["transfers"]["mean_ms"] == 1000


def test_a_mixed_worker_decodes_from_the_first_token():
    cluster = Watched(mixed_servers={"num_instances": 1})
    cluster.submit(requests(1, max_tokens=2))
    cluster.play(("mixed-0", ADMITTED), ("mixed-0", 0), ("mixed-0", 1))
    assert cluster.spans() == [("queue", 0, 1), ("prefill", 1, 2), ("decode", 2, 3)]


def test_a_repeated_prompt_decodes_as_soon_as_the_generation_worker_admits_it():
    cluster = Watched()
    cluster.submit(requests(1))
    all_cached = Admitted(KEY, waited_s=0, num_tokens=3, cached_tokens=2, num_new_blocks=1)
    cluster.play(
        ("context-0", ADMITTED), ("context-0", 0), ("generation-0", all_cached), ("generation-0", 1)
    )
    assert cluster.spans() == [
        ("queue", 0, 1),
        ("prefill", 1, 2),
        ("queue", 2, 3),
        ("decode", 3, 4),
    ]


def test_a_prompt_that_is_recomputed_for_lack_of_a_link_shows_as_prefill():
    cluster = Watched()
    cluster.submit(requests(1))
    cluster.play(("context-0", ADMITTED), ("context-0", 0))
    cluster._coordinator.release_hold(cluster.req_states()[0])
    cluster.play(("generation-0", ADMITTED), ("generation-0", 1))
    assert cluster.spans()[2:] == [("queue", 2, 3), ("prefill", 3, 4)]


@pytest.mark.parametrize(("phase", "seconds"), [("failover", 1), ("preempted", 1), ("stalled", 5)])
def test_a_long_gap_shows_from_the_last_token_and_is_a_miss_whatever_the_p95(phase, seconds):
    cluster = streaming()
    worker, attempt = ("mixed-1", 1) if phase == "failover" else ("mixed-0", 0)
    cluster.wait(seconds / 2)
    if phase == "failover":
        cluster.on_worker_lost("mixed-0", "killed")
    if phase == "preempted":
        cluster.report(worker, Preempted(KEY))
    if phase != "stalled":
        cluster.report(
            worker,
            Admitted(RequestKey(1, attempt), 0, num_tokens=67, cached_tokens=0, num_new_blocks=5),
        )
    cluster.wait(seconds / 2)
    cluster.token(worker, 65, attempt=attempt)
    cluster.stream(worker, range(66, 130), attempt)
    cluster.finish(worker, 130, attempt)
    resumed = 3 + seconds
    assert cluster.spans()[2:] == [
        ("decode", 2, 3),
        (phase, 3, resumed),
        ("decode", resumed, resumed + 1),
    ]
    snapshot = cluster.snapshot()
    [row] = snapshot["timeline"]
    assert (row["misses"], row["longest_gap_ms"]) == (["pause"], 1000 * seconds)
    assert (snapshot["latency"]["judged"], snapshot["latency"]["within"]) == (1, 0)
    assert snapshot["bottleneck"]["level"] == ("bad" if phase == "failover" else "warning")


def test_a_failover_within_the_limits_shows_but_is_no_miss():
    cluster = streaming()
    cluster.drain("mixed-0")
    cluster.stream("mixed-1", [65], attempt=1)
    cluster.finish("mixed-1", 66, attempt=1)
    assert (cluster.spans()[-1][0], cluster.snapshot()["timeline"][0]["misses"]) == ("failover", [])


def test_a_frozen_worker_shows_before_it_counts_as_dead_and_its_death_stays_on_its_card():
    cluster = streaming()
    cluster.wait(4)
    snapshot = cluster.snapshot()
    assert cluster.spans()[-1] == ("stalled", 3, 7)
    assert (snapshot["stalled"], snapshot["latency"]["judged"], snapshot["latency"]["within"]) == (
        1,
        1,
        0,
    )
    assert [card["state"] for card in snapshot["workers"]] == ["silent", "ready"]
    assert cluster.verdict() == ("bad", "1 stream is stalled")

    cluster.on_worker_lost("mixed-0", "no heartbeat")
    assert cluster.spans()[-1] == ("failover", 3, 7)
    cluster.on_worker_starting("mixed-0")
    assert cluster.verdict() == ("bad", "mixed-0 is down")
    cluster.replace("mixed-0")
    card = cluster.card("mixed-0")
    assert (card["state"], card["deaths"], card["last_death"]) == ("ready", 1, "no heartbeat")


def test_a_worker_that_freezes_in_a_prefill_is_the_headline_until_it_reports():
    cluster = Watched()
    cluster.submit(requests(1))
    cluster.play(("context-0", ADMITTED))
    cluster.wait(4)
    cluster.report("generation-0")
    assert cluster.verdict() == ("bad", "context-0 is silent")
    cluster.report("context-0")
    # The first token is late by now.
    assert cluster.verdict() == ("warning", "Both sides have room")


def test_a_client_that_waits_between_the_phases_is_no_stall():
    cluster = Watched()
    cluster.submit(requests(1, type=RequestType.CONTEXT_ONLY))
    cluster.play(("context-0", ADMITTED), ("context-0", 0))
    cluster.wait(20)
    snapshot = cluster.snapshot()
    assert (snapshot["stalled"], snapshot["timeline"][0]["misses"]) == (0, [])


def test_a_request_whose_allotted_time_ends_is_no_success():
    cluster = Watched()
    cluster.submit(requests(1, allotted_time_ms=2050))
    cluster.play(("context-0", ADMITTED), ("context-0", 0))
    cluster.wait(0.06)
    snapshot = cluster.snapshot()
    assert (snapshot["timeline"][0]["ending"], snapshot["latency"]["within"]) == ("timed_out", 0)


@pytest.mark.parametrize("seconds", [[0.1, 0.3], [0.4, 0.1, 2.0, 0.2], [0.3, 0.1, 0.2]])
def test_the_charts_have_the_median_latencies(seconds):
    cluster = Watched()
    for first_token_s in seconds:
        cluster.run_request(first_token_s, [first_token_s / 10])
    latency = cluster.snapshot()["latency"]
    assert latency["first_tokens"]["median_ms"] == pytest.approx(1000 * np.median(seconds))
    assert latency["tail_gaps"]["median_ms"] == pytest.approx(100 * np.median(seconds))


def test_a_card_counts_every_request_of_its_worker():
    cluster = Watched()
    counts = RequestCounts(queued=1, context=2, transfer=4, generation=8)
    cluster.on_report("generation-0", WorkerReport([], WorkerStats(requests=counts)))
    assert cluster.card("generation-0")["counts"] == {"running": 10, "transfer": 4, "waiting": 1}
    unmeasured = Watched(enable_metrics=False)
    unmeasured.submit(requests(1))
    assert (unmeasured.card("context-0")["counts"], unmeasured.card("context-0")["requests"]) == (
        None,
        1,
    )


def test_the_workers_of_a_draining_cluster_say_when_they_have_drained():
    cluster = streaming()
    cluster.drain_all()
    assert [card["state"] for card in cluster.snapshot()["workers"]] == ["draining", "drained"]
    assert cluster.verdict() == ("warning", "The cluster is draining")
    assert "The cluster is draining" in format_status_table(cluster.status())
    cluster.finish("mixed-0", 65)
    assert cluster.card("mixed-0")["state"] == "drained"
    assert cluster.verdict() == ("warning", "The cluster has drained")
    table = format_status_table(cluster.status())
    assert (table.count(" drained"), "ready" in table) == (3, False)


def test_held_back_prompts_are_waiting_and_not_stalled_and_count_as_demand():
    cluster = Watched(mixed_servers={"num_instances": 1})
    cluster.submit_paced(requests(100, max_tokens=200), None, Arrival(0.0, 0.0))
    cluster.sent()
    for global_id in range(1, 101):
        cluster.report("mixed-0", Admitted(RequestKey(global_id, 0), 0, 2, 0, 1))
        cluster.token("mixed-0", 0, global_id)
    cluster.submit(requests(1))
    cluster.sent()
    for position in range(1, 100):
        cluster.now += 0.05
        cluster.on_report(
            "mixed-0",
            WorkerReport([], WorkerStats(), iteration=IterationStats(0.05, 3, 3, 64, 256)),
        )
        cluster.token("mixed-0", position, 1)
        cluster.token("mixed-0", position, 2)
    snapshot = cluster.snapshot()
    assert (snapshot["stalled"], cluster.observer.metrics.workers["mixed-0"].num_preemptions) == (
        0,
        98,
    )
    assert "98 prompts of lists wait for their turn" in snapshot["bottleneck"]["detail"]
    workers = cluster.workers.values()
    meter = cluster.observer.demand
    waiting = meter.read(workers, cluster.now, cluster.held_back())
    assert waiting.generation == pytest.approx(3 * meter.read(workers, cluster.now).generation)


def headline_levels(loads, seed):
    """Returns each second's headline level, as prompts of that second's load arrive at random.

    One prompt arrives a second on average.
    """
    cluster = Watched(slo={"ttft_ms": 60_000})
    rng = random.Random(seed)
    levels = []
    tokens = 0
    next_prompt_at = 0.0
    for second, load in enumerate(loads):
        while next_prompt_at < second + 1:
            cluster.now = next_prompt_at
            tokens += 100
            # A worker that is 85% busy is fully loaded.
            step = IterationStats(0.85 * load, 1, 100, 8, 256)
            cluster.on_report(
                "context-0", WorkerReport([], WorkerStats(prefill_tokens=tokens), iteration=step)
            )
            cluster.observer.demand.on_prefill_done()
            cluster.observer.steady_demand.on_prefill_done()
            next_prompt_at += rng.expovariate(1)
        cluster.now = second + 1
        levels.append(cluster.verdict()[0])
    return levels


@pytest.mark.parametrize("load", [0.5, 0.7, 0.85, 1.0, 1.3])
def test_the_headline_holds_under_steady_load(load):
    levels = headline_levels([load] * 330, seed=1)[30:]
    assert sum(before != after for before, after in pairwise(levels)) <= 4  # in five minutes


def test_the_headline_follows_a_load_that_really_changes():
    levels = headline_levels([2] * 60 + [0.3] * 120 + [2] * 30, seed=1)
    assert [levels[second] for second in (10, 59, 150, 179, 209)] == [
        "bad",
        "bad",
        "good",
        "good",
        "bad",
    ]


def test_a_model_that_generates_nothing_has_one_load():
    cluster = Watched(
        "embed", context_servers={"num_instances": 1}, mixed_servers={"num_instances": 1}
    )
    cluster.on_report(
        "context-0",
        WorkerReport([], WorkerStats(prefill_tokens=9), iteration=IterationStats(1, 1, 9, 8, 64)),
    )
    verdict = cluster.snapshot()["bottleneck"]
    assert (verdict["headline"], [side["ready"] for side in verdict["sides"]]) == (
        "The workers have room",
        [2],
    )
    cluster.drain("mixed-0")
    assert "generation" not in cluster.verdict()[1]


@pytest.mark.parametrize(
    ("first_token_s", "gaps_s", "misses"),
    [
        (0.5, [], []),
        (0.6, [0.01], ["first_token"]),
        (0.1, [0.45] + [0.01] * 30, []),
        (0.1, [9] + [0.01] * 30, ["pause"]),
        (0.1, [0.06] * 3 + [0.01] * 30, ["gap"]),
    ],
)
def test_a_request_is_held_to_both_limits(first_token_s, gaps_s, misses):
    cluster = Watched(slo={"ttft_ms": 500, "gap_ms": 50})
    cluster.run_request(first_token_s, gaps_s)
    snapshot = cluster.snapshot()
    assert snapshot["limits"] == {"ttft_ms": 500, "gap_ms": 50, "are_defaults": False}
    assert snapshot["timeline"][0]["misses"] == misses
    assert (snapshot["latency"]["judged"], snapshot["latency"]["within"]) == (1, 0 if misses else 1)


@given(st.lists(st.floats(0, 100), min_size=1, max_size=60))
def test_the_p95_of_the_gaps_is_that_of_baton_bench(gaps):
    assert p95(gaps) == pytest.approx(np.percentile(gaps, 95))


def test_a_failure_is_a_miss_and_a_cancel_only_if_it_was_late_already():
    cluster = Watched(max_request_tries=1)
    cluster.submit(requests(2))
    cluster.cancel(1, None)
    cluster.wait(4)
    cluster.cancel(2, None)
    cluster.submit(requests(1))
    cluster.acknowledge()
    cluster.on_worker_lost("context-0", "killed")
    snapshot = cluster.snapshot()
    assert [row["misses"] for row in snapshot["timeline"]] == [["failed"], ["first_token"], []]
    assert (snapshot["latency"]["judged"], snapshot["latency"]["within"]) == (2, 0)


def test_heavy_traffic_shortens_the_window_and_the_timeline_samples_it():
    cluster = Watched()
    for _ in range(MAX_HISTORY + 5):
        cluster.run_request(0.01, [])
    cluster.submit(requests(800))
    snapshot = cluster.snapshot()
    assert (snapshot["latency"]["judged"], round(snapshot["latency"]["window_s"])) == (
        MAX_HISTORY,
        10,
    )
    live = [int(row["global_id"]) for row in snapshot["timeline"] if row["ending"] is None]
    assert (len(snapshot["timeline"]), len(live), live[0] - live[-1]) == (
        MAX_TIMELINE_ROWS,
        MAX_TIMELINE_ROWS // 2,
        700,
    )


def test_workers_go_by_their_present_role_and_only_ready_ones_bear_load():
    cluster = Watched(context_servers={"num_instances": 3}, generation_servers={"num_instances": 1})
    cluster.workers["context-1"].role = Role.GENERATION
    cluster.drain("context-2")
    cluster.on_report(
        "context-0",
        WorkerReport([], WorkerStats(prefill_tokens=9), iteration=IterationStats(4.5, 1, 9, 8, 64)),
    )
    snapshot = cluster.snapshot(WorkerRecord("mixed-0", Role.MIXED, state=WorkerState.STARTING))
    assert [(card["role"], card["state"], card["busy_s"]) for card in snapshot["workers"]] == [
        ("context", "ready", 4.5),
        ("generation", "ready", 0),
        ("context", "drained", 0),
        ("generation", "ready", 0),
        ("mixed", "starting", None),
    ]
    assert [side["ready"] for side in snapshot["bottleneck"]["sides"]] == [1, 2]
    assert snapshot["bottleneck"]["headline"] == "Context is the bottleneck"


def test_without_metrics_there_are_latencies_but_no_loads():
    cluster = Watched(enable_metrics=False)
    cluster.run_request(1, [0.01])
    snapshot = cluster.snapshot()
    assert (
        snapshot["counters"],
        snapshot["workers"][0]["busy_s"],
        snapshot["latency"]["within"],
    ) == (
        None,
        None,
        1,
    )
    assert "enable_metrics is false" in snapshot["bottleneck"]["detail"]


@pytest.mark.parametrize(
    ("roles", "demand", "words", "loads"),
    [
        ("cg", (0, 0), "Idle", [0, 0]),
        ("cgg", (0.5, 0.6), "Both sides have room: With more traffic, context would", [0.5, 0.3]),
        ("ccg", (1.5, 1.2), "Generation is the bottleneck", [0.75, 1.2]),
        (
            "cg",
            (3, 2),
            "Both sides are overloaded: The cluster needs more workers, context",
            [3, 2],
        ),
        ("mm", (0.5, 0.5), "The workers have room", [0.5]),
        ("mm", (2, 1), "The workers are overloaded", [1.5]),
        ("cgm", (1.8, 0.6), "Both sides have room", [0.9, 0.6]),
        ("cm", (1, 0.5), "Both sides have room: They are about equally", [0.75, 0.75]),
        ("cm", (0.5, 0), "Both sides have room", [0.25, 0]),
        ("cc", (1, 1), "No generation worker is ready", []),
        ("", (1, 1), "No worker is ready", []),
    ],
)
def test_the_bottleneck(roles, demand, words, loads):
    verdict = find_bottleneck(Demand(*demand), map(ROLES.get, roles), is_idle=not any(demand))
    assert f"{verdict.headline}: {verdict.detail}".startswith(words)
    assert [side.load for side in verdict.sides] == pytest.approx(loads)
