"""Which requests the input processor refuses, and which limits it puts on the others."""

import asyncio
import math
import threading
from dataclasses import replace

import pytest

from baton import GuidedDecoding, InvalidRequestError, OutputConfig, OverloadedError, ToolConfig
from baton.messages import TokenizedRequest
from orchestrator.dispatch.request_table import MAX_BULK_BYTES
from orchestrator.inputs.structured_outputs import grammar_checker
from orchestrator.service.input_runner import InputRunner
from tests.support import post_processors
from tests.support.dispatching import ScriptedCluster
from tests.support.features import (
    PROMPT,
    STRICT_TOOL,
    TOOL,
    chat,
    completion,
    guided,
    seeded_sampling,
)
from tests.support.input_processors import make_input_processor
from tests.support.models import VOCAB_SIZE, save_tiny_model
from tests.support.pipeline import new_request

BEAMS = seeded_sampling(beam_width=2)
DIGIT = GuidedDecoding(regex="[0-9]")
TOOLS = ToolConfig(tools=[TOOL])
UNENFORCEABLE = {
    "type": "function",
    "function": {"name": "f", "parameters": {"properties": {"a": {"$dynamicRef": "#a"}}}},
}


@pytest.fixture(scope="module")
def input_processor(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("tiny"), max_position_embeddings=1024)
    input_processor = make_input_processor(
        folder, post_processors.SETTINGS, max_seq_len=1024, num_blocks=64
    )
    yield input_processor
    input_processor.grammar_checker.close()


def chained_schema(length):
    links = {
        str(index): {"properties": {"a": {"$ref": f"#/$defs/{index + 1}"}}}
        for index in range(length)
    }
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


def nested_schema(depth):
    return {"type": "array", "items": nested_schema(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        (completion(seeded_sampling(num_return_sequences=0)), "num_return_sequences"),
        (completion(seeded_sampling(num_return_sequences=129)), "num_return_sequences"),
        (
            completion(seeded_sampling(num_return_sequences=8), max_tokens=108),
            "num_return_sequences at 8.*room for 107",
        ),
        (completion(seeded_sampling(beam_width=17)), "beam_width.*max_beam_width, 16"),
        (
            completion(seeded_sampling(beam_width=2, num_return_sequences=3)),
            "num_return_sequences is 3",
        ),
        (completion(seeded_sampling(beam_width=2, top_k=5)), "top_k.*beam_width"),
        (completion(seeded_sampling(beam_width=2, temperature=0.5)), "temperature.*beam_width"),
        (completion(seeded_sampling(beam_width=2, length_penalty=math.nan)), "length_penalty"),
        (completion(seeded_sampling(length_penalty=2)), "length_penalty needs beam_width"),
        (completion(BEAMS, guided_decoding=DIGIT), "beam_width.*guided_decoding"),
        (completion(BEAMS, stop=["a"]), "beam_width.*stop"),
        (chat("a", sampling=BEAMS, tools=TOOLS), "beam_width.*tools"),
        (chat("a", ignore_eos=True, tools=ToolConfig(tools=[STRICT_TOOL])), "tools.*ignore_eos"),
        (completion(tools=TOOLS), "tools.*messages"),
        (
            completion(seeded_sampling(min_tokens=2), guided_decoding=DIGIT),
            "guided_decoding.*min_tokens",
        ),
        (completion(guided_decoding=DIGIT, end_id=5), "guided_decoding.*end_id"),
        (guided(), "guided_decoding needs exactly one"),
        (guided(regex="a", json_object=True), "guided_decoding needs exactly one"),
        (guided(regex="(a"), "regex cannot be followed"),
        (guided(regex="a\\"), "regex.*backslash"),
        (guided(choice=[]), "choice"),
        (guided(grammar="root ::= missing"), "grammar cannot be followed"),
        (guided(json_schema={"not": {"multipleOf": 2}}), "json_schema.*multipleOf"),
        (
            guided(json_schema={"$ref": "http://example.invalid/schema"}),
            "json_schema cannot be followed",
        ),
        (guided(json_schema=chained_schema(1000)), "json_schema.*chained too deeply"),
        (
            chat("a", tools=ToolConfig(tools=[UNENFORCEABLE], name="f")),
            r"^tools.* cannot be followed: at #/properties/a, .*dynamicRef",
        ),
        (guided(json_schema=nested_schema(64)), "json_schema is nested more than 64"),
        (guided(json_schema={"description": "a" * (128 << 10)}), "json_schema has .* characters"),
        (completion(embedding_bias=[0.0] * 7), "embedding_bias has 7 numbers.*300"),
        (completion(embedding_bias=[1e39] * VOCAB_SIZE), "embedding_bias"),
        (completion(logit_bias={VOCAB_SIZE: 1}), "logit_bias"),
        (completion(logit_bias={1: 101}), "logit_bias"),
        (completion(bad_words=[[]]), "bad_words"),
        (completion(bad_words=[[1, -1]]), "bad_words"),
        (completion(bad_strings=["a"] * 1025), "bad_strings"),
        (completion(seeded_sampling(no_repeat_ngram_size=-1)), "no_repeat_ngram_size"),
        (completion(seeded_sampling(top_p_min=0.1)), "top_p_min needs top_p_decay"),
        (completion(seeded_sampling(top_p_decay=0.5, top_p_reset_id=VOCAB_SIZE)), "top_p_reset_id"),
        (completion(position_ids=[]), "position_ids has 0 entries"),
        (completion(position_ids=[1024] * len(PROMPT)), "position_ids"),
        (
            completion(logits_post_processors=["os:system"]),
            "logits_post_processors.*has broken, only_even, parrot",
        ),
        (completion(output=OutputConfig(log_probs=101)), "log_probs"),
        (
            completion(output=OutputConfig(normalize_log_probs=True)),
            "normalize_log_probs needs log_probs",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field(input_processor, wrong, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        asyncio.run(InputRunner(input_processor).process_call([completion(), wrong]))


def test_a_grammar_that_takes_too_long_is_refused_and_the_next_is_checked(
    input_processor, monkeypatch
):
    def check(**form):
        input_processor.check_grammar(input_processor.process_request(guided(**form)))

    long_chain = "".join(f'r{index} ::= "a" r{index + 1}\n' for index in range(6000))
    with monkeypatch.context() as patch:
        patch.setattr(grammar_checker, "MAX_COMPILE_S", 0.1)
        with pytest.raises(InvalidRequestError, match=r"regex.*too complex to compile in 0\.1 s"):
            check(regex="a?" * 30_000)
        with pytest.raises(InvalidRequestError, match=r"grammar.*too complex"):
            check(grammar=f'root ::= r0\n{long_chain}r6000 ::= "b"')
    check(json_schema=nested_schema(62))
    check(json_schema=chained_schema(100))


def test_with_no_max_tokens_sequences_divide_the_pool(input_processor):
    request = completion(seeded_sampling(num_return_sequences=8), max_tokens=None)
    assert input_processor.process_request(request).tokenized.max_tokens == 9 * 16 - 37


def test_an_output_ends_at_the_models_last_position(input_processor):
    request = completion(position_ids=[1020] * len(PROMPT))
    assert input_processor.process_request(request).tokenized.max_tokens == 4


def test_logits_have_a_limit(input_processor):
    wide = replace(input_processor, limits=replace(input_processor.limits, vocab_size=1 << 20))
    output = OutputConfig(context_logits=True, generation_logits=True)
    largest = completion(output=output, max_tokens=64 - len(PROMPT))
    assert wide.process_request(largest).bulk_bytes == 256 << 20
    with pytest.raises(
        InvalidRequestError, match=r"context_logits and generation_logits.*65 rows.*256 MiB"
    ):
        wide.process_request(completion(output=output, max_tokens=65 - len(PROMPT)))


def test_bulky_requests_wait_their_turn():
    def bulky():
        return new_request(TokenizedRequest([1], 4))._replace(bulk_bytes=MAX_BULK_BYTES // 2)

    cluster = ScriptedCluster()
    with pytest.raises(InvalidRequestError, match="768 MiB"):
        cluster.submit([bulky(), bulky(), bulky()])
    first, _ = cluster.submit([bulky(), bulky()])
    with pytest.raises(OverloadedError, match="512 MiB are in flight"):
        cluster.submit([bulky()])
    cluster.cancel(first.global_id, None)
    assert cluster.submit([bulky()])


def test_grammars_that_are_being_compiled_keep_no_other_request_waiting(
    input_processor, monkeypatch
):
    may_end = threading.Event()
    monkeypatch.setattr(
        input_processor.grammar_checker, "compile", lambda grammar: may_end.wait(60)
    )

    async def admit_plain_after_guided():
        runner = InputRunner(input_processor)
        slow = [asyncio.create_task(runner.process_call([guided(regex="a")])) for _ in range(8)]
        await asyncio.sleep(0.05)
        await runner.process_call([completion()])
        await runner.process_call(
            [completion(embedding_bias=[0.0] * VOCAB_SIZE, bad_strings=["a" * 256] * 99)]
        )
        finished = [task.done() for task in slow]
        may_end.set()
        await asyncio.gather(*slow)
        return finished

    assert asyncio.run(admit_plain_after_guided()) == [False] * 8
