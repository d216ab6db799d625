"""Executes step plans on a GPU. Launching one never waits, so the host prepares a step while the one before it runs."""

from collections import deque
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from model_engine.kernels.cuda.attention_metadata import AttentionMetadataShape
from model_engine.kernels.interface import GIVEN, ModelInput
from model_engine.kernels.upload import upload
from model_engine.kv_cache.tensors import KvTensors
from model_engine.models.decoder import LanguageModel
from model_engine.runner.cuda_graphs import GraphedDecoder
from model_engine.runner.prepare_inputs import prepare_inputs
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
        model_input = prepare_inputs(chunks, logits_first=False)
        token_ids, logits_indices = self._upload_tokens(model_input, chunks)
        hidden = self._layers.hidden_states(
            token_ids,
            model_input.spans_by_group,
            model_input.position_shifts,
            _upload_inputs_embeds(model_input, device),
        )
        self._score_prompts(chunks, hidden, logits_pipeline)
        if not len(logits_indices):
            return torch.empty(0, self.model.spec.vocab_size, device=device)
        if len(logits_indices) < len(hidden):
            hidden = hidden[logits_indices]
        return self.model.logits(hidden)

    def _upload_tokens(self, model_input: ModelInput, chunks: list[Chunk]) -> tuple[Tensor, Tensor]:
        """Returns the step's token IDs and its `logits_indices` on the device, from one upload.

        With overlap scheduling, a decode's token is still being sampled by the step before. That
        token is *carried*: it is copied on the device, so the host need not wait for it.
        """
        rows: list[int] = []
        sources: list[int] = []
        last_row = -1
        for chunk in chunks:
            last_row += len(chunk.token_ids)
            if chunk.carried_from is not None:
                rows.append(last_row)
                sources.append(chunk.carried_from)
        parts = [model_input.token_ids, model_input.logits_indices, rows, sources]
        uploaded = upload(np.fromiter(chain(*parts), np.int64), self.model.kernels.device)
        sizes = [len(part) for part in parts]
        token_ids, logits_indices, carried_rows, carried_from = uploaded.split(sizes)
        if rows:
            if self._draws:
                # A failed sample left -1. Its request ends, and this row's result is dropped.
                token_ids[carried_rows] = self._sampler.last_drawn[carried_from].clamp(min=0)
            self.model.communicator.take_from_leader(token_ids)
        return token_ids, logits_indices

    def _score_prompts(
        self, chunks: list[Chunk], hidden: Tensor, logits_pipeline: LogitsPipeline | None
    ) -> None:
        """Computes the logits of the chunks that score their prompt, SCORED_ROWS rows at a time."""
        first_row = 0
        for chunk in chunks:
            if chunk.extras and chunk.extras.scoring:  # quicker than the `scoring` property
                scored = hidden[first_row : first_row + chunk.num_undrawn]
                slices = scored.split(SCORED_ROWS) if len(scored) else ()
                logits_slices = map(self.model.logits, slices)
                if logits_pipeline:
                    logits_pipeline.score_prompt(chunk, logits_slices)
                else:
                    # A follower drops them, but the leader needs this rank's part of each.
                    deque(logits_slices, maxlen=0)
            first_row += len(chunk.token_ids)


def _upload_inputs_embeds(
    model_input: ModelInput, device: torch.device
) -> tuple[Tensor, Tensor] | None:
    """Returns the rows that come with an embedding and those embeddings, if the step has any."""
    if model_input.inputs_embeds is None:
        return None
    rows = np.flatnonzero(np.array(model_input.token_ids) == GIVEN)
    return upload(rows, device), upload(model_input.inputs_embeds, device)
