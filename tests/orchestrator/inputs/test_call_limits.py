"""Limits that count a whole call, and the work that its prompts share."""

import asyncio
import random
import threading
import time
import tracemalloc
from collections import Counter
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import pytest

from baton import InvalidRequestError, OutputConfig, Request
from baton.messages import Prefill, RequestKey
from orchestrator.frontends.openai.requests import CompletionRequest, parse_body
from orchestrator.inputs import input_processor as input_processor_module
from orchestrator.inputs import logits_rules
from orchestrator.inputs.request_grammar import build_request_grammar
from orchestrator.ipc.codec import encode_commands
from orchestrator.service.input_runner import InputRunner
from orchestrator.utils import thread_pools
from orchestrator.utils.gc_tuning import reduce_gc_pauses
from orchestrator.utils.thread_pools import HUGE_BYTES, map_in_pool
from tests.support.features import completion, seeded_sampling
from tests.support.input_processors import make_input_processor
from tests.support.models import save_tiny_model

VOCAB_SIZE = 49_152
CONTEXT = 8192
# These are the limits that the docs state.
MAX_QUEUE_TOKENS = 4_194_304
MAX_PROMPT_TOKENS = 3_145_728  # of a call with several prompts
MAX_LOG_PROBS = 4_000_000
MAX_BULK_BYTES = 384 << 20
MAX_SEQUENCES = 65_536

LABELS = [f"label {number}" for number in range(5000)]
BAD_WORDS = [f"word {number}" for number in range(1024)]
BIASES = {str(token_id): 1 for token_id in range(49_000)}


@pytest.fixture(scope="module")
def input_processor(tmp_path_factory):
    """An input processor with the default model's vocabulary size and context length."""
    folder = save_tiny_model(tmp_path_factory.mktemp("tiny"), max_position_embeddings=CONTEXT)
    input_processor = make_input_processor(folder, max_seq_len=CONTEXT)
    yield replace(input_processor, limits=replace(input_processor.limits, vocab_size=VOCAB_SIZE))
    input_processor.grammar_checker.close()


def parse_requests(**body):
    return parse_body(msgspec.json.encode(body), CompletionRequest).to_requests()


def admit(input_processor, requests):
    # asyncio.run would spend seconds on the result's repr.
    with closing(asyncio.new_event_loop()) as loop:
        runner = InputRunner(input_processor, MAX_QUEUE_TOKENS)
        return loop.run_until_complete(runner.process_call(requests))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (
            {"logprobs": 100, "max_tokens": 8000, "ignore_eos": True},
            "log_probs.* 4040000.*at most 4 prompts",
        ),
        ({"logprobs": 100, "max_tokens": None, "ignore_eos": True}, "log_probs could come to"),
        ({"logit_bias": BIASES}, "384 MiB, most of it for logit_bias.*at most 684 prompts"),
        ({"logprobs": 100, "max_tokens": None, "min_tokens": 8000}, "log_probs could come to"),
        (
            {"prompt": [[1] * 8000] * 400},
            "3152000 tokens.* 3145728 .*max_queue_tokens.*at most 393 prompts",
        ),
    ],
)
def test_a_list_of_prompts_is_refused_by_its_total(input_processor, body, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        admit(input_processor, parse_requests(**{"prompt": ["a"] * 1024} | body))


def test_one_request_has_the_same_limit_on_log_probs(input_processor):
    request = completion(
        seeded_sampling(num_return_sequences=40), max_tokens=1000, output=OutputConfig(log_probs=99)
    )
    assert admit(input_processor, [request])
    with pytest.raises(InvalidRequestError, match="log_probs could come to 4004000"):
        admit(input_processor, [replace(request, max_tokens=1001)])
    assert admit(input_processor, [replace(request, max_tokens=None)])  # it may well end early


def test_a_call_is_refused_by_its_number_of_sequences(input_processor):
    with pytest.raises(InvalidRequestError, match="65664 sequences"):
        admit(input_processor, [completion(seeded_sampling(num_return_sequences=128))] * 513)


def test_what_prompts_share_is_worked_out_once_and_their_seeds_still_differ(
    input_processor, monkeypatch
):
    calls = Counter()

    def count(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *arguments: calls.update([name]) or real(*arguments)
        )

    count(logits_rules, "_build_bias")
    count(logits_rules, "_build_bad_words")
    count(input_processor_module, build_request_grammar.__name__)
    count(input_processor.grammar_checker, "compile")
    body = {"guided_json": {"enum": LABELS}, "bad_words": BAD_WORDS, "logit_bias": {"5": 1}}
    entries = admit(input_processor, parse_requests(prompt=["a"] * 400, **body))
    names = ["_build_bias", "_build_bad_words", build_request_grammar.__name__, "compile"]
    assert calls == dict.fromkeys(names, 1)
    assert len({id(entry.tokenized.logits_rules) for entry in entries}) == 1
    assert len({entry.tokenized.sampling.seed for entry in entries}) == 400


def test_requests_of_one_call_keep_their_own_settings(input_processor):
    entries = admit(input_processor, [completion(bad_words=[[number]]) for number in range(50)])
    bad_words = [entry.tokenized.logits_rules.bad_words for entry in entries]
    assert bad_words == [[[number]] for number in range(50)]


def test_the_checkpoints_bad_words_join_a_requests_own(input_processor):
    banning = replace(input_processor, model_bad_words=[[7], [8, 9]])
    assert banning.process_request(completion()).tokenized.logits_rules.bad_words == [[7], [8, 9]]
    rules = banning.process_request(completion(bad_words=[[5]])).tokenized.logits_rules
    assert rules.bad_words == [[7], [8, 9], [5]]


def test_calls_take_turns_on_a_thread_and_a_cancelled_one_costs_no_more():
    done = []
    has_begun = threading.Event()

    def work(item):
        has_begun.set()
        time.sleep(0.002)
        done.append(item)

    async def run():
        long = asyncio.create_task(map_in_pool(HUGE_BYTES + 1, work, ["long"] * 10_000))
        await asyncio.to_thread(has_begun.wait)
        await map_in_pool(HUGE_BYTES + 1, work, ["short"])
        long.cancel()
        await map_in_pool(HUGE_BYTES + 1, work, ["after"])
        await map_in_pool(HUGE_BYTES + 1, work, ["last"])

    asyncio.run(run())
    assert done[-2:] == ["after", "last"]
    assert len(done) < 10_000


def test_huge_requests_get_a_third_of_the_time_while_the_server_is_in_use(monkeypatch):
    clock = SimpleNamespace(now=100.0)

    def advance(seconds):
        clock.now += seconds

    monkeypatch.setattr(
        thread_pools, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=advance)
    )
    monkeypatch.setattr(thread_pools, "_huge_throttle", thread_pools._Throttle())

    async def seconds_for_ten(is_in_use):
        began_at = clock.now
        for _ in range(10):
            if is_in_use:
                thread_pools.mark_server_busy()
            await thread_pools.run_in_pool(HUGE_BYTES + 1, lambda: advance(0.1))
        return clock.now - began_at

    assert asyncio.run(seconds_for_ten(is_in_use=False)) == pytest.approx(1)
    assert asyncio.run(seconds_for_ten(is_in_use=True)) == pytest.approx(3)


def pick_fields(rng, choices):
    names = rng.sample(sorted(choices), rng.randint(1, 4))
    return {name: rng.choice(choices[name]) for name in names}


def random_http_call(rng):
    prompt = rng.choice(["a", "a relay " * 40, [1], [2] * 300, [3] * 8000])
    num_prompts = rng.choice([1, 3, 100, 400, 1024])
    if len(prompt) * num_prompts > 4_000_000:  # which would pass the limit on a body
        num_prompts = 500
    choices = {
        "max_tokens": [1, 200, 8000, None],
        "n": [4, 40, 128],
        "logprobs": [0, 5, 100],
        "prompt_logprobs": [0, 100],
        "ignore_eos": [True],
        "min_tokens": [1, 150],
        "truncate_prompt_tokens": [5, -1],
        "logit_bias": [{"5": 1}, BIASES],
        "bad_words": [BAD_WORDS],
        "guided_choice": [LABELS[:500]],
        "stop": [["s" * 256] * 64],
        "cache_salt": ["s" * 1024],
        "retention": [{"ranges": [{"start": start, "end": start + 1} for start in range(256)]}],
    }
    body = pick_fields(rng, choices)
    data = msgspec.json.encode(body | {"prompt": [prompt] * num_prompts})
    return lambda: parse_body(data, CompletionRequest).to_requests()


def random_enqueue(rng):
    """Returns a maker of a gRPC call's requests, with fields that HTTP does not have."""
    choices = {
        "max_tokens": [1, 200, 8000, None],
        "sampling": [
            seeded_sampling(num_return_sequences=20),
            seeded_sampling(num_return_sequences=128),
            seeded_sampling(beam_width=16),
        ],
        "output": [
            OutputConfig(context_logits=True),
            OutputConfig(generation_logits=True),
            OutputConfig(log_probs=100),
        ],
        "include_input_in_output": [True],
        "embedding_bias": [[1.0] * VOCAB_SIZE],
        "stop_words": [[[1] * 256] * 64],
        "bad_words": [[[1] * 256] * 1024],
    }
    fields = pick_fields(rng, choices)
    request = Request(input_token_ids=[1] * rng.choice([1, 300, 8000]), **fields)
    num_requests = rng.choice([1, 12, 100, 1000])
    return lambda: [request] * num_requests


def measure_reference_cpu_s():
    """Returns the CPU time of a fixed workload, which is about 0.1 s on a server's core."""
    began_at = time.process_time()
    sum(len(str(number)) for number in range(1_000_000))
    return time.process_time() - began_at


@pytest.mark.parametrize("seed", range(40))
def test_a_call_is_refused_cheaply_or_stays_inside_the_budgets(input_processor, seed):
    rng = random.Random(seed)
    make_requests = (random_enqueue if seed % 3 == 0 else random_http_call)(rng)
    began_at = time.process_time()
    try:
        # This is as in a server. One collection of all the test modules would exceed the limit.
        with reduce_gc_pauses():
            requests = make_requests()
            entries = admit(input_processor, requests)
    except InvalidRequestError:
        refusal_cpu_s = time.process_time() - began_at
        assert refusal_cpu_s < 9 * measure_reference_cpu_s()
        return
    request = requests[0]
    tokenized = entries[0].tokenized
    count = len(entries)
    assert count * len(tokenized.prompt_token_ids) <= MAX_PROMPT_TOKENS
    assert count * tokenized.num_sequences <= MAX_SEQUENCES
    num_outputs = count * tokenized.num_sequences * tokenized.max_tokens
    if request.output.log_probs is not None:
        num_certain = tokenized.max_tokens if request.ignore_eos else request.sampling.min_tokens
        num_tokens = min(request.max_tokens or num_certain, tokenized.max_tokens)
        num_log_probs = (
            count * tokenized.num_sequences * num_tokens * (1 + request.output.log_probs)
        )
        assert num_log_probs <= MAX_LOG_PROBS

    # The call's charge must cover what it sends to a worker, the logits that come back, and what it
    # allocates.
    charged = sum(entry.bulk_bytes for entry in entries)
    assert charged <= MAX_BULK_BYTES
    # A plain request is not charged for this much, because max_queue_size bounds it.
    allowance = count * (8192 + 16 * len(tokenized.prompt_token_ids))
    sent = count * len(encode_commands([Prefill(RequestKey(1, 0), tokenized)]))
    logit_rows = (
        num_outputs * request.output.generation_logits
        + count * len(tokenized.prompt_token_ids) * request.output.context_logits
    )
    assert sent + logit_rows * 4 * VOCAB_SIZE <= charged + allowance
    tracemalloc.start()
    try:
        entry = input_processor.process_request(request)
        allocated, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert allocated <= entry.bulk_bytes + allowance / count + 32 * len(tokenized.prompt_token_ids)
