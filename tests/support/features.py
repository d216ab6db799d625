"""A request for each feature, on the tiny model. A new row here is tested in every layout."""

from dataclasses import replace

import numpy as np

from baton import (
    Adapter,
    Draft,
    GuidedDecoding,
    OutputConfig,
    PromptTable,
    Request,
    Retention,
    RetentionRange,
    SamplingConfig,
    ToolConfig,
)
from benchmarks.model_specs import change_spec
from benchmarks.random_lora import random_lora
from tests.support.models import VOCAB_SIZE
from tests.support.pipeline import TINY_SPEC

PROMPT = [(7 * index) % 290 + 1 for index in range(37)]  # two full blocks and a partly filled one
SCHEMA = {
    "type": "object",
    "properties": {
        "lane": {"enum": [1, 2, 3]},
        "team": {"type": "string", "pattern": "^[a-z]{2,6}$"},
    },
    "required": ["lane", "team"],
    "additionalProperties": False,
}
SET_SCHEMA = {
    "type": "array",
    "items": {"enum": [1, 12, "a", "ab"]},
    "uniqueItems": True,
    "minItems": 4,
}
TOOL = {
    "type": "function",
    "function": {"name": "run", "parameters": {"properties": {"lane": {"enum": [1, 2]}}}},
}
CLOSED_TOOL = {
    "type": "function",
    "function": {
        "name": "run",
        "parameters": {**SCHEMA, "properties": {"lane": {"const": 1}}, "required": ["lane"]},
    },
}
STRICT_TOOL = {"type": "function", "function": TOOL["function"] | {"strict": True}}
CALL = '<tool_call>\n{"name": "run", "arguments": {"lane": 2}}\n</tool_call>'


def seeded_sampling(**settings):
    return SamplingConfig(**{"seed": 5, "temperature": 1.0} | settings)


def completion(sampling=None, **fields):
    return Request(
        **{"input_token_ids": PROMPT, "max_tokens": 14, "sampling": sampling or seeded_sampling()}
        | fields
    )


def chat(content, **fields):
    return Request(
        messages=[{"role": "user", "content": content}],
        **{"max_tokens": 100, "sampling": seeded_sampling()} | fields,
    )


def scripted_chat(script, **fields):
    """Returns a chat request whose output a logits post-processor forces to be `script`."""
    return chat(f"|{script}", logits_post_processors=["parrot"], **fields)


def guided(sampling=None, **form):
    return completion(sampling, max_tokens=200, guided_decoding=GuidedDecoding(**form))


def lora(seed, rank=8):
    config, weights = random_lora(
        change_spec(TINY_SPEC, intermediate_size=112), rank, seed, alpha=rank / 4
    )
    return Adapter(task_id=seed, config=config, weights=weights)


def prompt_table(seed, rows=20):
    return PromptTable(
        width=64,
        data=(np.random.default_rng(seed).standard_normal((rows, 64), np.float32) / 5).tobytes(),
    )


PLAIN = completion()
EVERY_OUTPUT = OutputConfig(
    log_probs=2, prompt_log_probs=1, context_logits=True, generation_logits=True
)
FEATURES = {
    "log-probs": completion(output=OutputConfig(log_probs=3)),
    "normalised log-probs": completion(
        seeded_sampling(top_k=5), output=OutputConfig(log_probs=8, normalize_log_probs=True)
    ),
    "prompt log-probs": completion(output=OutputConfig(prompt_log_probs=2)),
    "context logits": completion(output=OutputConfig(context_logits=True)),
    "generation logits": completion(output=OutputConfig(generation_logits=True)),
    "repeated outputs": completion(output=EVERY_OUTPUT, return_all_generated_tokens=True),
    "sequences": completion(seeded_sampling(num_return_sequences=4), output=EVERY_OUTPUT),
    "sequences that end apart": completion(
        seeded_sampling(num_return_sequences=6), stop_token_ids=list(range(100, 130))
    ),
    "sequences with stop strings": completion(
        seeded_sampling(num_return_sequences=6), stop=list("abcdefghijklmnopqrstuvwxyz")
    ),
    "beams": completion(seeded_sampling(beam_width=4), output=EVERY_OUTPUT),
    "beams that end apart": completion(
        seeded_sampling(
            beam_width=4, num_return_sequences=3, length_penalty=1.5, early_stopping="never"
        ),
        stop_token_ids=list(range(100, 130)),
    ),
    "diverse beams": completion(
        seeded_sampling(beam_width=3, beam_search_diversity_rate=2, no_repeat_ngram_size=2)
    ),
    "JSON": guided(json_object=True),
    "JSON schema": guided(json_schema=SCHEMA),
    "JSON schema, several times": guided(
        seeded_sampling(num_return_sequences=3), json_schema=SCHEMA
    ),
    "JSON set": guided(json_schema=SET_SCHEMA),
    "regex": guided(regex=r"[0-9]{3}-[é接]{4}"),
    "choice": guided(choice=["zigzag home", "quick lap"]),
    "grammar": guided(grammar='root ::= "(" [a-c]{6} ")"'),
    "tool call": scripted_chat(f"Go. {CALL}", tools=ToolConfig(tools=[TOOL])),
    "strict tool call": scripted_chat(f"Go. {CALL}", tools=ToolConfig(tools=[STRICT_TOOL])),
    "required tool call": chat(
        "go", tools=ToolConfig(tools=[CLOSED_TOOL], choice="required", parallel_calls=False)
    ),
    "reasoning": scripted_chat("<think>Which lane?</think>Two.", separate_reasoning=True),
    "bad words": completion(
        bad_words=[[token_id] for token_id in range(100)] + [[101, 102]], bad_strings=["the"]
    ),
    "embedding bias": completion(embedding_bias=[index % 7 - 3.0 for index in range(VOCAB_SIZE)]),
    "logit bias": completion(logit_bias={40: 4.0, 41: 4.0}),
    "no-repeat n-gram": completion(seeded_sampling(no_repeat_ngram_size=1)),
    "top-p decay": completion(
        seeded_sampling(top_p=0.9, top_p_decay=0.6, top_p_min=0.05, top_p_reset_id=PROMPT[3])
    ),
    "position IDs": completion(position_ids=[3 * index for index in range(len(PROMPT))]),
    "batched post-processor": completion(logits_post_processors=["only_even"]),
    "retention": completion(
        retention=Retention(ranges=[RetentionRange(end=20, priority=0)], generated_priority=90)
    ),
    "timings": completion(return_timings=True),
    "LoRA": completion(adapter=lora(1)),
    "LoRA with beams": completion(seeded_sampling(beam_width=3), adapter=lora(2, rank=20)),
    "prompt table": completion(
        seeded_sampling(repetition_penalty=1.3, no_repeat_ngram_size=1),
        prompt_table=prompt_table(0),
    ),
    "prompt table inside, with LoRA": completion(
        input_token_ids=[*PROMPT, VOCAB_SIZE + 3, 7, VOCAB_SIZE],
        prompt_table=prompt_table(1),
        adapter=lora(3),
    ),
    "draft": completion(draft=Draft(token_ids=PROMPT[:6])),
    "draft, verified only": completion(
        draft=Draft(token_ids=PROMPT[:6], acceptance_threshold=1e-9, verify_only=True)
    ),
    "draft with logits": completion(
        draft=Draft(token_ids=PROMPT[:6], logits=bytes(6 * 4 * VOCAB_SIZE))
    ),
}
# These give the same results as PLAIN.
FEATURES_WITHOUT_EFFECT = {"retention", "timings", "draft"}


def by_sequence(responses):
    """Returns a request's results in sequence order, without what may differ between layouts.

    That is the usage, the timings, the number of steps, and which sequence came last.
    """
    assert [response.error for response in responses] == [None] * len(responses)
    assert [response.is_final for response in responses] == [False] * (len(responses) - 1) + [True]
    results = [
        replace(response.result, usage=None, timings=None, decoding_iterations=0, is_final=False)
        for response in responses
    ]
    return sorted(results, key=lambda result: result.sequence_index)
