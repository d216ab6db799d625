"""Runs steps by replaying a recorded forward pass: the CPU's counterpart of a CUDA graph runner."""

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

# A recording is at least this large. Unused rows cost nothing, whereas a step that outgrows the
# recording has to wait for a new one.
_MIN_ROWS = 256
_MIN_LOGITS = 32
_MAX_CACHED_STEP_SIZES = 128

# This is one part of a replayed step: a native program of kernel calls, or an eager call.
_Launch = Callable[[], object]


class Replayer:
    """A callable that computes a step's logits by replaying `forward` over static input buffers.

    It records `forward` at the first step, and again whenever a step outgrows the recording.
    """

    def __init__(
        self, forward: ForwardFn, tokens_per_block: int, hidden_size: int, thread_pool: ThreadPool
    ) -> None:
        self._forward = forward
        self._tokens_per_block = tokens_per_block
        self._hidden_size = hidden_size
        self._thread_pool = thread_pool
        self._max_rows = 0
        self._max_logits = 0

    def __call__(self, model_input: ModelInput) -> Tensor:
        num_rows = len(model_input.token_ids)
        num_logits = len(model_input.logits_indices)
        if num_rows > self._max_rows or num_logits > self._max_logits:
            self._record(model_input)
        self._inputs[:, :num_rows] = model_input.token_ids, model_input.compute_positions()
        if model_input.inputs_embeds is not None:
            has_embeds = torch.from_numpy(self._inputs[0, :num_rows] == INPUTS_EMBEDS_ID)
            self._inputs_embeds[:num_rows][has_embeds] = torch.from_numpy(model_input.inputs_embeds)
        self._recording.check_indices(num_rows)
        for metadata, spans in zip(self._attn_metadatas, model_input.spans_by_group, strict=True):
            metadata.fill(spans)
        first_group = self._attn_metadatas[0]
        num_logits_tiles = first_group.count_tiles_before(num_logits)
        for launch in self._get_launches(first_group.step_size, num_logits, num_logits_tiles):
            launch()
        return torch.from_numpy(self._logits[:num_logits].copy())

    def _record(self, model_input: ModelInput) -> None:
        """Records the forward pass, over new buffers that are large enough for this step."""
        num_rows = len(model_input.token_ids)
        num_logits = len(model_input.logits_indices)
        max_rows = max(self._max_rows, _MIN_ROWS, next_power_of_two(num_rows))
        max_logits = max(self._max_logits, _MIN_LOGITS, next_power_of_two(num_logits))
        inputs = torch.zeros(2, max_rows, dtype=torch.int64)
        token_ids, positions = inputs
        attn_metadatas = [
            CpuAttentionMetadata(max_rows, self._tokens_per_block)
            for _ in model_input.spans_by_group
        ]
        self._inputs_embeds = torch.empty(max_rows, self._hidden_size)
        with Recording(max_rows) as recording:
            logits = self._forward(
                token_ids, positions, self._inputs_embeds, attn_metadatas, max_logits
            )
        if not logits.shape[1]:
            # This is not the last pipeline stage, and the next one needs every row.
            recording.num_operations_for_kv = len(recording.operations)
        self._max_rows = max_rows
        self._max_logits = max_logits
        self._attn_metadatas = attn_metadatas
        self._recording = recording
        self._inputs = inputs.numpy()
        self._logits = logits.numpy()
        build_launches = partial(_build_launches, recording, self._thread_pool)
        self._get_launches = lru_cache(_MAX_CACHED_STEP_SIZES)(build_launches)


def _build_launches(
    recording: Recording,
    thread_pool: ThreadPool,
    step_size: StepSize,
    num_logits: int,
    num_logits_tiles: int,
) -> list[_Launch]:
    """Returns what to run for a step of this size. Consecutive kernel calls become one program.

    Once the last layer's KV is stored, only the rows whose logits are needed still matter. Those
    come first in the batch, so the remaining operations run as for a smaller step.
    """
    num_for_kv = recording.num_operations_for_kv
    calls = [operation(step_size) for operation in recording.operations[:num_for_kv]]
    if num_logits:
        logits_size = step_size._replace(num_rows=num_logits, num_tiles=num_logits_tiles)
        calls += [operation(logits_size) for operation in recording.operations[num_for_kv:]]
    launches: list[_Launch] = []
    for are_kernels, run in groupby(filter(None, calls), lambda call: isinstance(call, KernelCall)):
        if are_kernels:
            program = Program(cast(list[KernelCall], list(run)))
            launches.append(partial(thread_pool.run, program))
        else:
            launches += cast(list[EagerCall], run)
    return launches
