"""What the dashboard is told, against a scripted clock."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton import FinishReason
from baton.config import Role
from baton.messages import Admitted, Grant, Iteration, Landed, Report, RequestKey, Token, WorkerStats
from orchestrator.dashboard.bottleneck import find_bottleneck
from orchestrator.dashboard.snapshot import MAX_ROWS, WINDOW_S, take_snapshot
from orchestrator.monitoring.demand import Demand
from orchestrator.monitoring.history import MAX_KEPT
from orchestrator.monitoring.summary import tail_of
from orchestrator.requests.workers import State, WorkerRecord
from tests.support.dispatching import ScriptedCluster, requests

KEY = RequestKey(1, 0)
ADMITTED = Admitted(KEY, waited_s=0, num_tokens=2, cached_tokens=0, new_blocks=1)
GRANT = Grant("generation-0", "context-0", KEY, 0, 0, accepted=True)
ROLES = {role[0]: role for role in Role}


class Watched(ScriptedCluster):
    def __init__(self, **settings):
        super().__init__(settings)

    def snapshot(self, *coming):
        workers = [each.status() for each in (*self.workers.values(), *coming)]
        status = {"workers": workers, "model": "tiny", "draining": False, "adapters": []}
        return take_snapshot(self._config, self, status, self.now)

    def play(self, *steps):
        """One a second. A number is the position of a token."""
        for worker, event in steps:
            self.wait(1)
            self.token(worker, event) if isinstance(event, int) else self.report(worker, event)

    def spans(self):
        [row] = self.snapshot()["timeline"]
        return [(phase, start / 1000, end / 1000) for phase, start, end in row["spans"]]

    def answer(self, first_token_s, gaps_s):
        [ticket] = self.submit(requests(1, max_tokens=1 + len(gaps_s)))
        for position, seconds in enumerate([first_token_s, *gaps_s]):
            self.now += seconds
            ending = FinishReason.LENGTH if position == len(gaps_s) else None
            token = Token(RequestKey(ticket.global_id, 0), 0, position, 7, ending)
            self.report("generation-0" if position else "context-0", token)


def test_a_request_has_its_phases_and_its_transfer_counts_for_a_while():
    cluster = Watched()
    cluster.submit(requests(1, max_tokens=3))
    cluster.play(("context-0", ADMITTED), ("context-0", 0))
    cluster.wait(5)
    waiting = [("queue", 0, 1), ("prefill", 1, 2), ("queue", 2, 7)]
    assert cluster.spans() == waiting
    cluster.play(("generation-0", GRANT), ("generation-0", Landed(KEY, 77)), ("generation-0", 1))
    cluster.play(("generation-0", Token(KEY, 0, 2, 7, FinishReason.LENGTH)))
    assert cluster.spans() == [*waiting[:2], ("queue", 2, 8), ("decode", 9, 11), ("transfer", 8, 9)]
    pair = {"from": "context-0", "to": "generation-0", "count": 1, "bytes": 77, "mean_ms": 1000}
    assert cluster.snapshot()["transfers"]["pairs"] == [pair]
    cluster.wait(WINDOW_S + 1)
    later = cluster.snapshot()
    assert (later["transfers"]["count"], later["latency"]["judged"], len(later["timeline"])) == (0, 0, 1)


def test_a_transfer_delays_a_long_prompt_only_after_its_first_token():
    cluster = Watched()
    cluster.submit(requests(1))
    cluster.play(("context-0", ADMITTED), ("generation-0", GRANT))
    cluster.wait(5)
    cluster.play(("context-0", 0), ("generation-0", Landed(KEY, 77)))
    assert cluster.spans() == [("queue", 0, 1), ("prefill", 1, 8), ("early transfer", 2, 8), ("transfer", 8, 9)]
    assert cluster.snapshot()["transfers"]["mean_ms"] == 1000


def test_a_mixed_worker_decodes_from_the_first_token():
    cluster = Watched(mixed_servers={"num_instances": 1})
    cluster.submit(requests(1, max_tokens=2))
    cluster.play(("mixed-0", ADMITTED), ("mixed-0", 0), ("mixed-0", 1))
    assert cluster.spans() == [("queue", 0, 1), ("prefill", 1, 2), ("decode", 2, 3)]


@pytest.mark.parametrize(
    ("first_token_s", "gaps_s", "misses"),
    [
        (0.5, [], []),
        (0.6, [0.01], ["first_token"]),
        (0.1, [9] + [0.01] * 30, []),
        (0.1, [0.06] * 3 + [0.01] * 30, ["gap"]),
    ],
)
def test_a_request_is_held_to_both_limits(first_token_s, gaps_s, misses):
    cluster = Watched(slo={"ttft_ms": 500, "gap_ms": 50})
    cluster.answer(first_token_s, gaps_s)
    shown = cluster.snapshot()
    assert shown["limits"] == {"ttft_ms": 500, "gap_ms": 50, "are_defaults": False}
    assert shown["timeline"][0]["misses"] == misses
    assert (shown["latency"]["judged"], shown["latency"]["within"]) == (1, 0 if misses else 1)


@given(st.lists(st.floats(0, 100), min_size=1, max_size=60))
def test_the_tail_of_the_gaps_is_that_of_baton_bench(gaps):
    assert tail_of(gaps) == pytest.approx(np.percentile(gaps, 95))


def test_a_failure_is_a_miss_and_a_cancel_only_if_it_was_late_already():
    cluster = Watched(max_request_tries=1)
    cluster.submit(requests(2))
    cluster.cancel(1, None)
    cluster.wait(4)
    cluster.cancel(2, None)
    cluster.submit(requests(1))
    cluster.acknowledge()
    cluster.on_worker_lost("context-0", "killed")
    shown = cluster.snapshot()
    assert [row["misses"] for row in shown["timeline"]] == [["failed"], ["first_token"], []]
    assert (shown["latency"]["judged"], shown["latency"]["within"]) == (2, 0)


def test_heavy_traffic_shortens_the_window_and_the_timeline_samples_it():
    cluster = Watched()
    for _ in range(MAX_KEPT + 5):
        cluster.answer(0.01, [])
    cluster.submit(requests(800))
    shown = cluster.snapshot()
    assert (shown["latency"]["judged"], round(shown["latency"]["window_s"])) == (MAX_KEPT, 10)
    live = [int(row["global_id"]) for row in shown["timeline"] if row["ending"] is None]
    assert (len(shown["timeline"]), len(live), live[0] - live[-1]) == (MAX_ROWS, MAX_ROWS // 2, 700)


def test_workers_go_by_their_present_role_and_only_ready_ones_bear_load():
    cluster = Watched(context_servers={"num_instances": 3}, generation_servers={"num_instances": 1})
    cluster.workers["context-1"].role = Role.GENERATION
    cluster.drain("context-2")
    cluster.on_report("context-0", Report([], WorkerStats(prefill_tokens=9), iteration=Iteration(4.5, 1, 9, 8, 64)))
    shown = cluster.snapshot(WorkerRecord("mixed-0", Role.MIXED, state=State.STARTING))
    assert [(each["role"], each["state"], each["busy_s"]) for each in shown["workers"]] == [
        ("context", "ready", 4.5),
        ("generation", "ready", 0),
        ("context", "drained", 0),
        ("generation", "ready", 0),
        ("mixed", "starting", None),
    ]
    assert [side["ready"] for side in shown["bottleneck"]["sides"]] == [1, 2]
    assert shown["bottleneck"]["headline"] == "Context is the bottleneck"


def test_without_metrics_there_are_latencies_but_no_loads():
    cluster = Watched(enable_metrics=False)
    cluster.answer(1, [0.01])
    shown = cluster.snapshot()
    assert (shown["counters"], shown["workers"][0]["busy_s"], shown["latency"]["within"]) == (None, None, 1)
    assert "enable_metrics is false" in shown["bottleneck"]["detail"]


@pytest.mark.parametrize(
    ("roles", "demand", "words", "loads"),
    [
        ("cg", (0, 0), "Idle", [0, 0]),
        ("cgg", (0.5, 0.6), "Both sides have room: With more traffic, context would", [0.5, 0.3]),
        ("ccg", (1.5, 1.2), "Generation is the bottleneck", [0.75, 1.2]),
        ("cg", (3, 2), "Both sides are overloaded: The cluster needs more workers, context", [3, 2]),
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
    verdict = find_bottleneck(Demand(*demand), map(ROLES.get, roles), num_requests=0)
    assert f"{verdict.headline}: {verdict.detail}".startswith(words)
    assert [side.load for side in verdict.sides] == pytest.approx(loads)
