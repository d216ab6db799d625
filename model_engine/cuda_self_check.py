"""What a GPU worker makes sure of as it starts, since users' cards and Triton versions outnumber the tested ones."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from baton.errors import ConfigError
from baton.messages import Sampling
from model_engine.cuda_graphs import graph_shapes
from model_engine.cuda_runner import CudaRunner
from model_engine.kernels.interface import Kernels, Span
from model_engine.kernels.reference import ReferenceKernels
from model_engine.kv_cache.tensors import KvLayout, KvTensors
from model_engine.models.decoder import Decoder, LayerCache
from model_engine.models.weights import random_weights
from model_engine.sampling.cuda_sampler import sample_on_device
from model_engine.sampling.sampler import sample
from model_engine.step_plan import Chunk, Draw, StepPlan
from model_engine.warm_up import doubling_to

PROBE_TOKENS = 1100  # several attention segments, and more rows than any CUDA graph has
_LARGEST_ERROR = 0.1  # of a row of logits, relative to its norm; bfloat16 rounds to about 0.01
_GRAPH_ROWS = 16


def require_agreement_with_pytorch(layout: KvLayout, kernels: Kernels) -> None:
    """On one random layer of the model's shape: a long chunk, then a short one and a decode from CUDA graphs."""
    layout = replace(layout, spec=replace(layout.spec, num_layers=1, vocab_size=1024))
    weights, (prompt, table) = partial(random_weights, device=kernels.device), _probe(layout)
    kv = KvTensors(layout, len(table), kernels.device)

    plain = Decoder(layout.spec, weights, ReferenceKernels(layout.dtype, kernels.device))
    token_ids, cache = (
        torch.tensor(prompt, device=kv.device),
        LayerCache(kv.layers[0][1], [Span(0, len(prompt), table)]),
    )
    expected = plain.logits(plain.hidden_states(token_ids, torch.arange(len(prompt), device=kv.device), [cache]))
    cache.blocks.fill_(torch.nan)

    shapes = graph_shapes(1, _GRAPH_ROWS, layout.tokens_per_block)
    runner = CudaRunner(Decoder(layout.spec, weights, kernels), kv, shapes)
    for size in (len(prompt), min(len(prompt), _GRAPH_ROWS - 1), 1):
        actual = _last_logits(runner, prompt, len(prompt) - size, table)
        if not (actual - expected[-1]).norm() < _LARGEST_ERROR * expected[-1].norm():
            raise ConfigError(f"the CUDA kernels disagree with PyTorch on this GPU, for a chunk of {size} tokens")


def require_agreement_with_host_sampler(vocab_size: int, device: torch.device) -> None:
    sampled = Sampling(temperature=2, top_k=40, top_p=0.9, frequency_penalty=1)
    logits = np.random.default_rng(0).standard_normal((8, vocab_size), np.float32)
    draws = [
        Draw(sampled if index else Sampling(), 0, index, [], [], [int(row.argmax())])
        for index, row in enumerate(logits)
    ]
    nothing_drawn = torch.zeros(1, dtype=torch.int64, device=device)
    tokens = sample_on_device(torch.tensor(logits, device=device), draws, [None] * len(draws), nothing_drawn)
    if tokens.tolist() != list(map(sample, logits, draws)):
        raise ConfigError("the CUDA sampler disagrees with the host's on this GPU")


def require_batch_invariance(runner: CudaRunner, max_num_tokens: int) -> None:
    """Computes the end of one prompt in chunks of many sizes. The pool must hold PROBE_TOKENS."""
    prompt, table = _probe(runner.kv.layout)
    for start in range(0, len(prompt), max_num_tokens):
        expected = _last_logits(runner, prompt[: start + max_num_tokens], start, table).view(torch.int32)
    for size in doubling_to(min(len(prompt), max_num_tokens)):
        if not torch.equal(_last_logits(runner, prompt, len(prompt) - size, table).view(torch.int32), expected):
            raise ConfigError(
                f"on this GPU a chunk of {size} tokens changes the logits, so answers would depend on the batch: "
                "set deterministic to false to accept that"
            )


def _probe(layout: KvLayout) -> tuple[list[int], list[int]]:
    """A prompt and its block table."""
    prompt = [index**2 % layout.spec.vocab_size for index in range(min(PROBE_TOKENS, layout.spec.max_seq_len))]
    return prompt, list(reversed(range(-(-len(prompt) // layout.tokens_per_block))))


def _last_logits(runner: CudaRunner, prompt: list[int], start: int, table: list[int]) -> Tensor:
    tables = [table] * len(runner.kv.layout.spec.layer_groups)
    return runner.logits(StepPlan([Chunk(prompt[start:], start, tables, Draw(Sampling(), 0, 0, [], [], []))]))[0]
