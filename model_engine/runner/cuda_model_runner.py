"""The GPU's model runner, the counterpart of vLLM's `GPUModelRunner`.

Launching a step never waits for the device, so the host prepares a step while the one before it
runs (overlap scheduling). `cuda_graphs.py` runs the layers, and `CudaSampler` samples.
"""

from collections import deque
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from model_engine.kernels.cuda.attention_metadata import AttentionMetadataShape
from model_engine.kernels.interface import ModelInput
from model_engine.kernels.upload import upload
from model_engine.kv_cache.tensors import KvTensors
from model_engine.models.interface import LanguageModel
from model_engine.runner.cuda_graphs import CudaGraphRunner
from model_engine.runner.prepare_inputs import prepare_inputs
from model_engine.sampling.cuda_sampler import CudaSampler
from model_engine.sampling.logits_pipeline import LogitsPipeline
from model_engine.sampling.logits_processors import PostProcessors
from model_engine.step_plan import Chunk, Outcome, SamplingMetadata, StepPlan

# A prompt's logits are computed this many rows at a time. A whole step's would take gigabytes.
SCORED_ROWS = 256


class _LaunchedStep(NamedTuple):
    """A step that the device may still be running."""

    token_ids: Tensor  # on the host, and valid once `done` has been reached
    pipeline: LogitsPipeline | None
    done: torch.cuda.Event


class CudaModelRunner:
    """An asynchronous `StepRunner`: `launch` queues a step on the GPU, and `collect` waits for it.

    Every rank has one, but only the leader samples.
    """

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
        self._graph_runner = CudaGraphRunner(model, kv, graph_shapes)
        self._post_processors = post_processors or PostProcessors()
        self._is_leader = model.communicator.shard.rank == 0
        self._sampler = CudaSampler(model.kernels.device)
        self._launched: deque[_LaunchedStep] = deque()

    def launch(self, plan: StepPlan) -> None:
        self.model.loras.load(plan.lora_loads)
        pipeline = None
        if plan.has_extras:
            self.kv.copy_forked_blocks(plan.chunks)
            if self._is_leader:
                pipeline = LogitsPipeline(plan, self._post_processors)
        logits = self.compute_logits(plan, pipeline)
        if self._is_leader and len(logits):
            token_ids = self._sample(logits, plan.chunks, pipeline)
        else:
            token_ids = torch.empty(0)
        done = torch.cuda.Event(blocking=True)
        done.record()
        self._launched.append(_LaunchedStep(token_ids, pipeline, done))

    def collect(self) -> list[Outcome]:
        step = self._launched.popleft()
        # Synchronising the whole device would also wait for KV transfers and for the next step.
        step.done.synchronize()
        token_ids = [None if token_id < 0 else token_id for token_id in step.token_ids.tolist()]
        return step.pipeline.build_outcomes(token_ids) if step.pipeline else [*token_ids]

    def compute_logits(self, plan: StepPlan, pipeline: LogitsPipeline | None = None) -> Tensor:
        """Runs the forward pass, which stores the chunks' KV, and returns the logits.

        There is a row for each chunk that samples. The logits of scored prompts go to `pipeline`.
        """
        model_input = prepare_inputs(plan.chunks, logits_first=False)
        token_ids, logits_indices = self._upload_tokens(model_input, plan.chunks)
        hidden = self._graph_runner.forward(token_ids, model_input)
        self._score_prompts(plan.chunks, hidden, pipeline)
        num_logits = len(model_input.logits_indices)
        if not num_logits:
            return torch.empty(0, self.model.spec.vocab_size, device=self.model.kernels.device)
        if num_logits < len(model_input.token_ids):
            hidden = hidden[logits_indices]
        return self.model.logits(hidden)

    def _sample(
        self, logits: Tensor, chunks: list[Chunk], pipeline: LogitsPipeline | None
    ) -> Tensor:
        """Queues the sampling, and returns the host tensor that its tokens will be copied to."""
        metadatas: list[SamplingMetadata] = []
        prev_sample_indices: list[int | None] = []
        for chunk in chunks:
            for metadata in chunk.all_sampling_metadata:
                metadatas.append(metadata)
                prev_sample_indices.append(chunk.prev_sample_index)
        if pipeline:
            logits = pipeline.process_logits(logits)
        token_ids = self._sampler.sample(logits, metadatas, prev_sample_indices)
        on_host = token_ids.to("cpu", non_blocking=True)
        if pipeline:
            pipeline.start_log_probs(token_ids)
        return on_host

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
            if chunk.prev_sample_index is not None:
                rows.append(last_row)
                sources.append(chunk.prev_sample_index)
        parts = [model_input.token_ids, model_input.logits_indices, rows, sources]
        uploaded = upload(np.fromiter(chain(*parts), np.int64), self.model.kernels.device)
        sizes = [len(part) for part in parts]
        token_ids, logits_indices, carried_rows, prev_sample_indices = uploaded.split(sizes)
        if rows:
            if self._is_leader:
                # A failed sample left -1. Its request ends, and this row's result is dropped.
                token_ids[carried_rows] = self._sampler.last_sampled[prev_sample_indices].clamp(
                    min=0
                )
            self.model.communicator.broadcast(token_ids)
        return token_ids, logits_indices

    def _score_prompts(
        self, chunks: list[Chunk], hidden: Tensor, pipeline: LogitsPipeline | None
    ) -> None:
        """Computes the logits of the chunks that score their prompt, SCORED_ROWS rows at a time."""
        first_row = 0
        for chunk in chunks:
            if chunk.extras and chunk.extras.scoring:  # quicker than the `scoring` property
                scored = hidden[first_row : first_row + chunk.num_unsampled_rows]
                slices = scored.split(SCORED_ROWS) if len(scored) else ()
                logits_slices = map(self.model.logits, slices)
                if pipeline:
                    pipeline.score_prompt(chunk, logits_slices)
                else:
                    # A follower drops them, but the leader needs this rank's part of each.
                    deque(logits_slices, maxlen=0)
            first_row += len(chunk.token_ids)
