"""`baton verify` on real workers whose links or devices work, or are faulty in a chosen way."""

import threading
from dataclasses import replace

import pytest
from transformers import AutoConfig

from baton.errors import BatonError, UnavailableError
from baton.messages import RankProcess, SlidingWindow
from benchmarks.model_specs import change_spec
from kv_transfer.gloo import GlooTransport
from kv_transfer.transport import SENDER_RANK, TransportError
from model_engine.kv_cache.slices import KvSlice
from model_engine.models.resolve import build_model_spec
from orchestrator.cli.verify.report import format_report, require_passed
from tests.support.nccl_standin import build_standin, standin_transport, take_violations
from tests.support.pipeline import LONG_TIMEOUT_S, TINY_SPEC, layout, worker
from tests.support.verifying import VerifyPipeline, results_of, run_verify
from worker_process.link_tester import LinkTester
from worker_process.ranks.rank import Rank

pytestmark = pytest.mark.slow


ONLY_PAIR = "context-0 -> generation-0"
PASSED = ("intact", "equal")


class FaultyTransports:
    """Makes gloo transports, some of whose channels misbehave.

    A channel is chosen by the number of its address, counted in the order of opening. On a `hung`
    one no KV chunk is sent, and the receiver's timeout is recorded and then cut short.
    """

    def __init__(self, tampered=None, refused=(), hung=()):
        self.hung_timeouts_s = set()
        self._hung = hung
        self._tampered = tampered or {}
        self._refused = refused
        self._addresses = []

    def __call__(self):
        transport = GlooTransport("127.0.0.1")
        connect = transport.connect
        open_address = transport.open

        def numbered_open():
            self._addresses.append(address := open_address())
            return address

        def faulty_connect(address, rank):
            number = self._addresses.index(address)
            if number in self._refused and rank != SENDER_RANK:
                raise TransportError("Connection refused")
            channel = connect(address, rank)
            send = channel.send
            receive = channel.receive

            def faulty_send(data, timeout_s):
                if is_kv_chunk() and number in self._hung:
                    return
                if is_kv_chunk() and number in self._tampered:
                    self._tampered[number](data)
                send(data, timeout_s)

            def faulty_receive(data, timeout_s):
                if is_kv_chunk() and number in self._hung:
                    self.hung_timeouts_s.add(timeout_s)
                    timeout_s = 0.05
                receive(data, timeout_s)

            channel.send = faulty_send
            channel.receive = faulty_receive
            return channel

        transport.open = numbered_open
        transport.connect = faulty_connect
        return transport


def is_kv_chunk():
    """Tells a KV chunk from a channel's warm-up, which does not run on a link's thread."""
    return threading.current_thread().name == "link"


def flip_a_bit(data):
    data[-1] ^= 1


def swap_halves(data):
    data.copy_(data.roll(len(data) // 2))


@pytest.fixture(scope="module")
def trained(folder):
    """Weights whose outputs depend on the prompt."""
    return {"spec": build_model_spec(AutoConfig.from_pretrained(folder)), "folder": folder}


def with_weights(*sides, **settings):
    return replace(layout(*sides, **settings), load_format="auto")


def test_working_links_pass_between_unlike_blocks_stages_and_pools_with_a_window():
    context = [worker(tokens_per_block=8, pipeline_parallel_size=2), worker(pool_tokens=48)]
    config = layout(context, [worker(tokens_per_block=12), worker()])
    result = run_verify(config, spec=change_spec(TINY_SPEC, windows=(SlidingWindow(20), None)))
    assert result.faults == []
    assert results_of(result) == {
        f"context-{i} -> generation-{j}": PASSED for i in range(2) for j in range(2)
    }
    assert all(outcome.bytes_per_s for outcome in result.outcomes)
    assert "context-0[0,1] context-1 generation-0 generation-1" in format_report(result)


def test_a_link_that_flips_one_bit_a_chunk_is_named_and_the_other_passes():
    result = run_verify(
        layout([worker()], [worker(), worker()]), new_transport=FaultyTransports({1: flip_a_bit})
    )
    assert results_of(result) == {ONLY_PAIR: PASSED, "context-0 -> generation-1": ("CORRUPT", "")}
    with pytest.raises(BatonError) as raised:
        require_passed(result)
    assert str(raised.value) == (
        "context-0 -> generation-1 failed: from rank 0 on 127.0.0.1 to rank 0 on 127.0.0.1, "
        "5 of 40,960 bytes arrived wrong, the first in layer 1, head 1, token 31. "
        "Likely cause: the node's memory, or a damaged installation of torch"
    )
    assert "FAILED: context-0 -> generation-1\n" in format_report(result)
    assert "Every check passed" not in format_report(result)


def test_tensor_2_to_1_passes_the_tolerant_comparison(trained):
    result = run_verify(with_weights([worker(tensor_parallel_size=2)], [worker()]), **trained)
    assert (result.faults, results_of(result)) == ([], {ONLY_PAIR: ("intact", "close")})
    assert result.outcomes[0].num_routes == 2
    assert "Tolerant comparison" in format_report(result)
    assert "Exact comparison" not in format_report(result)


def test_only_the_route_that_misplaces_bytes_is_named():
    config = layout([worker()], [worker(tensor_parallel_size=2)])
    # Address 0 is that of the tensor-parallel group.
    [failure] = run_verify(config, new_transport=FaultyTransports({2: swap_halves})).failures
    [line] = failure.symptom.splitlines()
    assert line.startswith("from rank 0 on 127.0.0.1 to rank 1 on 127.0.0.1, ")
    assert line.endswith("the first in layer 0, head 1, token 0")


def test_a_gather_and_a_scatter_that_are_wrong_alike_are_caught(monkeypatch):
    select = KvSlice._select
    monkeypatch.setattr(
        KvSlice,
        "_select",
        lambda self, group, blocks, tokens: select(self, group, sorted(blocks), tokens),
    )
    assert results_of(run_verify(layout([worker()], [worker()]))) == {ONLY_PAIR: ("CORRUPT", "")}


def test_a_link_that_cannot_be_made_and_one_that_hangs_are_named_and_the_third_passes():
    config = layout([worker()], [worker()] * 3, transfer_timeout_seconds=LONG_TIMEOUT_S + 1)
    transports = FaultyTransports(refused=[0], hung=[1])
    result = run_verify(config, new_transport=transports)
    assert transports.hung_timeouts_s == {config.transfer_timeout_seconds}
    assert list(results_of(result).values()) == [("NO LINK", ""), ("BROKE", ""), PASSED]
    refused, hung = result.failures
    assert refused.symptom.endswith(
        "to rank 0 on 127.0.0.1, the link could not be made: Connection refused"
    )
    assert (refused.subject, hung.subject) == (ONLY_PAIR, "context-0 -> generation-1")
    assert "firewall" in refused.advice
    assert "to rank 0 on 127.0.0.1, the link hung or broke" in hung.symptom


@pytest.mark.parametrize(
    ("deterministic", "sign"), [(True, "token 1 "), (False, "rounding explains up to 0.05")]
)
def test_damage_that_spares_the_pattern_is_caught_in_the_outputs(trained, deterministic, sign):
    config = with_weights([worker()], [worker()], deterministic=deterministic)
    result = run_verify(config, new_transport=FaultyTransports({1: swap_halves}), **trained)
    assert results_of(result) == {ONLY_PAIR: ("intact", "DIFFER")}
    [failure] = result.failures
    assert sign in failure.symptom
    assert "KV is damaged on its way" in failure.advice


def test_a_right_output_fails_if_its_prompt_was_computed_again():
    def cut(data):
        raise TransportError("Connection reset")

    [failure] = run_verify(
        layout([worker()], [worker()]), new_transport=FaultyTransports({1: cut})
    ).failures
    assert failure.symptom == "a prompt's KV did not arrive, and generation-0 computed it again"


@pytest.mark.parametrize(
    "sides", [{"context": [worker()], "generation": [worker()]}, {"mixed": [worker(), worker()]}]
)
def test_a_worker_that_computes_wrongly_is_told_from_a_bad_link(trained, sides):
    with VerifyPipeline(with_weights(**sides), **trained) as cluster:
        runner = next(iter(cluster.workers.values()))._leader.runner
        launch = runner.launch

        def misread(plan):
            chunks = [replace(chunk, token_ids=chunk.token_ids[::-1]) for chunk in plan.chunks]
            launch(replace(plan, chunks=chunks))

        runner.launch = misread
        result = cluster.verify()
    assert {outcome.answers for outcome in result.outcomes} == {"DIFFER"}
    assert all("with no link involved" in failure.advice for failure in result.failures)


@pytest.mark.parametrize("count", [1, 3])
def test_workers_without_links_are_compared_alone(count):
    result = run_verify(layout(mixed=[worker()] * count))
    assert results_of(result) == {
        f"mixed-{i} against mixed-{(i + 1) % count}": ("", "equal") for i in range(count)
    }
    assert "no link to test" in format_report(result)


def test_a_lost_worker_is_named_once_and_the_links_without_it_pass():
    async def die_at_prepare_blocks(step, *arguments):
        if step is LinkTester.prepare_blocks:
            raise UnavailableError("generation-0 was lost: its process ended")
        return await call_working_tester(step, *arguments)

    with VerifyPipeline(layout([worker()] * 2, [worker()] * 2)) as cluster:
        handle = cluster.under_test["generation-0"].handle
        call_working_tester = handle.call_link_tester
        handle.call_link_tester = die_at_prepare_blocks
        result = cluster.verify()
    assert [failure[:2] for failure in result.failures] == [
        (ONLY_PAIR, "generation-0 was lost: its process ended")
    ]
    for index in range(2):
        assert results_of(result)[f"context-{index} -> generation-1"] == PASSED
    assert "not tested" in format_report(result)


def test_sockets_between_nodes_and_another_python_are_only_warnings(monkeypatch):
    with VerifyPipeline(layout([worker()], [worker()])) as cluster:
        remote = cluster.under_test["generation-0"]
        rank = cluster.workers["generation-0"]._leader
        remote.info = replace(remote.info, ranks=(RankProcess(1, "elsewhere"),))
        take_inventory = Rank.take_inventory

        def with_another_python(self):
            return take_inventory(self) | ({"Python": "3.99.0"} if self is rank else {})

        monkeypatch.setattr(Rank, "take_inventory", with_another_python)
        result = cluster.verify()
    assert [(fault.subject, fault.is_failure) for fault in result.faults] == [
        ("Python", False),
        ("RDMA", False),
    ]
    assert "127.0.0.1 -> elsewhere" in format_report(result)
    assert "; 3.99.0 on generation-0\n" in format_report(result)
    require_passed(result)


def test_a_worker_that_dies_as_it_generates_is_named():
    with VerifyPipeline(layout([worker()], [worker()])) as cluster:
        dying = cluster.workers["generation-0"]
        cluster.under_test["generation-0"].handle.send = lambda commands: dying.fail(
            UnavailableError("its rank 1 ended")
        )
        [failure] = cluster.verify().failures
    assert failure[:2] == (ONLY_PAIR, "generation-0 was lost: its rank 1 ended")


def test_it_keeps_to_the_rules_of_nccl(tmp_path):
    environment = build_standin(tmp_path)
    result = run_verify(
        layout([worker()], [worker()]), new_transport=standin_transport, environment=environment
    )
    assert (result.faults, results_of(result)) == ([], {ONLY_PAIR: PASSED})
    assert take_violations(environment) == []
