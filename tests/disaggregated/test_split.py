"""Real engines and links between a context and a generation worker, against one mixed worker."""

import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from unittest import mock

import pytest

from baton import FinishReason
from baton.messages import Pull, SamplingParams
from generation_worker.role import GenerationRole
from kv_transfer.gloo import GlooTransport
from kv_transfer.transport import TransportError
from model_engine.runner.model_runner import ModelRunner
from tests.support.clusters import wait_for
from tests.support.nccl_standin import build_standin, standin_transport, take_violations
from tests.support.pipeline import (
    MAX_WAIT_S,
    Pipeline,
    check_both_ways,
    check_split_equals_mixed,
    count_kv_bytes,
    layout,
    split_pipeline,
    varied_requests,
    worker,
)

SEVENTEEN_LENGTHS = [1, 15, 16, 17, 31, 32, 33, 48, 50, 64, 70, 90, 100, 128, 129, 150, 200]
TRANSFER_TIMEOUT_S = 2 * MAX_WAIT_S  # Only `skip_seconds` can reach it.


@pytest.fixture(scope="module")
def mixed():
    with Pipeline(layout(mixed=[worker()])) as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def split():
    with split_pipeline(context=worker(max_num_tokens=17)) as pipeline:
        yield pipeline


@pytest.fixture
def skip_seconds(monkeypatch):
    """Returns a function that puts forward the clocks of the pipelines that start after this."""
    skipped = []
    monotonic = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + sum(skipped))
    return skipped.append


def wait_for_stall_check(pipeline, name):
    """Returns once this worker has looked for stalled transfers again."""
    has_checked = threading.Event()
    give_up_stalled = GenerationRole.give_up_stalled

    def record_check(role, timeout_s):
        given_up = give_up_stalled(role, timeout_s)
        if role._name == name:
            has_checked.set()
        return given_up

    with mock.patch.object(GenerationRole, "give_up_stalled", record_check):
        pipeline.run_until(has_checked.is_set)


class Tampering:
    """A factory of gloo transports that pass each KV chunk to `before_send`, which tests set."""

    def __init__(self):
        self.before_send = lambda data: None

    def __call__(self):
        transport = GlooTransport("127.0.0.1")
        connect = transport.connect

        def tampered_connect(address, rank):
            channel = connect(address, rank)
            send = channel.send

            def tampered_send(data, timeout_s):
                # A link's first message only warms it up, and comes from another thread.
                if threading.current_thread().name == "link":
                    self.before_send(data)
                send(data, timeout_s)

            channel.send = tampered_send
            return channel

        transport.connect = tampered_connect
        return transport


@pytest.mark.parametrize(
    ("chunk", "staging_bytes"), [(1, 1), (7, 10_000), (64, 1 << 20), (2048, 1)]
)
def test_split_equals_mixed_at_any_chunk_and_staging_size(mixed, chunk, staging_bytes):
    with split_pipeline(context=worker(max_num_tokens=chunk), staging_bytes=staging_bytes) as split:
        check_split_equals_mixed(split, mixed, varied_requests(chunk, SEVENTEEN_LENGTHS))


@pytest.mark.slow
def test_split_equals_mixed_through_the_nccl_binding(mixed, tmp_path):
    environment = build_standin(tmp_path)
    with split_pipeline(
        new_transport=standin_transport, environment=environment, staging_bytes=10_000
    ) as split:
        check_split_equals_mixed(split, mixed, varied_requests(0, SEVENTEEN_LENGTHS))
    assert take_violations(environment) == []


def test_block_16_chunk_17_and_every_prompt_length_to_49(split, mixed):
    requests = varied_requests(1, range(1, 50))
    assert [split.run([tokenized])[0] for tokenized in requests] == mixed.run(requests)


@pytest.mark.parametrize("max_tokens", [1, 2, 3])
def test_short_outputs_have_exactly_their_length(split, mixed, max_tokens):
    requests = varied_requests(max_tokens + 100, [20], max_tokens=max_tokens)
    before = split.stats("context-0").kv_bytes_sent
    [tokens] = split.run(requests)
    assert len(tokens) == max_tokens
    assert [tokens] == mixed.run(requests)
    assert split.stats("context-0").kv_bytes_sent - before == (
        0 if max_tokens == 1 else count_kv_bytes(requests)
    )


def test_a_first_token_that_ends_a_prompt_of_one_chunk_moves_nothing(split, mixed):
    [tokenized] = varied_requests(200, [17])
    [reference] = mixed.run([tokenized])
    before = split.stats("context-0").kv_bytes_sent
    for ending, reason in [
        ({"end_ids": reference[:1]}, FinishReason.END_ID),
        ({"stop_words": [reference[:1]]}, FinishReason.STOP_WORDS),
    ]:
        [global_id] = split.submit([replace(tokenized, **ending)])
        assert split.tokens([global_id]) == [reference[:1]]
        assert split.responses[global_id].result.finish_reason is reason
        split.wait_until_clean()
    assert split.stats("context-0").kv_bytes_sent == before


@contextmanager
def last_chunk_held(monkeypatch, prompt):
    """Holds up the step that samples the prompt's first token, until the `with` block ends."""
    resume = threading.Event()
    collect = ModelRunner.collect
    launch = ModelRunner.launch
    plans = {}

    def recording_launch(runner, plan):
        plans[runner] = plan
        launch(runner, plan)

    def waiting_collect(runner):
        if any(
            chunk.sampling_metadata and chunk.sampling_metadata.position == len(prompt)
            for chunk in plans[runner].chunks
        ):
            resume.wait()
        return collect(runner)

    monkeypatch.setattr(ModelRunner, "launch", recording_launch)
    monkeypatch.setattr(ModelRunner, "collect", waiting_collect)
    try:
        yield
    finally:
        resume.set()


@pytest.mark.parametrize(
    "then", ["continues", "first token ends it", "cancel", "link breaks", "slow step"]
)
def test_finished_chunks_arrive_before_the_first_token(mixed, monkeypatch, skip_seconds, then):
    [tokenized] = varied_requests(202, [100])
    tampering = Tampering()
    [reference] = mixed.run([tokenized])
    # These are the full blocks of three chunks of 30 tokens.
    early_bytes = count_kv_bytes(
        [replace(tokenized, prompt_token_ids=tokenized.prompt_token_ids[:80])]
    )
    if then == "first token ends it":
        tokenized = replace(tokenized, end_ids=reference[:1])
        reference = reference[:1]

    def cut(data):
        raise TransportError("cut")

    with split_pipeline(
        worker(max_num_tokens=30),
        new_transport=tampering,
        transfer_timeout_seconds=TRANSFER_TIMEOUT_S,
    ) as split:
        with last_chunk_held(monkeypatch, tokenized.prompt_token_ids):
            [global_id] = split.submit([tokenized])
            split.run_until(lambda: split.stats("generation-0").kv_bytes_received == early_bytes)
            assert split.stats("context-0").prefill_tokens == 90
            if then == "cancel":
                split.dispatcher.cancel(global_id, owner=None)
                reference = []
            elif then == "link breaks":
                tampering.before_send = cut
            elif then == "slow step":
                skip_seconds(TRANSFER_TIMEOUT_S + 1)
                wait_for_stall_check(split, "generation-0")
        assert split.tokens([global_id]) == [reference]
        split.wait_until_clean()
        generation = split.stats("generation-0")
    assert generation.kv_bytes_received == (
        count_kv_bytes([tokenized]) if then in ("continues", "slow step") else early_bytes
    )
    assert generation.prefill_tokens == (20 if then == "link breaks" else 0)


def test_stop_rules_reach_across_the_hand_off(split, mixed):
    [tokenized] = varied_requests(201, [40])
    [reference] = mixed.run([tokenized])
    assert split.run([replace(tokenized, stop_words=[reference[:2]])]) == [reference[:2]]

    held_open = replace(tokenized, end_ids=reference[:1], sampling=SamplingParams(min_tokens=4))
    [tokens] = split.run([held_open])
    assert [tokens] == mixed.run([held_open])
    assert len(tokens) > 4
    assert reference[0] not in tokens[:4]


def test_corrupted_bytes_change_the_output(mixed):
    requests = varied_requests(2, [60])
    tampering = Tampering()
    with split_pipeline(generation=worker(reuse=False), new_transport=tampering) as split:
        [intact] = split.run(requests)
        tampering.before_send = lambda data: data[1::2].bitwise_xor_(0x80)  # every number's sign
        [corrupted] = split.run(requests)
    assert [intact] == mixed.run(requests)
    assert corrupted[0] == intact[0]  # the context worker's own token
    assert corrupted[1:] != intact[1:]


def test_seven_generation_blocks_serve_prompts_of_exactly_four_and_three(mixed):
    requests = varied_requests(3, [64, 48], max_tokens=20)
    with split_pipeline(generation=worker(pool_tokens=7 * 16)) as split:
        assert split.run(requests) == mixed.run(requests)


@pytest.mark.parametrize("num_stages", [1, 2])
def test_a_request_cancelled_in_transfer_cannot_write_to_the_next_ones_blocks(mixed, num_stages):
    first, second = varied_requests(4, [64, 64])
    tampering = Tampering()
    held = []
    resume = threading.Event()
    config = layout(
        [worker(), worker()], [worker(pool_tokens=5 * 16, pipeline_parallel_size=num_stages)]
    )
    with Pipeline(config, new_transport=tampering) as split:
        tampering.before_send = lambda data: (
            len(held) == num_stages or (held.append(data), resume.wait())
        )
        [cancelled] = split.submit([first], worker=1)
        split.run_until(lambda: len(held) == num_stages)
        split.dispatcher.cancel(cancelled, owner=None)
        assert split.tokens(split.submit([second], worker=0)) == mixed.run([second])

        # The two KV chunks that were offered now arrive, for blocks that have since cached the
        # second request's prompt.
        resume.set()
        all_bytes = count_kv_bytes(
            [replace(first, prompt_token_ids=first.prompt_token_ids[:32]), second]
        )
        split.run_until(lambda: split.stats("generation-0").kv_bytes_received == all_bytes)
        assert split.run([second]) == mixed.run([second])
        assert split.stats("generation-0").kv_bytes_received == all_bytes


@pytest.mark.parametrize("fault", ["breaks", "freezes"])
@pytest.mark.slow
def test_a_failed_link_costs_a_recompute_and_not_the_output(mixed, fault):
    requests = varied_requests(5, [40, 70])
    tampering = Tampering()
    thaw = threading.Event()

    def fail(data):
        if fault == "freezes":
            thaw.wait()
        raise TransportError("cut")

    # If a healthy transfer also takes this long, check_kv_moves_again only tries once more.
    with split_pipeline(new_transport=tampering, transfer_timeout_seconds=0.5) as split:
        tampering.before_send = fail
        tokens = [split.tokens(split.submit([tokenized]))[0] for tokenized in requests]
        assert tokens == mixed.run(requests)
        assert split.stats("generation-0").prefill_tokens == 110
        thaw.set()
        split.wait_until_clean()

        tampering.before_send = lambda data: None
        check_kv_moves_again(split, mixed)


def check_kv_moves_again(split, mixed):
    seeds = count(1000)

    def moves_kv():
        requests = varied_requests(next(seeds), [40])
        before = split.stats("generation-0").kv_bytes_received
        assert split.run(requests) == mixed.run(requests)
        return split.stats("generation-0").kv_bytes_received - before == count_kv_bytes(requests)

    wait_for(moves_kv, timeout_s=MAX_WAIT_S)


def test_a_frozen_peer_delays_no_other_pair(mixed):
    stuck, other = varied_requests(10, [64, 64])
    tampering = Tampering()
    sending = threading.Event()
    thaw = threading.Event()
    with Pipeline(layout([worker()], [worker(), worker()]), new_transport=tampering) as split:
        tampering.before_send = lambda data: sending.is_set() or (sending.set(), thaw.wait())
        stuck_ids = split.submit([stuck])
        split.run_until(sending.is_set)
        assert split.tokens(split.submit([other])) == mixed.run([other])
        assert [split.stats(f"generation-{index}").kv_bytes_received for index in (0, 1)] == [
            0,
            count_kv_bytes([other]),
        ]
        thaw.set()
        assert split.tokens(stuck_ids) == mixed.run([stuck])


@pytest.mark.parametrize("transport", ["gloo", "nccl"])
@pytest.mark.slow
def test_two_workers_send_to_each_other_at_once(mixed, transport, tmp_path):
    requests = varied_requests(11, [100, 100])
    tampering = Tampering()
    both_sending = threading.Barrier(2, timeout=MAX_WAIT_S)
    options = {"new_transport": tampering}
    if transport == "nccl":
        options = {"new_transport": standin_transport, "environment": build_standin(tmp_path)}
    # Each KV chunk is held until one is on its way in the other direction too.
    tampering.before_send = lambda data: both_sending.wait()
    with Pipeline(layout(mixed=[worker(), worker()]), **options) as pair:
        check_both_ways(pair, mixed, requests)
    if transport == "nccl":
        assert take_violations(options["environment"]) == []


def test_non_finite_kv_leaves_the_cache_and_its_request_runs_elsewhere(mixed):
    requests = varied_requests(12, [60])
    tampering = Tampering()
    with split_pipeline(new_transport=tampering) as split:
        tampering.before_send = lambda data: data.fill_(0xFF)  # NaN in every dtype
        [global_id] = split.submit(requests)
        assert split.tokens([global_id]) == mixed.run(requests)
        assert split.responses[global_id].result.usage.generation_worker == "context-0"
        split.wait_until_clean()
        assert split.stats("generation-0").kv_blocks.cached == 0

        tampering.before_send = lambda data: None
        [global_id] = split.submit(requests)  # into the blocks that held the NaNs
        assert split.tokens([global_id]) == mixed.run(requests)
        assert split.responses[global_id].result.usage.generation_worker == "generation-0"


def test_a_pause_of_the_orchestrator_leaves_the_link_working(mixed, skip_seconds):
    delayed, later = varied_requests(8, [40, 70])
    with split_pipeline(transfer_timeout_seconds=TRANSFER_TIMEOUT_S) as split:
        held = []
        context_submit = split.workers["context-0"].submit
        global_ids = split.submit([delayed])
        split.run_until(lambda: True)
        split.workers["context-0"].submit = held.extend  # The pull is not relayed.
        split.run_until(lambda: any(isinstance(command, Pull) for command in held))
        skip_seconds(TRANSFER_TIMEOUT_S + 1)
        assert split.tokens(global_ids) == mixed.run([delayed])
        assert split.stats("generation-0").prefill_tokens == 40

        split.workers["context-0"].submit = context_submit
        context_submit(held)
        assert split.run([later]) == mixed.run([later])
        assert split.stats("generation-0").kv_bytes_received == count_kv_bytes([later])


def test_generation_recomputes_after_the_lease_runs_out(mixed, skip_seconds):
    [tokenized] = varied_requests(13, [42], max_tokens=30)
    lease_s = 2 * MAX_WAIT_S  # Only `skip_seconds` can reach it.
    with Pipeline(layout([worker()], [worker()], lease_seconds=lease_s)) as split:
        request = split.prefill(tokenized, worker=0)
        [[first]] = split.all_responses.values()
        split.run_until(lambda: split.stats("context-0").kv_blocks.in_use)
        skip_seconds(lease_s)
        split.wait_until_clean()

        [ticket] = split.dispatcher.submit([request], worker=0)
        [rest] = split.tokens([ticket.global_id])
        assert [first.result.output_token_ids[0] + rest] == mixed.run([tokenized])
        split.wait_until_clean()
        assert split.stats("generation-0").prefill_tokens > 0
        assert split.stats("generation-0").kv_bytes_received == 0


@pytest.mark.slow
def test_a_step_that_never_ends_stops_the_heartbeat(monkeypatch):
    thaw = threading.Event()
    with Pipeline(layout(mixed=[worker()], step_timeout_seconds=2)) as pipeline:
        monkeypatch.setattr(
            "model_engine.runner.model_runner.ModelRunner.run",
            lambda runner, plan: thaw.wait() and [0],
        )
        with pytest.raises(TimeoutError, match="step"):
            pipeline.run(varied_requests(9, [5]))
        thaw.set()


def test_uneven_pools_of_every_role_give_each_request_its_own_output(mixed):
    config = layout(
        [worker(max_num_tokens=9), worker()], [worker(pool_tokens=256), worker()], [worker()]
    )
    requests = varied_requests(6, SEVENTEEN_LENGTHS * 2)
    with Pipeline(config) as pipeline:
        pipeline.run(varied_requests(7, [30, 40, 50]))
        assert pipeline.run(requests) == mixed.run(requests)
        assert all(pipeline.stats(name).steps for name in pipeline.workers)
