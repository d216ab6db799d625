"""Executes step plans on a GPU. Launching one never waits, so the host prepares a step while the one before it runs."""

from collections import deque
from itertools import accumulate, chain

import numpy as np
import torch
from torch import Tensor

from model_engine.cuda_graphs import GraphedDecoder
from model_engine.kernels.cuda.launch import upload
from model_engine.kernels.cuda.paging import PagingShape
from model_engine.kernels.interface import Span
from model_engine.kv_cache.tensors import KvTensors
from model_engine.models.decoder import Decoder
from model_engine.sampling.cuda_sampler import sample_on_device
from model_engine.step_plan import StepPlan


class CudaRunner:
    steps_ahead = 1

    def __init__(self, model: Decoder, kv: KvTensors, graph_shapes: list[PagingShape]) -> None:
        self.model, self.kv = model, kv
        self._layers = GraphedDecoder(model, kv, graph_shapes)
        self._last_drawn = torch.zeros(1, dtype=torch.int64, device=model.kernels.device)
        self._launched: deque[tuple[Tensor, torch.cuda.Event]] = deque()

    def launch(self, plan: StepPlan) -> None:
        logits, tokens = self.logits(plan), torch.empty(0)
        if draws := [chunk.draw for chunk in plan.chunks if chunk.draw]:
            carried_from = [chunk.carried_from for chunk in plan.chunks if chunk.draw]
            self._last_drawn = sample_on_device(logits, draws, carried_from, self._last_drawn)
            tokens = self._last_drawn.to("cpu", non_blocking=True)
        done = torch.cuda.Event(blocking=True)
        done.record()
        self._launched.append((tokens, done))

    def collect(self) -> list[int | None]:
        tokens, done = self._launched.popleft()
        done.synchronize()  # not the whole device, which would wait for transfers and for the next step
        return [None if token < 0 else token for token in tokens.tolist()]

    def logits(self, plan: StepPlan) -> Tensor:
        """Computes the chunks' KV, and gives a row of logits for each chunk that has a draw."""
        chunks, device = plan.chunks, self.model.kernels.device
        rows = [end - 1 for end in accumulate(len(chunk.token_ids) for chunk in chunks)]
        parts = [
            [token_id for chunk in chunks for token_id in chunk.token_ids],
            [row for row, chunk in zip(rows, chunks, strict=True) if chunk.draw],
            [row for row, chunk in zip(rows, chunks, strict=True) if chunk.carried_from is not None],
            [chunk.carried_from for chunk in chunks if chunk.carried_from is not None],
        ]
        uploaded = upload(np.fromiter(chain(*parts), np.int64), device)
        token_ids, drawing_rows, carried_rows, carried_from = uploaded.split([len(part) for part in parts])
        if len(carried_rows):
            # A failed draw left -1. Its request ends, and this row's result is dropped.
            token_ids[carried_rows] = self._last_drawn[carried_from].clamp(min=0)
        spans_by_group = [
            [Span(chunk.start, len(chunk.token_ids), chunk.block_tables[group]) for chunk in chunks]
            for group in range(len(self.model.spec.layer_groups))
        ]
        hidden = self._layers.hidden_states(token_ids, spans_by_group)
        if not len(drawing_rows):
            return torch.empty(0, self.model.spec.vocab_size, device=device)
        return self.model.logits(hidden[drawing_rows])
