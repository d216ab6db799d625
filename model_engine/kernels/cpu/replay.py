"""Runs steps by replaying a recorded forward pass."""

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import groupby
from typing import cast

import torch
from torch import Tensor

from model_engine.kernels.cpu.attention_metadata import CpuAttentionMetadata, Extent, power_of_two
from model_engine.kernels.cpu.jobs import KernelCall, Program
from model_engine.kernels.cpu.recording import Interlude, Recording
from model_engine.kernels.cpu.thread_pool import ThreadPool
from model_engine.kernels.interface import INPUTS_EMBEDS_ID, ForwardFn, ModelInput

# unused rows cost nothing, and a step that outgrows its recording waits for a new one
_FEWEST_ROWS = 256
_FEWEST_LOGITS = 32
_PROGRAMS_KEPT = 128


class Replayer:
    def __init__(
        self, forward: ForwardFn, tokens_per_block: int, hidden_size: int, team: ThreadPool
    ) -> None:
        self._forward = forward
        self._tokens_per_block = tokens_per_block
        self._hidden_size = hidden_size
        self._team = team
        self._most_rows = self._most_logits = 0

    def __call__(self, model_input: ModelInput) -> Tensor:
        rows = len(model_input.token_ids)
        num_logits = len(model_input.logits_indices)
        if rows > self._most_rows or num_logits > self._most_logits:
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
            attn_metadata.extent, num_logits, attn_metadata.tiles_before(num_logits)
        ):
            part()
        return torch.from_numpy(self._logits[:num_logits].copy())

    def _record(self, model_input: ModelInput) -> None:
        most_rows = max(self._most_rows, _FEWEST_ROWS, power_of_two(len(model_input.token_ids)))
        most_logits = max(
            self._most_logits, _FEWEST_LOGITS, power_of_two(len(model_input.logits_indices))
        )
        token_ids, positions = inputs = torch.zeros(2, most_rows, dtype=torch.int64)
        attn_metadatas = [
            CpuAttentionMetadata(most_rows, self._tokens_per_block)
            for _ in model_input.spans_by_group
        ]
        self._inputs_embeds = torch.empty(most_rows, self._hidden_size)
        with Recording(most_rows) as recording:
            logits = self._forward(
                token_ids, positions, self._inputs_embeds, attn_metadatas, most_logits
            )
        if not logits.shape[1]:  # a later stage needs every row
            recording.kv_stored_after = len(recording.operations)
        self._most_rows = most_rows
        self._most_logits = most_logits
        self._attn_metadatas = attn_metadatas
        self._recording = recording
        self._inputs = inputs.numpy()
        self._logits = logits.numpy()
        self._parts_for: Callable[[Extent, int, int], list[Interlude]] = lru_cache(_PROGRAMS_KEPT)(
            partial(_parts, recording, self._team)
        )


def _parts(
    recording: Recording, team: ThreadPool, extent: Extent, num_logits: int, their_tiles: int
) -> list[Interlude]:
    """Once the last layer's KV is stored, only the rows whose logits are wanted still matter."""
    calls = [operation(extent) for operation in recording.operations[: recording.kv_stored_after]]
    if num_logits:
        wanted = extent._replace(rows=num_logits, tiles=their_tiles)
        calls += [
            operation(wanted) for operation in recording.operations[recording.kv_stored_after :]
        ]
    parts: list[Interlude] = []
    for are_kernels, run in groupby(filter(None, calls), lambda call: isinstance(call, KernelCall)):
        if are_kernels:
            parts.append(partial(team.run, Program(cast(list[KernelCall], list(run)))))
        else:
            parts += cast(list[Interlude], run)
    return parts
