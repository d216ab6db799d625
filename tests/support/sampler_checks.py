"""Checks of the GPU's sampler against the host's, which is tested against transformers.

Each check takes a device, a vocabulary size and a number of rows.
"""

import random
from dataclasses import replace

import numpy as np
import torch

from baton.messages import SamplingParams
from model_engine.sampling.cuda_sampler import CudaSampler
from model_engine.sampling.sampler import (
    apply_penalties,
    compute_token_weights,
    keyed_uniform,
    sample,
)
from model_engine.step_plan import SamplingMetadata, TokenHistory

SETTINGS = [
    SamplingParams(),
    SamplingParams(repetition_penalty=1.5, presence_penalty=-0.5, frequency_penalty=0.25),
    SamplingParams(temperature=1),
    SamplingParams(temperature=5e-324),
    SamplingParams(temperature=1e300, top_p=0.5),
    SamplingParams(temperature=2.5, top_k=1),
    SamplingParams(temperature=2.5, top_k=7),
    SamplingParams(temperature=1, top_k=2**31 - 1),
    SamplingParams(temperature=0.7, top_p=0.8),
    SamplingParams(temperature=1, top_p=1e-9),
    SamplingParams(temperature=1, min_p=0.1),
    SamplingParams(temperature=1, min_p=1),
    SamplingParams(
        temperature=1.4,
        top_k=12,
        top_p=0.9,
        min_p=0.15,
        repetition_penalty=1.3,
        frequency_penalty=0.5,
    ),
]


def sample_on_device(device, logits, metadatas, prev_sample_indices=None, last_sampled=(0,)):
    scores = torch.tensor(logits, device=device)
    sampler = CudaSampler(device)
    sampler.last_sampled = torch.tensor(last_sampled, device=device)
    token_ids = sampler.sample(scores, metadatas, prev_sample_indices or [None] * len(metadatas))
    return token_ids.tolist(), scores.cpu().numpy()


def random_logits(rows, vocabulary):
    """Returns logits that are rounded as a 16-bit model's are, which makes ties."""
    logits = torch.randn(rows, vocabulary, generator=torch.Generator().manual_seed(0)) * 3
    return logits.bfloat16().float().numpy()


def check_samples_equal_the_hosts(device, vocabulary, rows):
    logits = random_logits(rows * len(SETTINGS), vocabulary)
    metadatas = []
    for seed, (row, sampling) in enumerate(zip(logits, SETTINGS * rows, strict=True)):
        first, second, third = np.argsort(-row)[:3].tolist()
        history = TokenHistory([second, third, third], prompt_length=1, num_final=3)
        metadatas.append(
            SamplingMetadata(replace(sampling, seed=seed), 1, 9, [first] * (seed % 2), history)
        )
    tokens, _ = sample_on_device(device, logits, metadatas)
    for token, row, metadata in zip(tokens, logits, metadatas, strict=True):
        if token != sample(row, metadata):
            # The device's weights are float32, so a random number that falls on the line between
            # two tokens may go either way.
            assert metadata.sampling.temperature, metadata
            weights = compute_token_weights(apply_penalties(row, metadata), metadata)
            shares = np.cumsum([0, *weights]) / weights.sum()
            uniform = keyed_uniform(metadata.sampling.seed, 1, 9)
            assert weights[token] > 0, metadata
            assert shares[token] - 1e-6 < uniform < shares[token + 1] + 1e-6, metadata


def check_penalties_count_a_carried_token(device, vocabulary, rows):
    rng = random.Random(0)
    logits = random_logits(5 * rows, vocabulary)
    sampling = SamplingParams(repetition_penalty=1.5, presence_penalty=0.5, frequency_penalty=0.25)
    last_sampled = [1, 2, 3, 4]  # banned, in the prompt, in the output, and new
    prev_sample_indices = [0, 1, 2, 3, None] * rows
    metadatas = []
    for _ in prev_sample_indices:
        # The ID `vocabulary` is a virtual token.
        prompt = [1, 2, vocabulary, *rng.choices(range(7, vocabulary), k=3000)]
        output = [3, 3, vocabulary - 1, *rng.choices(range(7, vocabulary), k=1100)]
        # Token 5 was a draft token and is gone, though the sequence's list still has it.
        history = TokenHistory(
            [*prompt, *output, 5], len(prompt), len(prompt) + len(output), draft_ids=[3, 6]
        )
        metadatas.append(SamplingMetadata(sampling, banned_ids=[1], history=history))
    _, adjusted = sample_on_device(device, logits, metadatas, prev_sample_indices, last_sampled)
    for actual, row, metadata, carried in zip(
        adjusted, logits, metadatas, prev_sample_indices, strict=True
    ):
        newest = [] if carried is None else [last_sampled[carried]]
        whole = replace(metadata, history=metadata.history._replace(draft_ids=[3, 6, *newest]))
        np.testing.assert_allclose(actual, apply_penalties(row, whole), rtol=1e-6)


def check_histories_stay_right_over_many_steps(device, vocabulary, rows):
    """Most steps carry their token, as with overlap scheduling.

    Every third step gets it from the host, as after a preemption.
    """
    sampler = CudaSampler(device)
    logits = random_logits(rows, vocabulary)
    sampling = SamplingParams(repetition_penalty=1.1, frequency_penalty=0.5)
    sequences = [[row] for row in range(rows)]
    sampled = []
    for step in range(14):
        wholes = [[*token_ids, *sampled[row : row + 1]] for row, token_ids in enumerate(sequences)]
        is_carried = step % 3 > 0
        for token_ids, whole in zip(sequences, wholes, strict=True):
            token_ids[:] = token_ids if is_carried else whole
        metadatas = [
            SamplingMetadata(sampling, history=TokenHistory(token_ids, 1, len(token_ids)))
            for token_ids in sequences
        ]
        scores = torch.tensor(logits, device=device)
        sampled = sampler.sample(
            scores, metadatas, list(range(rows)) if is_carried else [None] * rows
        ).tolist()
        for actual, row, token_ids, whole in zip(
            scores.cpu().numpy(), logits, sequences, wholes, strict=True
        ):
            expected = apply_penalties(
                row, SamplingMetadata(sampling, history=TokenHistory(whole, 1, len(whole)))
            )
            np.testing.assert_allclose(actual, expected, rtol=1e-6)
            token_ids[:] = whole


def check_a_first_output_can_be_carried(device, vocabulary, rows):
    metadatas = [SamplingMetadata(SamplingParams(presence_penalty=1))] * rows
    tokens, _ = sample_on_device(
        device, np.zeros((rows, vocabulary), np.float32), metadatas, [0] * rows, last_sampled=[0]
    )
    assert tokens == [1] * rows


def check_no_finite_best_score_gives_no_token(device, vocabulary, rows):
    logits = random_logits(4, vocabulary)
    logits[0, -1] = np.nan
    logits[1, 7] = np.inf
    logits[2] = -np.inf
    for temperature in (0, 1):
        metadatas = [SamplingMetadata(SamplingParams(temperature=temperature, top_k=1))] * 4
        assert sample_on_device(device, logits, metadatas)[0] == [
            -1,
            -1,
            -1,
            sample(logits[3], metadatas[3]),
        ]


CHECKS = [
    check_samples_equal_the_hosts,
    check_penalties_count_a_carried_token,
    check_histories_stay_right_over_many_steps,
    check_a_first_output_can_be_carried,
    check_no_finite_best_score_gives_no_token,
]
