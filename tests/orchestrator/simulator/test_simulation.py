"""Runs some seeds of the fault simulation, and proves that it catches planted bugs."""

import logging
import os
import re
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest

from benchmarks.simulation.run import simulate
from benchmarks.simulation.stages import Stage
from context_worker.role import ContextRole
from generation_worker import role as generation_role
from model_engine.kv_cache.manager import KvCacheManager
from model_engine.scheduler.scheduler import Scheduler
from orchestrator.dispatch.dispatcher import Dispatcher
from orchestrator.dispatch.link_manager import LinkManager
from orchestrator.dispatch.phase_coordinator import PhaseCoordinator
from orchestrator.dispatch.poison_guard import PoisonRequestGuard
from orchestrator.dispatch.request_table import RequestTable
from orchestrator.dispatch.routing.worker_record import WorkerRecord
from tests.support.paths import ROOT
from worker_process.link_table import LinkTable

NUM_SEEDS = 300
MAX_SEEDS = 1500  # any change of behaviour reshuffles the runs, and some events are rare
ENDINGS = ["length", "end_id", "stop_words", "cancelled", "timed_out", "out of tries"]
MUST_BE_SEEN = [
    *(
        f"{fault}: {stage}"
        for fault in ("kill", "freeze to death", "freeze and thaw", "cancel")
        for stage in Stage
    ),
    *(
        f"{fault}: {Stage.TRANSFER}"
        for fault in ("link breaks", "link hangs", "late link callback", "drain", "role change")
    ),
    *(f"making a link {fault}" for fault in ("fails", "hangs", "lags")),
    *(f"ending: {ending}" for ending in (*ENDINGS, "context phase", "idle too long", "grace over")),
    *(f"ending after an early send: {ending}" for ending in (*ENDINGS, "first token")),
    *(f"refusal: {error}Error" for error in ("Overloaded", "Unavailable", "InvalidRequest")),
    *(f"runs with {mode}" for mode in ("no faults", "one lethal request", "many faults")),
    "KV event lost",
    "onboardings",
    "a context worker generates",
    "a request kills its worker",
    "context result pushed out",
    "context results never collected",
    "drains finished",
    "non-finite logits",
    "KV chunks between mixed workers",
    "KV chunks between unlike blocks",
    "KV chunks on a rebuilt link",
    "steps with overlap scheduling",
    "steps behind a window",
    "steps round a ring",
    "steps with draft tokens",
    "steps with a state",
]


@pytest.fixture(autouse=True)
def _no_warnings(caplog):
    caplog.set_level(logging.ERROR, "baton")


@pytest.mark.slow
def test_every_promise_holds_and_every_fault_is_met():
    seen = Counter()
    for seed in range(MAX_SEEDS):
        if seed >= NUM_SEEDS and all(seen[event] for event in MUST_BE_SEEN):
            break
        result = simulate(seed)
        assert result.failure is None, f"python -m benchmarks.simulation --seed {seed} --trace"
        seen.update(result.seen)
    assert [event for event in MUST_BE_SEEN if not seen[event]] == []


@pytest.mark.parametrize("seed", [2677, 8091])
def test_a_lethal_request_with_draft_tokens_kills_no_more_workers_than_it_has_tries(seed):
    assert simulate(seed).failure is None


@pytest.mark.slow
def test_a_seed_replays_exactly_in_any_process():
    script = (
        "from benchmarks.simulation.run import simulate\n"
        "for seed in range(12): simulate(seed, print)"
    )
    first, second = (
        subprocess.run(
            [sys.executable, "-c", script],
            cwd=ROOT,
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            capture_output=True,
            text=True,
            check=True,
        ).stdout.splitlines()
        for hash_seed in ("1", "2")
    )
    assert any("FAULT" in line for line in first)
    assert first == second


def nothing(real, *arguments):
    pass


def trust_unreceived_kv(real, scheduler, request, num_received, *skipped):
    real(scheduler, request, len(request.tokenized.prompt_token_ids), *skipped)


def ignore_pins(real, scheduler, request):
    num_pins = request.num_pins
    request.num_pins = 0
    real(scheduler, request)
    request.num_pins = num_pins


def keep_receiving(real, transfer_table, key):
    return transfer_table.requests.pop(key, None)


def send_though_declined(real, role, grant):
    real(role, replace(grant, accepted=True))


def adopt_a_closed_link(real, table, link, end):
    table.expect(link)
    real(table, link, end)


def never_give_up(real, dispatcher, req_state, *cause):
    req_state.num_failed_attempts = 0
    real(dispatcher, req_state, *cause)


def share_last_attempts(real, poison_guard, req_state):
    return False


def forget_to_restart(real, coordinator, req_state):
    coordinator.withdraw(req_state)


def keep_counting_tokens(real, request_table, req_state):
    request_table._req_states.pop(req_state.key.global_id, None)


def remember_requests(real, coordinator, req_state, *arguments):
    real(coordinator, req_state, *arguments)
    vars(coordinator).setdefault("withdrawn", set()).add(req_state.key.global_id)


def trust_the_last_report(real, worker):
    return not worker.requests and not worker.stats.kv_blocks.in_use


# Each bug has the method that it replaces, the replacement, and the failure that it must cause.
PLANTED_BUGS = {
    "KV that never came counts as computed": (
        Scheduler,
        "start_reserved",
        trust_unreceived_kv,
        "got the tokens",
    ),
    "blocks are freed while they are sent": (Scheduler, "end", ignore_pins, "a link uses"),
    "a cancelled KV chunk is still written": (
        generation_role,
        "_stop_receiving",
        keep_receiving,
        "a link (uses|writes)",
    ),
    "a declined KV chunk is sent": (
        ContextRole,
        "on_grant",
        send_though_declined,
        "the sender posted",
    ),
    "nothing waits for the host": (
        KvCacheManager,
        "copies_done",
        lambda *_: True,
        "got the tokens",
    ),
    "a lost KV event is never made good": (
        KvCacheManager,
        "list_blocks",
        nothing,
        "wrong about the blocks",
    ),
    "a hold is never released": (PhaseCoordinator, "release_hold", nothing, "leaked"),
    "corrupt blocks stay cached": (KvCacheManager, "invalidate", nothing, "non-finite"),
    "a request is lost in a failover": (PhaseCoordinator, "restart", forget_to_restart, "deadlock"),
    "a replacement gets no links": (LinkManager, "open_due", nothing, "never came up"),
    "a closed link is adopted": (
        LinkTable,
        "on_made",
        adopt_a_closed_link,
        "disagree on whether LinkName",
    ),
    "a lethal request is tried for ever": (
        Dispatcher,
        "_count_failure_and_fail_over",
        never_give_up,
        "more than max_request_tries",
    ),
    "last attempts run together": (
        PoisonRequestGuard,
        "is_on_last_attempt",
        share_last_attempts,
        "failed by another request",
    ),
    "admission miscounts tokens": (
        RequestTable,
        "discard",
        keep_counting_tokens,
        "wrongly refused",
    ),
    "a set grows with every request": (
        PhaseCoordinator,
        "withdraw",
        remember_requests,
        "still has",
    ),
    "a drain trusts an old report": (
        WorkerRecord,
        "is_idle",
        trust_the_last_report,
        "had drained, but",
    ),
}


@pytest.mark.parametrize("bug_name", PLANTED_BUGS)
@pytest.mark.slow
def test_a_planted_bug_is_caught(bug_name, monkeypatch):
    owner, name, bug, complaint = PLANTED_BUGS[bug_name]
    real = getattr(owner, name)

    def planted(*arguments):
        return bug(real, *arguments)

    monkeypatch.setattr(owner, name, property(planted) if isinstance(real, property) else planted)
    failures = (simulate(seed).failure for seed in range(NUM_SEEDS))
    assert any(
        re.search(complaint, failure)
        for failure in failures
        if failure and "Traceback" not in failure
    )
