"""Runs steps by replaying a recorded forward pass."""

from collections.abc import Callable
from functools import lru_cache, partial

import torch
from numba import types
from torch import Tensor

from model_engine.kernels.cpu.jobs import Program
from model_engine.kernels.cpu.paging import Extent, Paging, power_of_two
from model_engine.kernels.cpu.recording import Recording
from model_engine.kernels.cpu.team import Team
from model_engine.kernels.step import Forward, Step

_FEWEST_ROWS = 256  # unused rows cost nothing, and a step that outgrows its recording waits for a new one
_FEWEST_DRAWS = 32
_PROGRAMS_KEPT = 128


class Replayer:
    def __init__(self, forward: Forward, tokens_per_block: int, team: Team, stored: types.Type) -> None:
        self._forward, self._tokens_per_block = forward, tokens_per_block
        self._team, self._stored = team, stored
        self._most_rows = self._most_draws = 0

    def __call__(self, step: Step) -> Tensor:
        rows = len(step.token_ids)
        if rows > self._most_rows or step.num_draws > self._most_draws:
            self._record(step)
        self._inputs[:, :rows] = step.token_ids, step.positions
        self._recording.check_indices(rows)
        for paging, spans in zip(self._pagings, step.spans, strict=True):
            paging.fill(spans)
        self._team.run(self._program_for(self._pagings[0].extent, step.num_draws))
        return torch.from_numpy(self._logits[: step.num_draws].copy())

    def _record(self, step: Step) -> None:
        most_rows = max(self._most_rows, _FEWEST_ROWS, power_of_two(len(step.token_ids)))
        most_draws = max(self._most_draws, _FEWEST_DRAWS, power_of_two(step.num_draws))
        token_ids, positions = inputs = torch.zeros(2, most_rows, dtype=torch.int64)
        pagings = [Paging(most_rows, self._tokens_per_block) for _ in step.spans]
        with Recording(most_rows) as recording:
            logits = self._forward(token_ids, positions, pagings, most_draws)
        self._most_rows, self._most_draws, self._pagings, self._recording = most_rows, most_draws, pagings, recording
        self._inputs, self._logits = inputs.numpy(), logits.numpy()
        self._program_for: Callable[[Extent, int], Program] = lru_cache(_PROGRAMS_KEPT)(
            partial(_program, recording, self._stored)
        )


def _program(recording: Recording, stored: types.Type, extent: Extent, num_draws: int) -> Program:
    """Once the last layer's KV is stored, only the rows that have a draw still matter."""
    calls = [operation(extent) for operation in recording.operations[: recording.kv_stored_after]]
    if num_draws:
        drawn = extent._replace(rows=num_draws, tiles=num_draws)
        calls += [operation(drawn) for operation in recording.operations[recording.kv_stored_after :]]
    return Program(calls, stored)
