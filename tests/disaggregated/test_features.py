"""Every feature gives the same results mixed, split, in two phases and after a failover."""

import threading
from dataclasses import replace

import pytest

from baton import RequestType
from baton.config import (
    ConditionalDisaggConfig,
    DynamicBatchConfig,
    SchedulerConfig,
    SpeculativeConfig,
)
from baton.messages import BeamStep, PromptScores, Token
from model_engine.structured_outputs.grammar_manager import LLGuidanceMatcher
from tests.support.features import (
    FEATURES,
    FEATURES_WITHOUT_EFFECT,
    PLAIN,
    PROMPT,
    by_sequence,
    completion,
    seeded_sampling,
)
from tests.support.heads import Heads
from tests.support.models import save_blurred_copy
from tests.support.pipeline import MAX_WAIT_S, worker
from tests.support.serving import Serving

pytestmark = pytest.mark.slow


STREAMS = {name: replace(request, streaming=True) for name, request in FEATURES.items()}
each_feature = pytest.mark.parametrize("name", FEATURES)


@pytest.fixture(scope="module")
def mixed(folder):
    with Serving(folder, mixed=[worker(reuse=False)]) as serving:
        yield serving


@pytest.fixture(scope="module")
def split(folder):
    with Serving(
        folder, context=[worker(max_num_tokens=24)], generation=[worker(), worker()]
    ) as serving:
        yield serving


@pytest.fixture(scope="module")
def expected(mixed):
    """Returns each feature's results from one worker with no prefix cache and no other request."""
    return {name: by_sequence(mixed.serve([request])[0]) for name, request in STREAMS.items()}


@each_feature
def test_the_feature_makes_a_difference_if_it_should(mixed, expected, name):
    is_plain = expected[name] == by_sequence(mixed.serve([replace(PLAIN, streaming=True)])[0])
    assert is_plain == (name in FEATURES_WITHOUT_EFFECT)


@each_feature
def test_split_and_then_from_the_cache(split, expected, name):
    request = replace(STREAMS[name], cache_salt=name)
    [cold] = split.serve([request])
    [warm] = split.serve([request])
    assert by_sequence(cold) == by_sequence(warm) == expected[name]
    assert cold[-1].result.usage.kv_bytes_moved > 0


@each_feature
@pytest.mark.parametrize("position", [1, 3])
def test_after_the_generation_worker_dies(split, expected, name, position):
    global_id = split.start(STREAMS[name])
    dead = split.kill_at(
        lambda event: isinstance(event, Token | BeamStep) and event.position == position
    )
    responses = split.finish(global_id)
    assert by_sequence(responses) == expected[name]
    assert dead.startswith("generation")
    assert responses[-1].result.usage.generation_worker != dead
    split.restore(dead)


@pytest.mark.parametrize("name", ["prompt log-probs", "sequences", "beams"])
def test_after_the_context_worker_dies_in_the_prompt(split, expected, name):
    global_id = split.start(STREAMS[name])
    dead = split.kill_at(lambda event: isinstance(event, PromptScores) and event.start > 0)
    assert (dead, by_sequence(split.finish(global_id))) == ("context-0", expected[name])
    split.restore(dead)


@pytest.mark.parametrize("roles", [["mixed"], ["context", "generation"]])
def test_all_at_once_in_pools_too_small_for_them(folder, expected, roles):
    with Serving(
        folder, **{role: [worker(pool_tokens=704, max_num_tokens=50)] for role in roles}
    ) as crowded:
        assert list(map(by_sequence, crowded.serve(STREAMS.values()))) == list(expected.values())


def test_all_at_once_and_again_with_a_host_tier_tuned_batches_and_local_prefill(folder, expected):
    tuning = DynamicBatchConfig(enable_batch_size_tuning=True, enable_max_num_tokens_tuning=True)
    scheduler = SchedulerConfig(
        context_chunking_policy="EQUAL_PROGRESS", dynamic_batch_config=tuning
    )
    small = worker(
        pool_tokens=704, host_bytes=1 << 20, max_num_tokens=50, scheduler_config=scheduler
    )
    local = ConditionalDisaggConfig(max_local_prefill_length=20)
    salted = [replace(request, cache_salt=name) for name, request in STREAMS.items()]
    with Serving(
        folder, context=[small], generation=[small], conditional_disagg_config=local
    ) as crowded:
        for _ in range(2):
            responses = crowded.serve(salted)
            assert list(map(by_sequence, responses)) == list(expected.values())
        assert crowded.stats("generation-0").host_blocks.cached > 0
    assert {stream[-1].result.usage.context_worker for stream in responses} == {
        "context-0",
        "generation-0",
    }


def test_all_at_once_from_one_pipeline_to_another_with_other_blocks(folder, expected):
    context, generation = (
        worker(pipeline_parallel_size=2, max_num_tokens=50, tokens_per_block=size)
        for size in (16, 24)
    )
    with Serving(folder, context=[context], generation=[generation]) as stages:
        assert list(map(by_sequence, stages.serve(STREAMS.values()))) == list(expected.values())


def test_all_at_once_with_tensor_ranks_split_as_mixed(folder):
    results = []
    for roles, chunk in (["mixed"], 256), (["context", "generation"], 50):
        with Serving(
            folder,
            **{role: [worker(tensor_parallel_size=2, max_num_tokens=chunk)] for role in roles},
        ) as serving:
            results.append(list(map(by_sequence, serving.serve(STREAMS.values()))))
    assert results[0] == results[1]


@pytest.mark.parametrize("kind", ["NGram", "DraftTarget", "Lookahead", "Medusa", "Eagle"])
def test_with_speculation_alone_crowded_and_after_a_death(folder, expected, tmp_path, kind):
    draft_model = str(save_blurred_copy(folder, tmp_path)) if kind == "DraftTarget" else None
    if kind in ("Medusa", "Eagle"):
        # The tree is so wide that random heads are sometimes right.
        config = Heads(kind, folder, tmp_path).config(max_branches=23, max_depth=1)
    else:
        config = SpeculativeConfig(
            decoding_type=kind, speculative_model=draft_model, adaptive=False
        )
    speculating = worker(pool_tokens=704, max_num_tokens=50, speculative_config=config)
    with Serving(folder, context=[worker()], generation=[speculating] * 2) as split:
        assert {
            name: by_sequence(split.serve([request])[0]) for name, request in STREAMS.items()
        } == expected
        assert list(map(by_sequence, split.serve(STREAMS.values()))) == list(expected.values())
        stats = split.stats("generation-0")
        assert 0 < stats.accepted_draft_tokens < stats.draft_tokens

        global_ids = list(map(split.start, STREAMS.values()))
        split.kill_at(lambda event: isinstance(event, Token) and event.follows_draft)
        assert [by_sequence(split.finish(global_id)) for global_id in global_ids] == list(
            expected.values()
        )
    with Serving(folder, mixed=[speculating]) as mixed:
        assert list(map(by_sequence, mixed.serve(STREAMS.values()))) == list(expected.values())


@pytest.mark.parametrize(
    "name", [name for name, request in FEATURES.items() if not request.return_all_generated_tokens]
)
def test_in_two_phases(split, expected, name):
    first = split.finish(split.start(replace(STREAMS[name], type=RequestType.CONTEXT_ONLY)))
    second = split.finish(
        split.start(STREAMS[name].for_generation(first[-1].result.context_phase_params))
    )
    results = sorted(
        by_sequence(first) + by_sequence(second), key=lambda result: result.sequence_index
    )
    assert [output_fields(result) for result in results] == [
        output_fields(result) for result in expected[name]
    ]


def output_fields(result):
    return (
        result.sequence_index,
        result.output_token_ids,
        result.text,
        result.tool_calls,
        result.log_probs,
    )


def test_four_sequences_cost_one_prefill_and_one_transfer(split):
    def cost(num_sequences):
        before = sum(split.stats(name).prefill_tokens for name in split.workers)
        results = split.results(
            completion(
                seeded_sampling(num_return_sequences=num_sequences), cache_salt=f"n={num_sequences}"
            )
        )
        assert len({tuple(result.output_token_ids[0]) for result in results}) == num_sequences
        after = sum(split.stats(name).prefill_tokens for name in split.workers)
        return after - before, results[-1].usage.kv_bytes_moved

    assert cost(4) == cost(1) == (len(PROMPT), 3 * 16 * 2 * 2 * 2 * 16 * 2)


@pytest.mark.parametrize(("slow_part", "num_first_tokens"), [("_compile", 0), ("_follow", 3)])
def test_a_worker_keeps_serving_beside_a_slow_grammar(
    mixed, expected, monkeypatch, slow_part, num_first_tokens
):
    may_end = threading.Event()
    work = getattr(LLGuidanceMatcher, slow_part)
    monkeypatch.setattr(
        LLGuidanceMatcher,
        slow_part,
        lambda *arguments: may_end.wait(MAX_WAIT_S) and work(*arguments),
    )
    # Every mask now counts as slow.
    monkeypatch.setattr("model_engine.structured_outputs.grammar_manager.MAX_INLINE_S", -1)
    guided = mixed.start(STREAMS["JSON schema, several times"])
    assert by_sequence(mixed.finish(mixed.start(STREAMS["beams"]))) == expected["beams"]
    # The mask of a sequence's first token comes with the compilation.
    assert len(mixed.all_responses[guided]) <= num_first_tokens
    may_end.set()
    assert by_sequence(mixed.finish(guided)) == expected["JSON schema, several times"]
