"""Executes step plans one at a time, and samples on the host."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from model_engine.kernels.interface import Kernels, Span
from model_engine.kernels.step import Forward, Replaying, Step
from model_engine.kv_cache.tensors import KvTensors
from model_engine.models.decoder import Decoder, LayerCache
from model_engine.sampling.sampler import sample
from model_engine.step_plan import StepPlan


class Runner:
    steps_ahead = 0

    def __init__(self, model: Decoder, kv: KvTensors) -> None:
        self.model, self.kv = model, kv
        kernels, forward, tokens_per_block = model.kernels, partial(_forward, model, kv), kv.layout.tokens_per_block
        self._compute: Callable[[Step], Tensor] = (
            kernels.replayer(forward, tokens_per_block)
            if isinstance(kernels, Replaying)
            else partial(_call_directly, kernels, forward, tokens_per_block)
        )

    def launch(self, plan: StepPlan) -> None:
        self._plan = plan

    def collect(self) -> list[int | None]:
        return self.run(self._plan)

    def run(self, plan: StepPlan) -> list[int | None]:
        draws = [chunk.draw for chunk in plan.chunks if chunk.draw]
        return [sample(row, draw) for row, draw in zip(self.logits(plan).cpu().numpy(), draws, strict=True)]

    def logits(self, plan: StepPlan) -> Tensor:
        """Computes the chunks' KV, and gives a row of logits for each chunk that has a draw."""
        return self._compute(_step_of(plan))


def _step_of(plan: StepPlan) -> Step:
    drawn = [(chunk, len(chunk.token_ids) - 1, len(chunk.token_ids)) for chunk in plan.chunks if chunk.draw]
    others = [(chunk, 0, len(chunk.token_ids) - bool(chunk.draw)) for chunk in plan.chunks]
    step = Step([], [], [[] for _ in plan.chunks[0].block_tables], len(drawn))
    for chunk, first, end in drawn + others:
        if first < end:
            step.token_ids.extend(chunk.token_ids[first:end])
            step.positions.extend(range(chunk.start + first, chunk.start + end))
            for spans, blocks in zip(step.spans, chunk.block_tables, strict=True):
                spans.append(Span(chunk.start + first, end - first, blocks))
    return step


def _forward(
    model: Decoder, kv: KvTensors, token_ids: Tensor, positions: Tensor, pagings: Sequence[Any], num_draws: int
) -> Tensor:
    hidden = model.hidden_states(
        token_ids, positions, [LayerCache(blocks, pagings[group]) for group, blocks in kv.layers]
    )
    return model.logits(hidden[:num_draws]) if num_draws else hidden.new_empty(0, model.spec.vocab_size).float()


def _call_directly(kernels: Kernels, forward: Forward, tokens_per_block: int, step: Step) -> Tensor:
    token_ids, positions = (torch.tensor(values, device=kernels.device) for values in (step.token_ids, step.positions))
    pagings = [kernels.plan_paging(spans, tokens_per_block) for spans in step.spans]
    return forward(token_ids, positions, pagings, step.num_draws)
