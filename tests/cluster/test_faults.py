"""Small pools, short leases and dying workers, on 2 + 2 workers. The tests run in order; the last kills them."""

import json
import os
import signal
import urllib.error
import urllib.request

import psutil
import pytest

from baton import ConfigError, InvalidRequestError, OverloadedError, UnavailableError
from orchestrator import Cluster
from tests.support.clusters import ANY_PORTS, greedy, tokens_of, wait_for, wait_until_clean, workers_of

LEASE_S = 4
REQUESTS = [greedy(range(start, 3 * start), 30) for start in range(1, 33)]


@pytest.fixture(scope="module")
def reference(cluster):
    with cluster.client() as client:
        return [tokens_of(each) for each in client.run(REQUESTS, timeout=120).values()]


@pytest.fixture(scope="module")
def small(tiny_model, cluster):
    config = {
        "model": str(tiny_model),
        "lease_seconds": LEASE_S,
        "worker_timeout_seconds": 6,
        "transfer_timeout_seconds": 20,
        "max_queue_size": 40,
        "context_servers": {
            "num_instances": 2,
            "router": {"type": "round_robin"},
            "kv_cache_config": {"max_tokens": 320},
        },
        "generation_servers": {"num_instances": 2, "kv_cache_config": {"max_tokens": 160}},
    }
    with Cluster(config | ANY_PORTS) as running:
        yield running


@pytest.fixture
def client(small):
    with small.client() as opened:
        yield opened
        wait_until_clean(opened)


def continuation(client, request, worker):
    client.enqueue_context([request], worker=worker)
    [first] = client.await_context_responses(timeout=30, worker=worker)
    return first, request.for_generation(first.result.context_phase_params)


def test_every_global_id_gets_its_own_answer_after_uneven_traffic(client, reference):
    client.enqueue(REQUESTS[:3], worker=1)
    wait_for(lambda: client.num_responses_ready() == 3)
    assert [tokens_of(each) for each in client.run(REQUESTS, timeout=120).values()] == reference
    assert all(worker["kv_bytes_sent"] + worker["kv_bytes_received"] for worker in workers_of(client).values())


def test_a_prompt_that_fits_only_one_side_is_refused_before_any_token(client):
    with pytest.raises(InvalidRequestError, match="maximum context length is 160"):
        next(client.generate(greedy([1] * 200, streaming=True)))


def test_a_full_queue_refuses(client):
    with pytest.raises(OverloadedError, match="max_queue_size"):
        client.enqueue([REQUESTS[0]] * 41)


def test_cancelling_between_the_phases_more_often_than_there_are_blocks(client):
    for start in range(25):
        first, request = continuation(client, greedy(range(start, start + 40)), worker=0)
        client.cancel(first.global_id)
        wait_until_clean(client)
    with pytest.raises(InvalidRequestError, match="cancelled"):
        client.enqueue_generation([request])


def test_generation_recomputes_after_the_lease_runs_out(client, reference):
    first, request = continuation(client, REQUESTS[20], worker=0)
    before = workers_of(client)["generation-1"]
    wait_for(lambda: workers_of(client)["context-0"]["kv_blocks"]["in_use"] == 0)
    client.enqueue_generation([request], worker=1)
    assert tokens_of([first, *client.await_generation_responses(worker=1)]) == reference[20]
    after = workers_of(client)["generation-1"]
    assert after["prefill_tokens"] > before["prefill_tokens"]
    assert after["kv_bytes_received"] == before["kv_bytes_received"]


def test_a_cluster_too_large_for_the_machine_is_refused(tiny_model, cluster, tmp_path):
    shape = json.loads((tiny_model / "config.json").read_text()) | {"intermediate_size": 10**12}
    (tmp_path / "config.json").write_text(json.dumps(shape))
    config = {"model": str(tmp_path), "load_format": "dummy"}
    with pytest.raises(ConfigError, match="does not fit"), Cluster(config | ANY_PORTS):
        pass


def test_workers_die_one_by_one(small, client, reference):
    pids = {name: worker["pid"] for name, worker in workers_of(client).items()}

    # A transfer is cancelled while its sender hangs, and then the sender dies.
    _, abandoned = continuation(client, REQUESTS[30], worker=0)
    first, orphaned = continuation(client, REQUESTS[31], worker=0)
    os.kill(pids["context-0"], signal.SIGSTOP)
    [global_id] = client.enqueue_generation([abandoned], worker=0)
    wait_for(lambda: workers_of(client)["generation-0"]["kv_blocks"]["in_use"])
    client.cancel(global_id)
    client.await_responses(global_id)
    client.enqueue_generation([orphaned], worker=1)
    [stranded] = client.enqueue([REQUESTS[0]], worker=0)
    os.kill(pids["context-0"], signal.SIGKILL)
    assert "context-0 died" in client.await_responses(stranded)[0].error
    assert tokens_of([first, *client.await_generation_responses()]) == reference[31]
    wait_until_clean(client)

    # A frozen worker counts as dead, and delays no other.
    _, stuck = continuation(client, REQUESTS[5], worker=1)
    os.kill(pids["generation-0"], signal.SIGSTOP)
    [stranded] = client.enqueue_generation([stuck], worker=0)
    assert tokens_of(client.generate(REQUESTS[6])) == reference[6]
    assert "no heartbeat" in client.await_responses(stranded)[0].error
    assert urllib.request.urlopen(f"{small.http_url}/health").status == 200

    os.kill(pids["generation-1"], signal.SIGKILL)
    with pytest.raises(UnavailableError, match="generation"):
        list(client.generate(REQUESTS[7]))
    assert [worker["state"] for worker in workers_of(client).values()] == ["dead", "ready", "dead", "dead"]
    assert not client.can_enqueue()
    with pytest.raises(urllib.error.HTTPError, match="503"):
        urllib.request.urlopen(f"{small.http_url}/health")
    wait_for(lambda: not psutil.pid_exists(pids["generation-0"]))
