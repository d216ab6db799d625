"""Batch invariance: the bits of a request's logits depend only on the model and the request."""

from dataclasses import replace

import pytest
import torch

from baton.messages import RequestKey, SamplingParams, TokenizedRequest
from model_engine.request import EngineRequest
from tests.support.engine_harness import Harness, load_decoder, random_prompt
from tests.support.kernel_checks import assert_same_bits

SEEDED = SamplingParams(
    seed=7,
    temperature=0.9,
    top_k=50,
    top_p=0.95,
    repetition_penalty=1.2,
    presence_penalty=0.3,
    frequency_penalty=0.2,
)


@pytest.fixture(scope="module")
def decoder(llama_folder):
    return load_decoder(llama_folder, torch.bfloat16)


@pytest.fixture(scope="module")
def two_group_decoder(llama_folder, decoder):
    return load_decoder(
        llama_folder, torch.bfloat16, spec=decoder.spec.with_max_windows([500, 512])
    )


@pytest.fixture(scope="module", params=[SamplingParams(), SEEDED], ids=["greedy", "seeded"])
def sampling(request):
    return request.param


@pytest.fixture(scope="module")
def requests(sampling):
    return [
        TokenizedRequest(
            random_prompt(3 + 4 * index, seed=index), 24, replace(sampling, seed=index)
        )
        for index in range(17)
    ]


@pytest.fixture(scope="module")
def references(decoder, requests):
    return [generate_alone(decoder, tokenized) for tokenized in requests]


def generate_alone(decoder, tokenized, **settings):
    return Harness(decoder, **settings).generate([tokenized])[0]


def assert_same_completions(completions, references):
    for index, (completion, reference) in enumerate(zip(completions, references, strict=True)):
        assert completion.token_ids == reference.token_ids, index
        assert_same_bits(torch.stack(completion.logits), torch.stack(reference.logits), index)


def gather_kv(harness, request, group, num_blocks):
    staging = torch.empty(num_blocks * harness.kv.layout.block_bytes[group], dtype=torch.uint8)
    harness.kv.gather(group, request.sequences[0].block_tables[group][:num_blocks], staging)
    return staging


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_decoded_kv_is_bit_equal_to_recomputed_kv(llama_folder, dtype):
    decoder = load_decoder(llama_folder, dtype)
    tokenized = TokenizedRequest(random_prompt(5), max_tokens=100)
    decoding = Harness(decoder, dtype)
    recomputing = Harness(decoder, dtype)
    decoded = decoding.add(tokenized)
    output = [decoding.step()[0].token_id for _ in range(60)]
    recomputed = recomputing.add(tokenized, output)
    recomputing.step()
    assert_same_bits(
        gather_kv(decoding, decoded, 0, 4).view(dtype),
        gather_kv(recomputing, recomputed, 0, 4).view(dtype),
        dtype,
    )


def test_every_prompt_length_across_block_and_chunk_edges(decoder, sampling):
    requests = [
        TokenizedRequest(random_prompt(length, seed=length), 6, sampling) for length in range(1, 50)
    ]
    assert_same_completions(
        [generate_alone(decoder, tokenized, chunk=17) for tokenized in requests],
        [generate_alone(decoder, tokenized) for tokenized in requests],
    )


@pytest.mark.parametrize(
    ("chunk", "tokens_per_block"), [(256, 16), (17, 16), (1, 16), (40, 5), (64, 32)]
)
def test_among_sixteen_others(decoder, requests, references, chunk, tokens_per_block):
    harness = Harness(decoder, num_blocks=320, tokens_per_block=tokens_per_block, chunk=chunk)
    assert_same_completions(harness.generate(requests), references)


def test_from_cache(decoder, requests, references):
    harness = Harness(decoder)
    assert not any(completion.cached_tokens for completion in harness.generate(requests))
    completions = harness.generate(requests)
    assert [completion.cached_tokens for completion in completions] == [
        (len(tokenized.prompt_token_ids) - 1) // 16 * 16 for tokenized in requests
    ]
    assert_same_completions(completions, references)


def test_next_turn_reuses_decoded_blocks(decoder, sampling):
    harness = Harness(decoder)
    first_turn = TokenizedRequest(random_prompt(10), 40, sampling)
    second_turn = TokenizedRequest(
        first_turn.prompt_token_ids + harness.generate([first_turn])[0].token_ids + [1, 2],
        8,
        sampling,
    )
    completions = harness.generate([second_turn])
    assert completions[0].cached_tokens == 48
    assert_same_completions(completions, [generate_alone(decoder, second_turn)])


@pytest.mark.parametrize("reuse", [True, False])
def test_under_preemption(decoder, requests, references, reuse):
    harness = Harness(decoder, num_blocks=24, tokens_per_block=4, chunk=17, reuse=reuse)
    assert_same_completions(harness.generate(requests), references)
    num_prompt_tokens = sum(len(tokenized.prompt_token_ids) for tokenized in requests)
    assert harness.scheduler.prefill_tokens > num_prompt_tokens, "nothing was recomputed"


def test_two_cache_groups(two_group_decoder, requests, references):
    harness = Harness(two_group_decoder, num_blocks=24, tokens_per_block=4, chunk=17)
    pool = harness.scheduler.cache.pools[1]
    # The free list is reversed, because equal block tables would hide a mix-up of the groups.
    pool.release(sorted((pool.take() for _ in range(24)), reverse=True))
    assert_same_completions(harness.generate(requests), references)


@pytest.mark.parametrize("corrupt", [False, True])
def test_generation_continues_from_copied_kv(two_group_decoder, requests, references, corrupt):
    tokenized = requests[-1]
    reference = references[-1]
    context = Harness(two_group_decoder)
    generation = Harness(two_group_decoder)
    source = context.add(tokenized)
    output = [context.step()[0].token_id]

    generation.generate(requests[:3])  # so that the two sides use different blocks
    target = EngineRequest(RequestKey(0, 0), tokenized, [output])
    assert generation.scheduler.reserve(target)
    num_blocks = context.scheduler.cache.blocks_for(len(tokenized.prompt_token_ids))
    for group, table in enumerate(target.sequences[0].block_tables):
        staging = gather_kv(context, source, group, num_blocks)
        generation.kv.scatter(group, table[:num_blocks], staging.zero_() if corrupt else staging)
    generation.scheduler.start_reserved(target, len(tokenized.prompt_token_ids))

    prefilled = generation.scheduler.prefill_tokens
    output += [generation.step()[0].token_id for _ in range(tokenized.max_tokens - 1)]
    assert (output == reference.token_ids) != corrupt
    assert generation.scheduler.prefill_tokens == prefilled
