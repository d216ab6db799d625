"""A list of prompts takes turns with other callers, and outputs stay within their budget."""

import json
from dataclasses import replace
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest

from baton import OutputConfig, Request
from baton.messages import Cancel, Prefill, TokenizedRequest
from orchestrator.dispatch.call_pacer import CONTENTION_MEMORY_S
from orchestrator.dispatch.timeline import Arrival
from orchestrator.service import output_budget
from orchestrator.service.mailbox import Mailbox
from tests.support.dispatching import ScriptedCluster, requests
from tests.support.features import completion
from tests.support.models import save_tiny_model
from tests.support.pipeline import new_request, worker
from tests.support.rayless import RaylessCluster
from tests.support.serving import Serving


def with_long_call(entries=None, **process):
    """Returns a cluster with 64 batch slots, and a call whose global IDs are 1 to 1,000."""
    cluster = ScriptedCluster()
    for record in list(cluster.workers.values()):
        record.info = replace(record.info, **process)
        cluster.set_role(record.name, record.role)
    cluster.submit_paced(entries or requests(1000), None, Arrival(0.0, 0.0))
    return cluster


def global_ids(commands, kind):
    return sorted({command.key.global_id for _, command in commands if isinstance(command, kind)})


def test_a_call_that_is_alone_fills_the_workers_and_holds_the_rest_back():
    cluster = with_long_call()
    assert global_ids(cluster.sent(Prefill), Prefill) == list(range(1, 129))
    cluster.cancel(5, None)
    assert global_ids(cluster.sent(Prefill), Prefill) == [129]


@pytest.mark.parametrize(("is_gpu", "kept"), [(False, 2), (True, 32)])
def test_a_call_is_held_back_for_another_caller_and_then_resumes(is_gpu, kept):
    cluster = with_long_call(is_gpu=is_gpu)
    cluster.sent()
    [other] = cluster.submit(requests(1))
    commands = cluster.sent(Prefill, Cancel)
    assert global_ids(commands, Prefill) == [other.global_id]
    assert global_ids(commands, Cancel) == list(range(kept + 1, 129))

    cluster.cancel(other.global_id, None)
    cluster.wait(CONTENTION_MEMORY_S / 2)
    assert cluster.sent(Prefill) == []
    cluster.wait(CONTENTION_MEMORY_S)
    assert global_ids(cluster.sent(Prefill), Prefill) == list(range(kept + 1, 129))


def test_a_call_keeps_half_as_many_sequences_as_the_others_have_and_ignores_lower_priorities():
    cluster = with_long_call()
    cluster.sent()
    cluster.submit([new_request(TokenizedRequest([1], 4, priority=0.1))])
    assert cluster.sent(Cancel) == []
    cluster.submit([new_request(TokenizedRequest([1], 4, num_sequences=20))])
    assert global_ids(cluster.sent(Cancel), Cancel) == list(range(11, 129))


def test_a_window_counts_sequences_and_always_has_one_request():
    cluster = with_long_call(
        [new_request(TokenizedRequest([1], 4, num_sequences=50)) for _ in range(10)]
    )
    assert global_ids(cluster.sent(Prefill), Prefill) == [1, 2]
    cluster = with_long_call(
        [new_request(TokenizedRequest([1], 4, num_sequences=50)) for _ in range(10)],
        max_batch_size=1,
    )
    assert global_ids(cluster.sent(Prefill), Prefill) == [1]


def test_a_call_of_requests_with_many_sequences_keeps_only_one_beside_another_caller():
    cluster = with_long_call(
        [new_request(TokenizedRequest([1], 4, num_sequences=64)) for _ in range(2)]
    )
    cluster.sent()
    cluster.submit(requests(1))
    assert global_ids(cluster.sent(Cancel), Cancel) == [2]


def test_unlike_requests_share_one_window_in_the_order_of_their_priority():
    entries = [new_request(TokenizedRequest([1], 4, priority=rank / 1000)) for rank in range(500)]
    cluster = ScriptedCluster()
    cluster.submit_paced(
        [*entries, new_request(TokenizedRequest([1], 4, num_sequences=2))],
        "client",
        Arrival(0.0, 0.0),
    )
    assert global_ids(cluster.sent(Prefill), Prefill) == list(range(375, 502))


def test_a_call_is_not_held_back_for_its_own_client():
    cluster = ScriptedCluster()
    cluster.submit_paced(requests(100), "client", Arrival(0.0, 0.0))
    cluster.sent()
    cluster.submit(requests(1), "client")
    assert cluster.sent(Cancel) == []
    cluster.submit(requests(1), "another")
    assert len(global_ids(cluster.sent(Cancel), Cancel)) == 98


def test_among_many_calls_each_is_refilled_at_once_and_held_back_within_a_few_reports():
    cluster = ScriptedCluster()
    for _ in range(20):
        cluster.submit_paced(requests(100), None, Arrival(0.0, 0.0))
        cluster.sent()
    for _ in range(3):
        cluster.sent()
    assert len(cluster.req_states()) - len(cluster.held_back()) <= 2 * 128
    held_back = set(cluster.held_back())
    started = [req_state for req_state in cluster.req_states() if req_state not in held_back]
    for req_state in started:
        cluster.cancel(req_state.key.global_id, None)
    assert len(global_ids(cluster.sent(Prefill), Prefill)) == 20 * (128 // 20)


def test_in_an_outage_all_of_a_call_times_out_together():
    cluster = with_long_call()
    cluster.sent()
    for name in list(cluster.workers):
        cluster.on_worker_lost(name, "killed")
    cluster.wait(1)
    cluster.wait(180)
    assert len(cluster.take_decisions().responses) == 1000


def test_a_large_enqueue_is_paced_and_a_small_one_is_not(folder):
    def peak_on_a_worker(num_requests):
        global_ids = client.enqueue([completion(max_tokens=3000, ignore_eos=True)] * num_requests)
        peak = max(status["requests"] for status in client.status()["workers"])
        for global_id in global_ids:
            client.cancel(global_id)
        return peak

    with (
        RaylessCluster(folder, {"mixed": [worker(max_batch_size=4)]}) as cluster,
        cluster.client() as client,
    ):
        assert (peak_on_a_worker(4), peak_on_a_worker(30)) == (4, 8)


def test_waiting_for_a_turn_is_not_idling():
    cluster = with_long_call()
    cluster.sent()
    cluster.token("context-0", 0, global_id=100)
    cluster.submit(requests(1))
    cluster.sent()
    cluster.wait(10_000)
    assert cluster.take_decisions().responses == []


def test_the_callers_that_hold_most_are_over_the_budget(monkeypatch):
    cluster = ScriptedCluster()
    tokenized = TokenizedRequest([1], 100)
    asks = Request(input_token_ids=[1], output=OutputConfig(log_probs=100))
    entries = [
        new_request(tokenized)._replace(request=request)
        for request in (asks, replace(asks, streaming=True), Request())
    ]
    mailboxes = {request.global_id: Mailbox() for request in cluster.submit(entries)}
    for global_id in mailboxes:
        cluster.token("context-0", 0, global_id)

    def over(budget):
        monkeypatch.setattr(output_budget, "MAX_OUTPUT_BYTES", budget)
        callers = output_budget.find_callers_over_budget(cluster.req_states(), mailboxes)
        return [global_id for global_id, mailbox in mailboxes.items() if mailbox in callers]

    assert over(20_000) == []
    assert over(5_000) == [1]  # a stream has passed its log-probs on
    mailboxes[2].num_bytes = 30_000  # unless its reader is slow
    assert over(20_000) == [2]
    mailboxes[3].kept_bytes = 30_000
    assert over(20_000) == [2, 3]

    unwritten = Mailbox()
    unwritten.kept_bytes = 1_000_000
    monkeypatch.setattr(output_budget, "MAX_OUTPUT_BYTES", 320_000)
    callers = output_budget.find_callers_over_budget(cluster.req_states(), mailboxes, [unwritten])
    # the first is too small to end for another's reply
    assert set(callers) == {mailboxes[2], mailboxes[3]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"), max_position_embeddings=4096)


def test_held_back_prompts_give_the_outputs_that_they_give_alone(folder):
    prompts = [
        completion(input_token_ids=[1 + number] * 20, max_tokens=30, ignore_eos=True)
        for number in range(12)
    ]
    with Serving(folder, context=[worker()], generation=[worker()]) as serving:
        expected = [responses[-1].result.output_token_ids for responses in serving.serve(prompts)]
        submitted = serving.dispatcher.submit_paced(
            list(map(serving.input_processor.process_request, prompts)), None, Arrival(0.0, 0.0)
        )
        last = serving.dispatcher.req_states()[-1]
        serving.run_until(lambda: last.history.count_tokens() > 2)
        serving.finish(serving.start(completion(max_tokens=1)))
        outputs = [
            serving.finish(request.global_id)[-1].result.output_token_ids for request in submitted
        ]
        serving.wait_until_clean()
    assert last.key.attempt == 1
    assert outputs == expected


@pytest.mark.parametrize("status", [400, 503])
def test_a_call_over_the_budget_fails_and_the_next_is_served(folder, monkeypatch, status):
    def complete(max_tokens):
        body = {"prompt": [[1], [2]], "max_tokens": max_tokens, "logprobs": 100, "ignore_eos": True}
        with urlopen(f"{cluster.http_url}/v1/completions", json.dumps(body).encode()) as reply:
            return json.load(reply)["choices"]

    monkeypatch.setattr(output_budget, "MAX_OUTPUT_BYTES", 100_000)
    if status == 503:  # as when it is only the largest of many
        monkeypatch.setattr("orchestrator.service.service.would_fail_again", lambda _: False)
    with RaylessCluster(folder) as cluster:
        with pytest.raises(HTTPError) as caught:
            complete(max_tokens=4000)
        assert caught.value.code == status
        assert "this caller's were the largest" in caught.value.read().decode()
        assert len(complete(max_tokens=2)) == 2
