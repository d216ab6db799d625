"""The Python clients and gRPC, against a running cluster."""

import asyncio
import gc
import math
from dataclasses import replace
from weakref import WeakSet

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from transformers import AutoTokenizer

from baton import (
    AsyncClient,
    Client,
    FinishReason,
    InvalidRequestError,
    OverloadedError,
    Request,
    SamplingConfig,
    UnavailableError,
    protobuf,
)
from baton.v1 import baton_pb2 as pb
from baton.v1.baton_pb2_grpc import BatonStub
from orchestrator.frontends import limits
from orchestrator.frontends.grpc import client_mailboxes, server
from orchestrator.service.mailbox import Mailbox
from tests.support.clusters import (
    cancels_must_reach,
    frozen,
    greedy,
    num_requests,
    text_of,
    tokens_of,
    wait_for,
    wait_until_clean,
    workers_of,
)

pytestmark = pytest.mark.slow


PROMPT = range(10, 50)


@pytest.fixture
def client(cluster):
    with cluster.client() as opened:
        yield opened
        wait_until_clean(opened)


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model)


def generate(client, request):
    """Returns a request's responses, of which only the last may be final."""
    responses = list(client.generate(request))
    assert [response.is_final for response in responses] == [False] * (len(responses) - 1) + [True]
    return responses


def context_result(client, request):
    [global_id] = client.enqueue_context([request])
    [response] = client.await_context_responses(timeout=30)
    assert response.global_id == global_id
    return response


def test_a_stream_has_one_id_and_the_tokens_of_the_whole_output(client, tokenizer):
    before = workers_of(client)["generation-0"]
    stream = generate(client, greedy(PROMPT, 40, streaming=True, client_id=77, cache_salt="cold"))
    after = workers_of(client)["generation-0"]
    [whole] = generate(client, greedy(PROMPT, 40, cache_salt="cold"))

    assert len(stream) == 40
    assert {(response.global_id, response.client_id) for response in stream} == {
        (stream[0].global_id, 77)
    }
    assert whole.global_id > stream[0].global_id
    assert tokens_of(stream) == tokens_of([whole])
    decoded = tokenizer.decode(tokens_of(stream), skip_special_tokens=True)
    assert text_of(stream) == whole.result.text == decoded.replace("\ufffd", "")

    cold = stream[-1].result.usage
    warm = whole.result.usage
    assert (cold.context_worker, cold.generation_worker) == ("context-0", "generation-0")
    assert (cold.prompt_tokens, cold.output_tokens, cold.cached_tokens, warm.cached_tokens) == (
        40,
        40,
        0,
        32,
    )
    block_bytes = 16 * 2 * 2 * 2 * 16 * 2  # tokens, layers, K and V, heads, head size, bfloat16
    assert (
        cold.kv_bytes_moved
        == after["kv_bytes_received"] - before["kv_bytes_received"]
        == 3 * block_bytes
    )
    assert warm.kv_bytes_moved == block_bytes
    assert after["prefill_tokens"] == before["prefill_tokens"]


def test_text_chat_and_token_prompts_agree(client, tokenizer):
    messages = [{"role": "user", "content": "naïve café"}]
    text = tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True, greeting=3
    )
    by_ids = greedy(tokenizer.encode(text))
    by_text = replace(by_ids, input_token_ids=None, prompt=text)
    by_chat = replace(
        by_ids, input_token_ids=None, messages=messages, chat_template_kwargs={"greeting": 3}
    )
    assert (
        len(
            {
                tuple(tokens_of(each))
                for each in client.run([by_ids, by_text, by_chat], timeout=60).values()
            }
        )
        == 1
    )


def test_a_seed_fixes_the_output_and_no_seed_varies_it(client):
    requests = [
        greedy(PROMPT, sampling=SamplingConfig(temperature=1.5, seed=seed))
        for seed in (7, 7, 8, None, None)
    ]
    outputs = [tuple(tokens_of(each)) for each in client.run(requests, timeout=60).values()]
    assert outputs[0] == outputs[1]
    assert len(set(outputs)) == 4


def test_output_options(client):
    tokens = tokens_of(generate(client, greedy(PROMPT, 3)))
    options = {
        "streaming": True,
        "return_all_generated_tokens": True,
        "include_input_in_output": True,
    }
    stream = generate(client, greedy(PROMPT, 3, **options))
    assert [tokens_of([each]) for each in stream] == [
        [*PROMPT, *tokens[:length]] for length in (1, 2, 3)
    ]


def test_an_output_ends_at_the_models_limit(client):
    [response] = generate(client, greedy([5] * 509, max_tokens=None))
    assert (len(tokens_of([response])), response.result.finish_reason) == (3, FinishReason.LENGTH)


def test_end_ids_stop_words_and_the_pad_id(client, tokenizer):
    tokens = tokens_of(generate(client, greedy(PROMPT, 40)))
    at = next(
        at
        for at in range(3, 40)
        if tokens[at] not in tokens[:at] and tokenizer.decode(tokens[at]).isalnum()
    )
    for options, reason, which in [
        ({"end_id": tokens[at], "ignore_eos": False}, FinishReason.END_ID, None),
        ({"stop_token_ids": [tokens[at]]}, FinishReason.STOP_WORDS, [tokens[at]]),
        (
            {"stop_words": [tokens[at - 1 : at + 1]]},
            FinishReason.STOP_WORDS,
            tokens[at - 1 : at + 1],
        ),
        (
            {"stop_token_ids": [tokens[at]], "max_tokens": at + 1},
            FinishReason.STOP_WORDS,
            [tokens[at]],
        ),
    ]:
        [response] = generate(client, replace(greedy(PROMPT, 40), **options))
        assert tokens_of([response]) == tokens[: at + 1]
        assert (response.result.finish_reason, response.result.stop_reason) == (reason, which)
    padded = generate(client, greedy(PROMPT, at + 1, pad_id=tokens[at]))
    assert text_of(padded) == text_of(generate(client, greedy(PROMPT, at)))


@pytest.mark.parametrize("length", [1, 2])
def test_a_stop_string_on_the_first_token_or_across_the_hand_off(cluster, client, length):
    for start in range(1, 200):
        stream = generate(client, greedy([start, 7, 9], 2, streaming=True))
        if all(response.result.text for response in stream):
            break
    wait_until_clean(client)  # the sender may count a transfer after the request has ended
    stop = text_of(stream[:length])
    sent = workers_of(client)["context-0"]["kv_bytes_sent"]
    with cancels_must_reach(cluster, "generation-0"):
        stopped = generate(client, greedy([start, 7, 9], 400, streaming=True, stop=[stop]))
    assert tokens_of(stopped) == tokens_of(stream[:length])
    assert text_of(stopped) == ""
    assert (stopped[-1].result.finish_reason, stopped[-1].result.stop_reason) == (
        FinishReason.STOP_WORDS,
        stop,
    )
    wait_until_clean(client)
    assert (workers_of(client)["context-0"]["kv_bytes_sent"] > sent) == (length == 2)


def test_phase_by_phase_equals_merged_and_params_work_once(client):
    request = greedy(PROMPT, 200, sampling=SamplingConfig(temperature=1, seed=3))
    first = context_result(client, request)
    assert first.is_final
    assert first.result.finish_reason is None
    continuation = request.for_generation(first.result.context_phase_params)

    with pytest.raises(InvalidRequestError, match=r"differs .* in max_tokens"):
        client.enqueue_generation([replace(continuation, max_tokens=5)])
    with pytest.raises(InvalidRequestError, match="unknown"):
        client.enqueue_generation(
            [request.for_generation(replace(first.result.context_phase_params, opaque_state=b"x"))]
        )
    with pytest.raises(InvalidRequestError, match="twice"):
        client.enqueue_generation([continuation, continuation])
    assert client.enqueue_generation([continuation], [first.global_id]) == [first.global_id]
    with pytest.raises(InvalidRequestError, match="used already"):
        client.enqueue_generation([continuation])

    [rest] = client.await_generation_responses(timeout=30)
    merged = generate(client, request)
    assert (tokens_of([first, rest]), text_of([first, rest])) == (
        tokens_of(merged),
        text_of(merged),
    )


def test_a_context_result_that_ends_the_request_has_no_params(client):
    result = context_result(client, greedy(PROMPT, 1)).result
    assert (result.finish_reason, result.context_phase_params) == (FinishReason.LENGTH, None)


def test_a_client_sees_and_cancels_only_its_own(cluster, client):
    with cluster.client() as stranger:
        with frozen(client, "generation-0"):
            one, two = client.enqueue([greedy(PROMPT, 300), greedy(PROMPT, 2)])
            stranger.cancel(one)
        wait_for(lambda: client.num_responses_ready() == 2)
        assert stranger.num_responses_ready() == 0
        assert stranger.await_responses([one, two], timeout=0.05) == []
    assert client.await_responses([]) == []
    assert [response.global_id for response in client.await_responses(two)] == [two]
    assert [response.result.finish_reason for response in client.await_responses()] == [
        FinishReason.LENGTH
    ]
    assert client.await_responses() == []  # nothing is running, so it does not wait for ever
    assert client.can_enqueue()


def test_cancelling_at_any_stage_gives_one_final_response(cluster, client):
    requests = [greedy(range(start, start + 100), 400, streaming=True) for start in range(1, 100)]
    with cancels_must_reach(cluster, "generation-0"):
        with frozen(client, "generation-0"):  # so that at least one is cancelled before its end
            global_ids = client.enqueue(requests)
            client.cancel(global_ids[-1])
        responses = []
        for global_id in reversed(global_ids[:-1]):
            responses += client.await_responses(timeout=0)
            client.cancel(global_id)
        while more := client.await_responses():
            responses += more
    finals = [response for response in responses if response.is_final]
    assert sorted(response.global_id for response in finals) == global_ids
    assert FinishReason.CANCELLED in {response.result.finish_reason for response in finals}


@pytest.mark.parametrize("repeats", [False, True])
def test_a_late_collector_gets_the_whole_output_in_fewer_responses(client, repeats, monkeypatch):
    monkeypatch.setattr(client_mailboxes, "MAX_CLIENT_BYTES", 10_000)
    whole = generate(client, greedy(PROMPT, 400))
    client.enqueue([greedy(PROMPT, 400, streaming=True, return_all_generated_tokens=repeats)])
    wait_for(lambda: not any(worker["requests"] for worker in workers_of(client).values()))
    with pytest.raises(OverloadedError, match="collect them"):
        client.enqueue([greedy(PROMPT)])
    responses = client.await_responses()
    counted = responses[-1:] if repeats else responses
    assert (tokens_of(counted), text_of(counted)) == (tokens_of(whole), text_of(whole))
    assert len(responses) < 200
    assert responses[-1].result.usage.output_tokens == 400


def test_large_calls_are_refused(client, monkeypatch):
    with pytest.raises(InvalidRequestError, match="65536 global IDs"):
        client.await_responses(range(65537))
    monkeypatch.setattr(limits, "MAX_HELD_BYTES", 1 << 20)
    with pytest.raises(OverloadedError, match="1 MiB of large requests"):
        client.enqueue([Request(prompt="a" * (2 << 20))])


@pytest.mark.parametrize("limit", ["MAX_TOTAL_BYTES", "idle"])
def test_the_server_drops_what_a_client_leaves_uncollected(cluster, client, monkeypatch, limit):
    client.enqueue([greedy(PROMPT)])
    wait_for(client.num_responses_ready)
    clients = cluster._grpc_server._clients
    if limit == "idle":
        monkeypatch.setattr(clients._idle, "_clock", lambda: math.inf)
    else:
        monkeypatch.setattr(client_mailboxes, limit, 0)
    wait_for(lambda: client._token not in clients._mailboxes)


def test_a_refused_call_is_freed_without_the_cycle_collector(client, monkeypatch):
    mailboxes = WeakSet()
    monkeypatch.setattr(server, "Mailbox", lambda: mailboxes.add(mailbox := Mailbox()) or mailbox)
    gc.disable()
    try:
        for _ in range(5):
            with pytest.raises(InvalidRequestError, match="context length"):
                generate(client, greedy([200] * 20_000))
        wait_for(lambda: len(mailboxes) <= 1)  # a pool's thread may keep its latest work
    finally:
        gc.enable()


def test_a_stream_that_is_not_read_is_cut_off(cluster, client, monkeypatch):
    monkeypatch.setattr(limits, "STALL_LIMIT_S", 0.2)
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    request = greedy(
        [200] * 100,
        400,
        streaming=True,
        return_all_generated_tokens=True,
        include_input_in_output=True,
    )
    with grpc.insecure_channel(cluster.grpc_address, small_window) as channel:
        stream = BatonStub(channel).Generate(protobuf.request_to_proto(request))
        next(stream)
        assert len(tokens_of(generate(client, greedy(PROMPT)))) == 12
        wait_for(lambda: not cluster._grpc_server.has_pending_responses)
        with pytest.raises(grpc.RpcError, match="not read") as cut_off:
            list(stream)
    assert cut_off.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_leaving_a_stream_a_deadline_and_closing_all_cancel(cluster, client):
    long = greedy([1], 500, streaming=True)
    with frozen(client, "generation-0"), cancels_must_reach(cluster, "generation-0"):
        stream = client.generate(long)
        client.cancel(next(stream).global_id)
    assert list(stream)[-1].result.finish_reason is FinishReason.CANCELLED
    wait_until_clean(client)  # the client hears of a cancel before the workers do

    with cluster.client() as leaving:
        context_result(leaving, long)
        assert workers_of(client)["context-0"]["kv_blocks"]["in_use"] == 1
    wait_until_clean(client)

    # Only a cancellation can end a request while the worker is frozen.
    with frozen(client, "generation-0"), cancels_must_reach(cluster, "generation-0"):
        with pytest.raises(TimeoutError):
            client.run([long] * 50, timeout=0.01)
        assert client.num_responses_ready() == 0
        wait_for(lambda: not num_requests(client))
        with pytest.raises(TimeoutError):
            list(client.generate(long, timeout=0.01))
        wait_for(lambda: not num_requests(client))

        # That deadline may have passed before the request arrived. This stream has begun.
        stream = client.generate(long)
        next(stream)
        assert num_requests(client)
        stream.close()
        wait_for(lambda: not num_requests(client))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (Request(), "empty"),
        (Request(prompt=""), "empty"),
        (Request(prompt="a", input_token_ids=[1]), "only one"),
        (greedy([1] * 512), "maximum context length is 512"),
        (Request(prompt="a" * 5_000_000), "maximum context length"),
        (Request(prompt="a" * (17 << 20)), "limit"),
        (greedy([1, 300]), "token ID 300"),
        (greedy([-1]), "token ID -1"),
        (greedy([1], 0), "max_tokens"),
        (greedy([1], end_id=300), "end_id"),
        (greedy([1], stop=[""]), "stop"),
        (greedy([1], priority=1.5), "priority"),
        (greedy([1], priority=math.nan), "priority"),
        (greedy([1], allotted_time_ms=math.inf), "allotted_time_ms"),
        (greedy([1], stop_words=[[1, 300]]), "stop_words"),
        (greedy([1], sampling=SamplingConfig(temperature=math.nan)), "temperature"),
        (greedy([1], sampling=SamplingConfig(top_p=1.5)), "top_p"),
        (greedy([1], sampling=SamplingConfig(repetition_penalty=0)), "repetition_penalty"),
        (greedy([1], sampling=SamplingConfig(min_tokens=13)), "min_tokens"),
        (Request(messages=[{"content": "x"}]), "role"),
        (Request(messages=[{"role": "user", "content": ""}] * 10_001), "more than 10000"),
        (
            Request(
                messages=[{"role": "user", "content": "x"}],
                chat_template_kwargs={"chat_template": "y"},
            ),
            "may not",
        ),
    ],
)
def test_a_bad_request_is_refused_and_starts_nothing(client, bad, message):
    with pytest.raises(InvalidRequestError, match=message):
        list(client.generate(bad))
    with pytest.raises(InvalidRequestError, match=message):
        client.enqueue([greedy(PROMPT), bad])
    assert client.await_responses() == []


def test_the_async_client_gives_the_same_outputs(cluster, client):
    request = greedy(PROMPT, streaming=True)

    async def in_three_ways():
        async with AsyncClient(cluster.grpc_address) as other:
            streamed = [response async for response in other.generate(request)]
            [ran] = (await other.run([request], timeout=30)).values()
            await other.enqueue_context([request], worker=0)
            phases = await other.await_context_responses(timeout=30, worker=0)
            await other.enqueue_generation(
                [request.for_generation(phases[0].result.context_phase_params)]
            )
            while more := await other.await_generation_responses():
                phases += more
            with pytest.raises(InvalidRequestError, match="empty"):
                await anext(other.generate(Request()))
            return [tokens_of(each) for each in (streamed, ran, phases)]

    assert asyncio.run(in_three_ways()) == [tokens_of(generate(client, request))] * 3


def test_both_clients_have_the_same_methods():
    assert [name for name in dir(Client) if name[0] != "_"] == [
        name for name in dir(AsyncClient) if name[0] != "_"
    ]


def test_health_reflection_and_status_codes(cluster):
    with grpc.insecure_channel(cluster.grpc_address) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service="baton.v1.Baton")
        )
        assert health.status == health_pb2.HealthCheckResponse.SERVING
        assert "baton.v1.Baton" in ProtoReflectionDescriptorDatabase(channel).get_services()
        for request, code in [
            (pb.Request(input_token_ids=[1], type=9), grpc.StatusCode.INVALID_ARGUMENT),
            (pb.Request(prompt="a" * (17 << 20)), grpc.StatusCode.RESOURCE_EXHAUSTED),
        ]:
            with pytest.raises(grpc.RpcError) as refusal:
                list(BatonStub(channel).Generate(request))
            assert refusal.value.code() == code


def test_the_http_port_is_not_mistaken_for_grpc(cluster):
    with (
        Client(cluster.http_url.removeprefix("http://")) as client,
        pytest.raises(UnavailableError, match="gRPC"),
    ):
        client.status()
