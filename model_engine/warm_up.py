"""Steps that an engine runs before it serves. They leave nothing of use in the blocks."""

import torch

from baton.messages import Sampling
from model_engine.kv_cache.tensors import KvTensors
from model_engine.step_plan import Chunk, Draw, StepPlan, StepRunner


def warm_up(runner: StepRunner, kv: KvTensors, max_batch_size: int, max_num_tokens: int) -> None:
    """Compiles and loads the kernels now, because on a GPU a first load waits behind any posted receive.

    Doubling sizes reach every Triton kernel, though not every one of cuBLAS's.
    torch keeps the memory of the largest step, so a pool that is sized next leaves it.
    """
    spec, tokens_per_block = kv.layout.spec, kv.layout.tokens_per_block
    for num_tokens in doubling_to(max_num_tokens):
        num_chunks = min(max_batch_size, num_tokens)
        length = min(-(-num_tokens // num_chunks), spec.max_seq_len)
        tables = [[0] * -(-length // tokens_per_block)] * len(spec.layer_groups)
        draw = Draw(Sampling(temperature=1, presence_penalty=1), 0, length, [], [], [0])
        for carried_from in (None, 0) if runner.steps_ahead else (None,):
            runner.launch(StepPlan([Chunk([0] * length, 0, tables, draw, carried_from)] * num_chunks))
            runner.collect()
    _copy_a_block(kv)


def doubling_to(limit: int) -> list[int]:
    return sorted({min(1 << power, limit) for power in range(limit.bit_length() + 1)})


def _copy_a_block(kv: KvTensors) -> None:
    for group, block_bytes in enumerate(kv.layout.block_bytes):
        staging = torch.empty(block_bytes, dtype=torch.uint8, device=kv.device)
        kv.gather(group, [0], staging)
        kv.scatter(group, [0], staging)
