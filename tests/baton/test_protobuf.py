"""Requests and responses survive the conversion to protobuf, and bad ones are refused by name."""

import struct
import subprocess
import sys
from dataclasses import fields
from typing import get_args

import numpy as np
import pytest
from msgspec import msgpack

from baton import (
    Adapter,
    Beam,
    ContextPhaseParams,
    Draft,
    Embeddings,
    EncoderInput,
    FinishReason,
    GuidedDecoding,
    Image,
    InvalidRequestError,
    Logits,
    LogProb,
    OutputConfig,
    Pooling,
    PromptTable,
    Request,
    RequestType,
    Response,
    Result,
    Retention,
    RetentionRange,
    SamplingConfig,
    Timings,
    ToolCall,
    ToolConfig,
    Usage,
    protobuf,
)
from baton.inputs import PoolingMethod
from baton.v1 import baton_pb2 as pb

PARAMS = ContextPhaseParams(global_id=2**52, first_tokens=[7], opaque_state=b"\x00\xff")
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
EVERY_FIELD = Request(
    input_token_ids=[1, 2, 3],
    prompt="",
    messages=[
        {"role": "user", "content": "é"},
        {"role": "user", "content": "", "name": "n"},
        {"role": "assistant", "content": "", "tool_calls": [CALL], "reasoning_content": "r"},
        {"role": "tool", "content": "1", "tool_call_id": "c"},
        {
            "role": "user",
            "content": [{"type": "image"}, {"type": "text", "text": ""}, {"type": "image"}],
        },
    ],
    images=[Image(data=b"\x89PNG"), Image(embeddings=b"\0" * 8, grid=(0, 2))],
    encoder_input=EncoderInput(
        token_ids=[0],
        features=b"",
        output_length=0,
        cross_attention_mask=[False, True],
        skip_cross_attention=True,
    ),
    language="",
    pooling=Pooling(method="none", normalize=False, truncate=True),
    text_pair="",
    token_type_ids=[0, 0, 1],
    chat_template_kwargs={"depth": 3, "nested": [0.5, None, True, {"a": "b"}]},
    max_tokens=0,
    sampling=SamplingConfig(
        temperature=0.0,
        top_k=0,
        top_p=0.1,
        min_p=0.3,
        seed=-(2**63),
        min_tokens=2,
        top_p_decay=0.0,
        top_p_reset_id=0,
        num_return_sequences=0,
        beam_width=0,
        length_penalty=0.0,
        early_stopping="never",
    ),
    tools=ToolConfig(
        tools=[{"z": 1, "a": {}}],
        choice="required",
        name="",
        parallel_calls=False,
        allowed_names=["f"],
    ),
    separate_reasoning=True,
    position_ids=[0, 5, 2],
    truncate_prompt_tokens=7,
    output=OutputConfig(log_probs=0, prompt_log_probs=3, context_logits=True, encoder_output=True),
    guided_decoding=GuidedDecoding(json_schema={"z": 2**60, "a": 1.0}, regex="", choice=[""]),
    bad_words=[[1, 2]],
    bad_strings=["b"],
    embedding_bias=[0.1, float("-inf")],
    logit_bias={3: -0.1},
    logits_post_processors=["p"],
    draft=Draft(token_ids=[1], verify_only=True, logits=b"", acceptance_threshold=0.0),
    adapter=Adapter(task_id=0, config=b"{}", weights=b"\0"),
    prompt_table=PromptTable(width=0, data=b""),
    end_id=0,
    pad_id=0,
    ignore_eos=True,
    stop=["a"],
    stop_token_ids=[4],
    stop_words=[[5, 6], [7]],
    streaming=True,
    return_all_generated_tokens=True,
    include_input_in_output=True,
    client_id=0,
    cache_salt="salt",
    retention=Retention(
        ranges=[RetentionRange(start=1, end=0, priority=0, duration_ms=0.0), RetentionRange()],
        generated_priority=0,
    ),
    return_timings=True,
    priority=0.0,
    allotted_time_ms=1.5,
    type=RequestType.GENERATION_ONLY,
    context_phase_params=PARAMS,
)
USAGE = Usage(
    prompt_tokens=3,
    cached_tokens=0,
    output_tokens=1,
    kv_bytes_moved=2**40,
    context_worker="c",
    generation_worker="",
)
LOG_PROB = LogProb(token_id=1, log_prob=-0.1, rank=2, top={9: -0.01, 1: -0.1})
LOGITS = Logits(vocab_size=2, data=struct.pack("<4f", 1, 2, 3, 4))
EVERY_OUTPUT = Result(
    output_token_ids=[[1]],
    text="",
    is_final=False,
    timings=Timings(arrival_time=1.5e9, first_token_ms=0.0, reused_blocks=2),
    sequence_index=2,
    is_sequence_final=True,
    decoding_iterations=1,
    beams=[
        Beam(text="b", score=-1.5),
        Beam(text="", score=0, finish_reason=FinishReason.STOP_WORDS, stop_reason=[0]),
    ],
    reasoning="r",
    tool_calls=[ToolCall(index=1, id="c", name="f", arguments="{")],
    log_probs=[[LOG_PROB], []],
    cum_log_probs=[-0.1, 0],
    generation_logits=[LOGITS],
    prompt_log_probs=[LOG_PROB],
    context_logits=LOGITS,
    embeddings=Embeddings(width=2, data=LOGITS.data),
)


def test_logits_read_as_rows_and_as_a_matrix():
    assert list(LOGITS) == np.asarray(LOGITS).tolist() == [[1, 2], [3, 4]]


def test_the_sample_request_sets_every_field():
    names = [field.name for field in fields(Request)]
    assert [name for name in names if getattr(EVERY_FIELD, name) == getattr(Request(), name)] == []


@pytest.mark.parametrize(
    "original",
    [
        Request(prompt="x"),
        EVERY_FIELD,
        Request(encoder_input=EncoderInput(), images=[Image()]),
        *(Request(pooling=Pooling(method=method)) for method in (None, *get_args(PoolingMethod))),
    ],
)
def test_a_request_survives_protobuf_and_msgpack(original):
    data = protobuf.request_to_proto(original).SerializeToString()
    assert protobuf.request_from_proto(pb.Request.FromString(data)) == original
    assert msgpack.decode(msgpack.encode(original), type=Request) == original


@pytest.mark.parametrize(
    "outcome",
    [
        {"error": "broken"},
        {"error": "impossible", "is_invalid": True},
        {"result": EVERY_OUTPUT},
        {"client_id": 0, "result": Result(output_token_ids=[[]], text="", is_final=False)},
        {
            "result": Result(
                output_token_ids=[[1]],
                text="",
                is_final=True,
                context_phase_params=PARAMS,
                usage=USAGE,
            )
        },
        *(
            {
                "result": Result(
                    output_token_ids=[[1]],
                    text="é",
                    is_final=True,
                    finish_reason=reason,
                    stop_reason=stop,
                )
            }
            for reason in FinishReason
            for stop in ("x", [0])
        ),
    ],
)
def test_a_response_survives_protobuf(outcome):
    response = Response(global_id=5, **outcome)
    data = protobuf.response_to_proto(response).SerializeToString()
    assert protobuf.response_from_proto(pb.Response.FromString(data)) == response


@pytest.mark.parametrize(
    "wrong",
    [
        {"input_token_ids": [2**40]},
        {"max_tokens": "3"},
        {"prompt": "\ud800"},
        {"messages": [{"rol": "user"}]},
        {"type": "x"},
        {"embedding_bias": []},
        {"token_type_ids": []},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
        {"images": [b"a file"]},
        {"images": [Image(grid=(1, 2, 3))]},
        {"encoder_input": EncoderInput(cross_attention_mask=[])},
        {"pooling": Pooling(method="max")},
        {"sampling": SamplingConfig(early_stopping="soon")},
        {"guided_decoding": GuidedDecoding(choice="ab")},
    ],
)
def test_a_value_that_cannot_be_sent_is_named(wrong):
    with pytest.raises(InvalidRequestError, match=next(iter(wrong))):
        protobuf.request_to_proto(Request(**wrong))


@pytest.mark.parametrize(
    ("message", "refusal"),
    [
        ({"messages": [{"content": "a", "parts": [{"type": "image"}]}]}, "content or parts"),
        ({"messages": [{"parts": [{}] * 5001}] * 2}, "more than 10000 parts"),
        ({"images": [{}] * 10_001}, "images has more than"),
        ({"pooling": {"method": 9}}, "pooling.method"),
    ],
)
def test_a_message_that_stands_for_no_request_is_refused(message, refusal):
    with pytest.raises(InvalidRequestError, match=refusal):
        protobuf.request_from_proto(pb.Request(**message))


def test_clients_import_without_what_their_machines_lack():
    missing = ["torch", "ray", "numpy", "transformers"]
    script = f"import sys; sys.modules.update(dict.fromkeys({missing})); from baton import *"
    subprocess.run([sys.executable, "-c", script], check=True)
