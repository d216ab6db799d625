"""Warm-up: the dummy steps that an engine runs before it serves. They leave garbage in block 0."""

import math

import torch

from baton.messages import LogitBias, SamplingParams
from baton.request import OutputConfig
from model_engine.kv_cache.tensors import KvLayout, KvTensors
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
    """Compiles and loads every kernel that serving will need.

    On a GPU, a kernel's first load waits behind any posted NCCL receive, so none may come later.
    Doubling sizes reach every Triton kernel, and the largest makes cuBLAS load the kernels of all
    smaller sizes. torch keeps the memory of the largest step, so a KV pool that is sized next
    leaves that memory alone.
    """
    max_positions = kv.layout.spec.max_positions
    # The short step runs from a CUDA graph, and the long one eagerly.
    for length in {min(max_num_tokens, 2), min(max_num_tokens, max_positions)}:
        _run_step_with_every_extra(runner, kv.layout, length)
    # With overlap scheduling, a step may also carry its token from the step before.
    carried_options = (None, 0) if runner.steps_ahead else (None,)
    for num_tokens in doubling_sizes(max_num_tokens):
        num_chunks = min(max_batch_size, num_tokens)
        length = min(math.ceil(num_tokens / num_chunks), max_positions)
        block_tables = _build_dummy_block_tables(kv.layout, length)
        metadata = SamplingMetadata(
            SamplingParams(temperature=1, presence_penalty=1),
            history=TokenHistory([0], num_final=1),
        )
        for prev_sample_index in carried_options:
            chunk = Chunk(
                [0] * length, 0, block_tables, metadata, prev_sample_index=prev_sample_index
            )
            runner.launch(StepPlan([chunk] * num_chunks))
            runner.collect()
    _warm_up_block_copies(kv)


def doubling_sizes(limit: int) -> list[int]:
    """Returns 1, 2, 4 and so on below `limit`, and then `limit` itself."""
    return sorted({min(1 << power, limit) for power in range(limit.bit_length() + 1)})


def _run_step_with_every_extra(runner: StepRunner, layout: KvLayout, length: int) -> None:
    """Runs one chunk that uses every optional feature that has kernels of its own."""
    spec = layout.spec
    output = OutputConfig(log_probs=1, prompt_log_probs=1)
    mask_bytes = math.ceil(spec.vocab_size / 8)
    bias = LogitBias(token_ids=bytes(8), values=bytes(4))
    biased, beam, fully_masked = (
        SamplingMetadata(SamplingParams(), extras=sampling_extras)
        for sampling_extras in (
            SamplingExtras(bias=bias, allowed=b"\xff" * mask_bytes, output=output),
            SamplingExtras(num_candidates=1),
            SamplingExtras(allowed=bytes(mask_bytes)),
        )
    )
    extras = ChunkExtras(
        fork_sampling_metadata=(beam, fully_masked),
        scoring=PromptScoring([0] * (length - 1), output),
        positions=[1] * length,
        inputs_embeds=[bytes(4 * spec.hidden_size)] * length,
    )
    block_tables = _build_dummy_block_tables(layout, length)
    chunk = Chunk([0] * length, 0, block_tables, biased, extras=extras, lora_slot=0)
    runner.launch(StepPlan([chunk]))
    runner.collect()


def _build_dummy_block_tables(layout: KvLayout, num_tokens: int) -> list[list[int]]:
    """Returns a block table for each cache group, in which every entry is block 0."""
    block_table = [0] * math.ceil(num_tokens / layout.tokens_per_block)
    return [block_table] * len(layout.spec.cache.layer_groups)


def _warm_up_block_copies(kv: KvTensors) -> None:
    for group, block_bytes in enumerate(kv.layout.block_bytes):
        staging = torch.empty(block_bytes, dtype=torch.uint8, device=kv.device)
        kv.gather(group, [0], staging)
        kv.scatter(group, [0], staging)
