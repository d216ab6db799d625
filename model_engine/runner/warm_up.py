"""Steps that an engine runs before it serves. They leave nothing of use in the blocks."""

from dataclasses import replace

import torch

from baton.messages import LogitBias, SamplingParams
from baton.request import OutputConfig
from model_engine.kv_cache.tensors import KvTensors
from model_engine.step_plan import (
    Chunk,
    ChunkExtras,
    PromptScoring,
    SamplingExtras,
    SamplingMetadata,
    StepPlan,
    StepRunner,
    TokenHistory,
)


def warm_up(runner: StepRunner, kv: KvTensors, max_batch_size: int, max_num_tokens: int) -> None:
    """Compiles and loads the kernels now, because on a GPU a first load waits behind any posted receive.

    Doubling sizes reach every Triton kernel, and the largest makes cuBLAS load those of all smaller ones.
    torch keeps the memory of the largest step, so a pool that is sized next leaves it.
    """
    spec = kv.layout.spec
    tokens_per_block = kv.layout.tokens_per_block
    # in a graph, and not
    for length in {min(max_num_tokens, 2), min(max_num_tokens, spec.max_positions)}:
        _use_every_extra(runner, kv, length)
    for num_tokens in doubling_to(max_num_tokens):
        num_chunks = min(max_batch_size, num_tokens)
        length = min(-(-num_tokens // num_chunks), spec.max_positions)
        tables = [[0] * -(-length // tokens_per_block)] * len(spec.layer_groups)
        draw = SamplingMetadata(
            SamplingParams(temperature=1, presence_penalty=1),
            history=TokenHistory([0], num_final=1),
        )
        for carried_from in (None, 0) if runner.steps_ahead else (None,):
            runner.launch(
                StepPlan([Chunk([0] * length, 0, tables, draw, carried_from)] * num_chunks)
            )
            runner.collect()
    _copy_a_block(kv)


def doubling_to(limit: int) -> list[int]:
    return sorted({min(1 << power, limit) for power in range(limit.bit_length() + 1)})


def _use_every_extra(runner: StepRunner, kv: KvTensors, length: int) -> None:
    spec = kv.layout.spec
    output = OutputConfig(log_probs=1, prompt_log_probs=1)
    extras = SamplingExtras(
        LogitBias(bytes(8), bytes(4)), allowed=b"\xff" * -(-spec.vocab_size // 8), output=output
    )
    draw = SamplingMetadata(SamplingParams(), extras=extras)
    tables = [[0] * -(-length // kv.layout.tokens_per_block)] * len(spec.layer_groups)
    beam = SamplingMetadata(SamplingParams(), extras=SamplingExtras(num_candidates=1))
    refused = SamplingMetadata(
        SamplingParams(), extras=SamplingExtras(allowed=bytes(-(-spec.vocab_size // 8)))
    )
    more = ChunkExtras(
        more_draws=(beam, refused),
        scoring=PromptScoring([0] * (length - 1), output),
        positions=[1] * length,
    )
    more = replace(more, embeddings=[bytes(4 * spec.hidden_size)] * length)
    runner.launch(StepPlan([Chunk([0] * length, 0, tables, draw, extras=more, lora_slot=0)]))
    runner.collect()


def _copy_a_block(kv: KvTensors) -> None:
    for group, block_bytes in enumerate(kv.layout.block_bytes):
        staging = torch.empty(block_bytes, dtype=torch.uint8, device=kv.device)
        kv.gather(group, [0], staging)
        kv.scatter(group, [0], staging)
