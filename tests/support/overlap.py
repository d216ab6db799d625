"""Drives a scheduler and a runner with as many steps in flight as the runner takes."""

from dataclasses import replace

import numpy as np

from baton import Draft, OutputConfig
from baton.messages import (
    BeamSettings,
    BeamStep,
    LogitBias,
    LogitsRules,
    LoraWeights,
    PromptScores,
    RequestKey,
    SamplingParams,
    TokenizedRequest,
    TopPDecay,
    VirtualTokens,
)
from benchmarks.random_lora import random_lora
from model_engine.models.dry_run import list_lora_modules
from model_engine.request import EngineRequest


def collect_events(engine, requests, overlaps=True):
    """Runs requests to their ends on a (scheduler, runner) pair, and returns each one's events."""
    scheduler, runner = engine
    events = [[] for _ in requests]
    num_in_flight = 0
    for index, tokenized in enumerate(requests):
        scheduler.add(EngineRequest(RequestKey(index, 0), tokenized, [[]]))
    while (plan := scheduler.schedule()) or num_in_flight:
        if plan:
            runner.launch(plan)
            num_in_flight += 1
        if not plan or num_in_flight > (runner.steps_ahead if overlaps else 0):
            num_in_flight -= 1
            for event in scheduler.apply(runner.collect()):
                events[event.key.global_id].append(event)
    assert scheduler.cache.counts().in_use == 0
    return events


def generate(engine, requests, overlaps=True):
    return [
        [token.token_id for token in tokens]
        for tokens in collect_events(engine, requests, overlaps)
    ]


def check_same_features(engine, reference):
    """Compares two engines on one batch with forks, beams, logits rules, positions and log-probs.

    The engines may round differently, because they sum in different orders.
    """
    plain = TokenizedRequest(
        [5, 6, 7, 8, 9, 10],
        max_tokens=3,
        sampling=SamplingParams(temperature=1, frequency_penalty=0.5),
    )
    output = OutputConfig(
        log_probs=2, prompt_log_probs=1, context_logits=True, generation_logits=True
    )
    bias = LogitBias(np.array([3, 4]).tobytes(), np.array([9, 9], np.float32).tobytes())
    requests = [
        replace(plain, num_sequences=2, output_config=output),
        replace(
            plain,
            num_sequences=2,
            beam_settings=BeamSettings(),
            sampling=SamplingParams(),
            output_config=OutputConfig(log_probs=1),
        ),
        replace(
            plain,
            position_ids=[0, 2, 4, 6, 8, 30],
            logits_rules=LogitsRules(bias=bias),
            output_config=output,
        ),
        replace(
            plain,
            logits_rules=LogitsRules(
                bias=bias, bad_words=[[3, 4]], top_p_decay=TopPDecay(0.5, 0, None)
            ),
        ),
    ]
    for actual, expected in zip(
        collect_events(engine, requests), collect_events(reference, requests), strict=True
    ):
        np.testing.assert_allclose(_numbers(actual), _numbers(expected), atol=2e-3)


def check_same_adapters(engine, reference, spec):
    """Compares two engines while three LoRA adapters share two slots, beside virtual tokens.

    Only `engine` is given a draft to verify.
    """
    modules = list_lora_modules(spec)
    loras = [
        LoraWeights(
            bytes([seed]), dict.fromkeys(modules, 0.5), random_lora(spec, 8 * seed, seed)[1]
        )
        for seed in (1, 2, 3)
    ]
    rows = np.random.default_rng(0).standard_normal((2, spec.hidden_size), np.float32).tobytes()
    plain = TokenizedRequest([5, 6, 7, 5, 6], max_tokens=5)
    virtual = VirtualTokens(spec.vocab_size, 4 * spec.hidden_size, rows)
    bias = LogitBias(np.array([3, 4]).tobytes(), np.array([20, 20], np.float32).tobytes())
    requests = [plain, *(replace(plain, lora=lora) for lora in loras)]
    requests.append(
        replace(
            plain,
            prompt_token_ids=[spec.vocab_size + 1, 5, spec.vocab_size],
            virtual_tokens=virtual,
            lora=loras[0],
        )
    )
    requests.append(
        replace(
            plain,
            max_tokens=9,
            sampling=SamplingParams(temperature=1),
            logits_rules=LogitsRules(bias=bias),
            lora=loras[1],
        )
    )
    expected = generate(reference, requests)
    assert len(set(map(tuple, expected))) == len(requests)
    requests[1] = replace(requests[1], draft=Draft(token_ids=[*expected[1][:3], 0]))
    assert generate(engine, requests) == expected
    assert 2 < engine[0].speculator.num_accepted < engine[0].speculator.num_checked


def _numbers(events):
    """Flattens events into numbers, in an order that does not depend on how steps were cut."""
    chunks = [event for event in events if isinstance(event, PromptScores)]
    steps = [event for event in events if isinstance(event, BeamStep)]
    tokens = [extension.token for step in steps for extension in step.extensions]
    tokens = tokens or sorted(events[len(chunks) :], key=lambda token: token.sequence_index)
    log_probs = [entry for chunk in chunks for entry in chunk.log_probs]
    log_probs += [token.log_prob for token in tokens]
    numbers = [token.token_id for token in tokens]
    for entry in filter(None, log_probs):
        numbers += [entry.log_prob, *entry.top, *entry.top.values()]
    logits = b"".join(event.logits or b"" for event in chunks + tokens)
    return [*numbers, *np.frombuffer(logits, np.float32)]
