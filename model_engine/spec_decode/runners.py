"""What speculation asks of runners: to have two models take turns, and to say what a step costs."""

import time
from collections import deque
from collections.abc import Callable

from baton.messages import SamplingParams
from model_engine.kv_cache.tensors import KvLayout, KvTensors
from model_engine.runner.warm_up import doubling_to
from model_engine.spec_decode.draft_length import StepCosts
from model_engine.step_plan import (
    Chunk,
    ChunkExtras,
    DraftTreeRequest,
    Outcome,
    SamplingMetadata,
    StepPlan,
    StepRunner,
)

_TIMED_ROWS = (1, 2, 4, 6, 12, 24)
_TIMED_CONTEXT = 256
_ROUNDS = 4


class TargetAndDraftRunner:
    def __init__(self, target: StepRunner, draft: StepRunner) -> None:
        self.steps_ahead = target.steps_ahead
        self._target = target
        self._draft = draft
        self._launched: deque[StepRunner] = deque()

    def launch(self, plan: StepPlan) -> None:
        self._launched.append(self._draft if plan.is_for_draft_model else self._target)
        self._launched[-1].launch(plan)

    def collect(self) -> list[Outcome]:
        return self._launched.popleft().collect()


def time_steps(runner: StepRunner, layout: KvLayout, most_rows: int) -> StepCosts:
    """It leaves nothing of use in the blocks."""
    draw = SamplingMetadata(SamplingParams())
    return _time(
        runner,
        layout,
        most_rows,
        lambda start, at, tables: Chunk([0], start + at, tables, draw, is_draft=at > 0),
    )


def warm_up_heads(
    runner: StepRunner, kv: KvTensors, most_rows: int, max_num_tokens: int, depth: int
) -> None:
    """Compiles and loads the kernels of Medusa's or EAGLE's heads, for decodes and for prompts up to these sizes."""
    for _, blocks in kv.layers:
        blocks[0] = 0
    decodes = [(count, 1) for count in doubling_to(most_rows)]
    longest = min(max_num_tokens, kv.layout.spec.max_positions - 2)
    prompts = [(-(-size // longest), min(size, longest)) for size in doubling_to(max_num_tokens)]
    for count, length in decodes + prompts:
        extras = ChunkExtras(
            tree=DraftTreeRequest([0] * length, size=1, depth=min(2, depth), branches=1)
        )
        table = [0] * -(-(length + 2) // kv.layout.tokens_per_block)
        runner.launch(StepPlan([Chunk([0] * length, 1, [table], None, extras=extras)] * count))
        runner.collect()


def time_levels(runner: StepRunner, kv: KvTensors, most_rows: int) -> StepCosts:
    """Times one level of so many sequences' trees."""
    extras = ChunkExtras(tree=DraftTreeRequest([0], size=1, depth=1, branches=1))
    return _time(
        runner,
        kv.layout,
        most_rows,
        lambda start, _, tables: Chunk([0], start, tables, None, extras=extras),
    )


def _time(
    runner: StepRunner,
    layout: KvLayout,
    most_rows: int,
    chunk_at: Callable[[int, int, list[list[int]]], Chunk],
) -> StepCosts:
    """The best of a few rounds, since other workers are starting too."""
    spec = layout.spec
    context = min(_TIMED_CONTEXT, spec.max_positions // 2)
    sizes = sorted(
        {min(rows, most_rows, spec.max_positions - context) for rows in (*_TIMED_ROWS, most_rows)}
    )
    tables = [[0] * -(-(context + sizes[-1]) // layout.tokens_per_block)] * len(spec.layer_groups)
    seconds = dict.fromkeys(sizes, float("inf"))
    for rows in sizes[::-1] * _ROUNDS:
        began = time.perf_counter()
        runner.launch(StepPlan([chunk_at(context, at, tables) for at in range(rows)]))
        runner.collect()
        seconds[rows] = min(seconds[rows], time.perf_counter() - began)
    return StepCosts(seconds)
