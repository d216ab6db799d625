"""Runs steps by replaying a recorded forward pass."""

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import groupby
from typing import cast

import torch
from torch import Tensor

from model_engine.kernels.cpu.attention_metadata import (
    CpuAttentionMetadata,
    StepSize,
    next_power_of_two,
)
from model_engine.kernels.cpu.jobs import KernelCall, Program
from model_engine.kernels.cpu.recording import EagerCall, Recording
from model_engine.kernels.cpu.thread_pool import ThreadPool
from model_engine.kernels.interface import INPUTS_EMBEDS_ID, ForwardFn, ModelInput

# unused rows cost nothing, and a step that outgrows its recording waits for a new one
_MIN_ROWS = 256
_MIN_LOGITS = 32
_PROGRAMS_KEPT = 128


class Replayer:
    def __init__(
        self, forward: ForwardFn, tokens_per_block: int, hidden_size: int, thread_pool: ThreadPool
    ) -> None:
        self._forward = forward
        self._tokens_per_block = tokens_per_block
        self._hidden_size = hidden_size
        self._thread_pool = thread_pool
        self._max_rows = self._max_logits = 0

    def __call__(self, model_input: ModelInput) -> Tensor:
        rows = len(model_input.token_ids)
        num_logits = len(model_input.logits_indices)
        if rows > self._max_rows or num_logits > self._max_logits:
            self._record(model_input)
        self._inputs[:, :rows] = model_input.token_ids, model_input.compute_positions()
        if model_input.inputs_embeds is not None:
            has_embeds = torch.from_numpy(self._inputs[0, :rows] == INPUTS_EMBEDS_ID)
            self._inputs_embeds[:rows][has_embeds] = torch.from_numpy(model_input.inputs_embeds)
        self._recording.check_indices(rows)
        for attn_metadata, spans in zip(
            self._attn_metadatas, model_input.spans_by_group, strict=True
        ):
            attn_metadata.fill(spans)
        attn_metadata = self._attn_metadatas[0]
        for part in self._parts_for(
            attn_metadata.step_size, num_logits, attn_metadata.count_tiles_before(num_logits)
        ):
            part()
        return torch.from_numpy(self._logits[:num_logits].copy())

    def _record(self, model_input: ModelInput) -> None:
        max_rows = max(self._max_rows, _MIN_ROWS, next_power_of_two(len(model_input.token_ids)))
        max_logits = max(
            self._max_logits, _MIN_LOGITS, next_power_of_two(len(model_input.logits_indices))
        )
        token_ids, positions = inputs = torch.zeros(2, max_rows, dtype=torch.int64)
        attn_metadatas = [
            CpuAttentionMetadata(max_rows, self._tokens_per_block)
            for _ in model_input.spans_by_group
        ]
        self._inputs_embeds = torch.empty(max_rows, self._hidden_size)
        with Recording(max_rows) as recording:
            logits = self._forward(
                token_ids, positions, self._inputs_embeds, attn_metadatas, max_logits
            )
        if not logits.shape[1]:  # a later stage needs every row
            recording.num_operations_for_kv = len(recording.operations)
        self._max_rows = max_rows
        self._max_logits = max_logits
        self._attn_metadatas = attn_metadatas
        self._recording = recording
        self._inputs = inputs.numpy()
        self._logits = logits.numpy()
        self._parts_for: Callable[[StepSize, int, int], list[EagerCall]] = lru_cache(
            _PROGRAMS_KEPT
        )(partial(_parts, recording, self._thread_pool))


def _parts(
    recording: Recording,
    thread_pool: ThreadPool,
    step_size: StepSize,
    num_logits: int,
    their_tiles: int,
) -> list[EagerCall]:
    """Once the last layer's KV is stored, only the rows whose logits are wanted still matter."""
    calls = [
        operation(step_size)
        for operation in recording.operations[: recording.num_operations_for_kv]
    ]
    if num_logits:
        wanted = step_size._replace(rows=num_logits, tiles=their_tiles)
        calls += [
            operation(wanted)
            for operation in recording.operations[recording.num_operations_for_kv :]
        ]
    parts: list[EagerCall] = []
    for are_kernels, run in groupby(filter(None, calls), lambda call: isinstance(call, KernelCall)):
        if are_kernels:
            parts.append(partial(thread_pool.run, Program(cast(list[KernelCall], list(run)))))
        else:
            parts += cast(list[EagerCall], run)
    return parts
