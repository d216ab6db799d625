"""Role changes on a real cluster, by command and by the traffic; and a profile of one."""

import logging
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton import load_config
from baton.config import Role
from orchestrator import Cluster
from orchestrator.cli.bench.workload import RequestShape
from orchestrator.cli.plan.layout import ClusterLayout, PoolLayout
from orchestrator.cli.plan.profiler import measure_profile
from orchestrator.cli.plan.replay import Replay
from orchestrator.hub.model_source import ModelSource
from orchestrator.model.files import read_spec
from tests.support.clusters import ANY_PORTS, greedy, wait_for, wait_until_clean, workers_of
from tests.support.load import steady_load

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def client(tiny_model, cluster):
    config = {
        "model": str(tiny_model),
        "generation_servers": {"num_instances": 2},
        # With this limit, any steady prefill is too much for one worker.
        "slo": {"ttft_ms": 0.1, "gap_ms": 60_000},
        "autoscale": {"window_seconds": 0.5, "cooldown_seconds": 86400},
    }
    with Cluster(config | ANY_PORTS) as running, running.client() as opened:
        yield opened


def roles_and_pids(client):
    workers = workers_of(client)
    roles = {name: worker["role"] for name, worker in workers.items()}
    pids = {name: worker["pid"] for name, worker in workers.items()}
    return roles, pids


def test_prompts_make_a_worker_change_role_and_scale_moves_it_back_with_every_output_unchanged(
    client, caplog
):
    caplog.set_level(logging.INFO, "baton")
    _, pids = roles_and_pids(client)

    def has_moved():
        client.run(
            [greedy([each % 200] * 400, 1, cache_salt=str(next(salts))) for each in range(16)],
            timeout=60,
        )
        return roles_and_pids(client)[0]["generation-1"] == "context"

    salts = iter(range(10**9))
    with steady_load(client) as load:
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(lambda _: wait_for(has_moved, timeout_s=120), range(2)))
        load.wait_for_completions(
            lambda usage: usage.context_worker == "generation-1" and usage.kv_bytes_moved > 0
        )
        assert re.search(
            r"changing 1 generation worker to context, because context needs \d", caplog.text
        )

        client.scale(context=1, generation=2)
        load.wait_for_completions(
            lambda usage: usage.generation_worker == "generation-1" and usage.kv_bytes_moved > 0
        )
        client.scale(context=0, generation=0, mixed=3)
        load.wait_for_completions(lambda usage: usage.generation_worker == usage.context_worker)
    assert roles_and_pids(client) == (dict.fromkeys(pids, "mixed"), pids)
    wait_until_clean(client)


def test_a_measured_profile_can_be_simulated(tiny_model, cluster):
    spec = read_spec(ModelSource(load_config({"model": str(tiny_model)})))
    profile = measure_profile(str(tiny_model), spec, devices=1)
    [costs] = profile.workers
    assert (profile.is_measured, costs.devices, costs.pool_tokens) == (True, 1, 16384)
    assert costs.rows[:7] == (1, 2, 4, 8, 16, 32, 64)
    replay = Replay(
        profile, ClusterLayout((PoolLayout(Role.MIXED, 1, costs),), 64, 8), [RequestShape(100, 5)]
    )
    replay.clock.run_until_quiet()
    assert len(replay.timings[0].token_times) == 5
