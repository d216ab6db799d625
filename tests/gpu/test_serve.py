"""The main job: `baton serve` with a context and a generation worker, against one mixed worker.

The model has Llama-3-8B's shape. With `device: cuda`, KV can only move over NCCL.
"""

import json
import os
import random
import signal
import urllib.request
from dataclasses import replace

import pytest

from baton import Client, SamplingConfig
from benchmarks.gpu import workloads
from benchmarks.gpu.cluster import serving
from benchmarks.gpu.model_folder import numbered_tokenizer
from benchmarks.model_specs import change_spec
from tests.gpu.sizes import by_size
from tests.support.clusters import greedy, tokens_of, wait_for, workers_of
from tests.support.pipeline import TINY_SPEC

SIZE = by_size(
    replace(workloads.FULL, pool_tokens=16384),  # other tests share the card
    tiny=replace(workloads.TINY, spec=change_spec(TINY_SPEC, num_layers=1, max_positions=48)),
)
SPEC = SIZE.spec
TIMEOUT_S = by_size(120, tiny=1200)
SAMPLED = SamplingConfig(temperature=0.9, top_p=0.95, repetition_penalty=1.2, seed=1)


def make_request(length, max_tokens, **options):
    return greedy(
        random.Random(length).choices(range(SPEC.vocab_size), k=length), max_tokens, **options
    )


NUM_TOKENS = by_size(24, tiny=4)
GREEDY = make_request(by_size(2500, tiny=40), NUM_TOKENS)  # its KV takes several staging buffers
REQUESTS = [GREEDY, make_request(1, NUM_TOKENS), make_request(33, NUM_TOKENS, sampling=SAMPLED)]
LONG_STREAM = make_request(
    by_size(300, tiny=20), by_size(400, tiny=10), sampling=SAMPLED, streaming=True
)


def generate_tokens(client, request):
    return tokens_of(client.generate(request, timeout=TIMEOUT_S))


def uncached(request):
    return replace(request, cache_salt=os.urandom(8).hex())


@pytest.fixture(scope="module")
def expected():
    """Returns a lookup of one mixed worker's output for each request, run alone."""
    with serving(SIZE, "mixed", deterministic=True) as mixed, Client(mixed.grpc_address) as client:
        outputs = {
            len(request.input_token_ids): generate_tokens(client, request)
            for request in [*REQUESTS, LONG_STREAM]
        }
    assert len({tuple(tokens) for tokens in outputs.values()}) == len(REQUESTS) + 1
    return lambda request: outputs[len(request.input_token_ids)]


@pytest.fixture(scope="module")
def split(expected):
    """Starts after the mixed worker has gone, since a card need not hold three copies."""
    with serving(SIZE, "split", deterministic=True) as addresses:
        yield addresses


@pytest.fixture
def client(split):
    with Client(split.grpc_address) as opened:
        yield opened


def check_outputs_across_the_split(client, expected):
    """Checks the outputs, that all the prompts' KV moved, and that none was recomputed."""
    before = workers_of(client)["generation-0"]
    responses = list(client.run(map(uncached, REQUESTS), timeout=TIMEOUT_S).values())
    assert list(map(tokens_of, responses)) == list(map(expected, REQUESTS))
    block_bytes = 16 * SPEC.num_layers * 2 * SPEC.num_kv_heads * SPEC.head_dim * 2
    for request, [response] in zip(REQUESTS, responses, strict=True):
        usage = response.result.usage
        assert (usage.context_worker, usage.generation_worker) == ("context-0", "generation-0")
        assert usage.kv_bytes_moved == -(-len(request.input_token_ids) // 16) * block_bytes
    assert workers_of(client)["generation-0"]["prefill_tokens"] == before["prefill_tokens"]


def test_grpc_outputs_equal_one_mixed_workers(client, expected):
    check_outputs_across_the_split(client, expected)


@pytest.mark.parametrize("stream", [False, True])
def test_http_outputs_equal_one_mixed_workers(split, client, expected, stream):
    body = {
        "model": "random",
        "prompt": GREEDY.input_token_ids,
        "max_tokens": NUM_TOKENS,
        "temperature": 0,
        "ignore_eos": True,
        "cache_salt": f"stream {stream}",
        "stream": stream,
    }
    received = workers_of(client)["generation-0"]["kv_bytes_received"]
    without_proxies = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxies.open(
        f"{split.http_url}/v1/completions", json.dumps(body).encode(), TIMEOUT_S
    ) as reply:
        lines = [line.removeprefix(b"data: ") for line in reply]
    text = "".join(
        json.loads(line)["choices"][0]["text"] for line in lines if line.startswith(b"{")
    )
    assert text == numbered_tokenizer(SPEC.vocab_size).decode(expected(GREEDY))
    assert workers_of(client)["generation-0"]["kv_bytes_received"] > received


def kill_with_a_request(client, name, pid):
    """Kills a worker once it has a request. It is already frozen, so the request cannot leave."""
    try:
        wait_for(lambda: workers_of(client)[name]["requests"], timeout_s=5)
    finally:
        os.kill(pid, signal.SIGKILL)


def check_replacement(client, name, expected):
    def is_replaced():
        worker = workers_of(client)[name]
        return worker["restarts"] == 1 and worker["state"] == "ready"

    wait_for(is_replaced, TIMEOUT_S)
    check_outputs_across_the_split(client, expected)


def test_a_stream_is_the_same_through_a_kill_of_its_generation_worker(client, expected):
    pid = workers_of(client)["generation-0"]["pid"]
    stream = client.generate(LONG_STREAM, timeout=TIMEOUT_S)
    responses = [next(stream) for _ in range(3)]
    os.kill(pid, signal.SIGSTOP)
    kill_with_a_request(client, "generation-0", pid)
    assert tokens_of([*responses, *stream]) == expected(LONG_STREAM)
    check_replacement(client, "generation-0", expected)


def test_an_output_is_the_same_through_a_kill_of_its_context_worker(client, expected):
    pid = workers_of(client)["context-0"]["pid"]
    os.kill(pid, signal.SIGSTOP)
    [global_id] = client.enqueue([uncached(GREEDY)])
    kill_with_a_request(client, "context-0", pid)
    assert tokens_of(client.await_responses(global_id, timeout=TIMEOUT_S)) == expected(GREEDY)
    check_replacement(client, "context-0", expected)
