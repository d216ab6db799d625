"""Executes step plans one at a time, and samples on the host."""

from itertools import accumulate

import torch
from torch import Tensor

from model_engine.kernels.interface import Span
from model_engine.kv_cache.tensors import KvTensors
from model_engine.models.decoder import Decoder, LayerCache
from model_engine.sampling.sampler import sample
from model_engine.step_plan import StepPlan


class Runner:
    steps_ahead = 0

    def __init__(self, model: Decoder, kv: KvTensors) -> None:
        self.model, self.kv = model, kv

    def launch(self, plan: StepPlan) -> None:
        self._plan = plan

    def collect(self) -> list[int | None]:
        return self.run(self._plan)

    def run(self, plan: StepPlan) -> list[int | None]:
        draws = [chunk.draw for chunk in plan.chunks if chunk.draw]
        return [sample(row, draw) for row, draw in zip(self.logits(plan).cpu().numpy(), draws, strict=True)]

    def logits(self, plan: StepPlan) -> Tensor:
        """Computes the chunks' KV, and gives a row of logits for each chunk that has a draw."""
        kernels, layout, chunks = self.model.kernels, self.kv.layout, plan.chunks
        pagings = [
            kernels.plan_paging(
                [Span(chunk.start, len(chunk.token_ids), chunk.block_tables[group]) for chunk in chunks],
                layout.tokens_per_block,
            )
            for group in range(len(layout.spec.layer_groups))
        ]
        hidden = self.model.hidden_states(
            self._on_device([token_id for chunk in chunks for token_id in chunk.token_ids]),
            self._on_device([chunk.start + offset for chunk in chunks for offset in range(len(chunk.token_ids))]),
            [LayerCache(blocks, pagings[group]) for group, blocks in self.kv.layers],
        )
        ends = accumulate(len(chunk.token_ids) for chunk in chunks)
        last_rows = [end - 1 for end, chunk in zip(ends, chunks, strict=True) if chunk.draw]
        if not last_rows:
            return torch.empty(0, layout.spec.vocab_size, device=kernels.device)
        return self.model.logits(hidden[self._on_device(last_rows)])

    def _on_device(self, values: list[int]) -> Tensor:
        return torch.tensor(values, device=self.model.kernels.device)
