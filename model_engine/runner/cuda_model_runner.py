"""Executes step plans on a GPU. Launching one never waits, so the host prepares a step while the one before it runs."""

from collections import deque
from itertools import accumulate, chain

import numpy as np
import torch
from torch import Tensor

from model_engine.kernels.cuda.attention_metadata import AttentionMetadataShape
from model_engine.kernels.interface import GIVEN, Span
from model_engine.kernels.upload import upload
from model_engine.kv_cache.tensors import KvTensors
from model_engine.models.decoder import LanguageModel
from model_engine.runner.cuda_graphs import GraphedDecoder
from model_engine.runner.inputs_embeds import given_rows, token_ids_of
from model_engine.sampling.cuda_sampler import CudaSampler
from model_engine.sampling.logits_pipeline import LogitsPipeline
from model_engine.sampling.logits_processors import PostProcessors
from model_engine.step_plan import Chunk, Outcome, StepPlan

SCORED_ROWS = 256  # of a prompt's logits at a time; a whole step's would take gigabytes


class CudaModelRunner:
    steps_ahead = 1

    def __init__(
        self,
        model: LanguageModel,
        kv: KvTensors,
        graph_shapes: list[AttentionMetadataShape],
        post_processors: PostProcessors | None = None,
    ) -> None:
        self.model = model
        self.kv = kv
        self._layers = GraphedDecoder(model, kv, graph_shapes)
        self._post_processors = post_processors or PostProcessors()
        self._draws = model.communicator.shard.rank == 0
        self._sampler = CudaSampler(model.kernels.device)
        self._launched: deque[tuple[Tensor, LogitsPipeline | None, torch.cuda.Event]] = deque()

    def launch(self, plan: StepPlan) -> None:
        self.model.loras.load(plan.lora_loads)
        has_extras = plan.has_extras
        logits_pipeline = (
            LogitsPipeline(plan, self._post_processors) if has_extras and self._draws else None
        )
        if has_extras:
            self.kv.copy_forked_blocks(plan.chunks)
        logits = self.logits(plan, logits_pipeline)
        tokens = torch.empty(0)
        if self._draws and (draws := [draw for chunk in plan.chunks for draw in chunk.draws]):
            carried_from = [chunk.carried_from for chunk in plan.chunks for _ in chunk.draws]
            logits = logits_pipeline.prepare_draws(logits) if logits_pipeline else logits
            drawn = self._sampler.sample(logits, draws, carried_from)
            tokens = drawn.to("cpu", non_blocking=True)
            if logits_pipeline:
                logits_pipeline.measure(drawn)
        done = torch.cuda.Event(blocking=True)
        done.record()
        self._launched.append((tokens, logits_pipeline, done))

    def collect(self) -> list[Outcome]:
        on_host, logits_pipeline, done = self._launched.popleft()
        # not the whole device, which would wait for transfers and for the next step
        done.synchronize()
        tokens = [None if token < 0 else token for token in on_host.tolist()]
        return logits_pipeline.outcomes(tokens) if logits_pipeline else [*tokens]

    def logits(self, plan: StepPlan, logits_pipeline: LogitsPipeline | None = None) -> Tensor:
        """Computes the chunks' KV, and gives a row of logits for each chunk that has a draw."""
        chunks = plan.chunks
        device = self.model.kernels.device
        rows = [end - 1 for end in accumulate(len(chunk.token_ids) for chunk in chunks)]
        parts = [
            [token_id for chunk in chunks for token_id in token_ids_of(chunk)],
            [row for row, chunk in zip(rows, chunks, strict=True) if chunk.draw],
            [
                row
                for row, chunk in zip(rows, chunks, strict=True)
                if chunk.carried_from is not None
            ],
            [chunk.carried_from for chunk in chunks if chunk.carried_from is not None],
        ]
        uploaded = upload(np.fromiter(chain(*parts), np.int64), device)
        token_ids, drawing_rows, carried_rows, carried_from = uploaded.split(
            [len(part) for part in parts]
        )
        if len(carried_rows):
            if self._draws:
                # A failed draw left -1. Its request ends, and this row's result is dropped.
                token_ids[carried_rows] = self._sampler.last_drawn[carried_from].clamp(min=0)
            self.model.communicator.take_from_leader(token_ids)
        spans_by_group = [
            [
                Span(
                    it.start,
                    len(it.token_ids),
                    it.block_tables[group],
                    it.lora_slot,
                    it.num_encoded,
                    it.tree_slots,
                )
                for it in chunks
            ]
            for group in range(len(self.model.spec.layer_groups))
        ]
        has_extras = any(chunk.extras or chunk.num_encoded for chunk in chunks)
        extras = (
            (_position_shifts(chunks), _given(chunks, parts[0], device))
            if has_extras
            else (None, None)
        )
        hidden = self._layers.hidden_states(token_ids, spans_by_group, *extras)
        for last_row, chunk in zip(rows, chunks, strict=True) if has_extras else ():
            if chunk.scoring:
                scored = hidden[last_row + 1 - len(chunk.token_ids) :][: chunk.num_undrawn]
                slices = map(self.model.logits, scored.split(SCORED_ROWS) if len(scored) else ())
                if logits_pipeline:
                    logits_pipeline.score_prompt(chunk, slices)
                else:
                    deque(slices, maxlen=0)  # the leader needs this rank's part of each
        if not len(drawing_rows):
            return torch.empty(0, self.model.spec.vocab_size, device=device)
        return self.model.logits(
            hidden if len(drawing_rows) == len(hidden) else hidden[drawing_rows]
        )


def _given(
    chunks: list[Chunk], token_ids: list[int], device: torch.device
) -> tuple[Tensor, Tensor] | None:
    if (embeddings := given_rows([(chunk, 0, len(chunk.token_ids)) for chunk in chunks])) is None:
        return None
    return upload(np.flatnonzero(np.array(token_ids) == GIVEN), device), upload(embeddings, device)


def _position_shifts(chunks: list[Chunk]) -> np.ndarray | None:
    """How far each row's position is from its token's index, if any is."""
    shifts: list[int] = []
    for chunk in chunks:
        given = chunk.extras and chunk.extras.positions
        shifts += (
            [position - index for index, position in enumerate(given, chunk.start)]
            if given
            else [-chunk.num_encoded] * len(chunk.token_ids)
        )
    return np.array(shifts, np.int64) if any(shifts) else None
