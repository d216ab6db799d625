"""Executes step plans one at a time, and samples on the host."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from model_engine.kernels.interface import (
    GIVEN,
    AttentionMetadata,
    Forward,
    Kernels,
    LayerCache,
    ModelInput,
    Replaying,
)
from model_engine.kv_cache.tensors import KvTensors
from model_engine.models.decoder import LanguageModel
from model_engine.runner.prepare_inputs import prepare_inputs
from model_engine.sampling.logits_pipeline import LogitsPipeline
from model_engine.sampling.logits_processors import PostProcessors
from model_engine.sampling.sampler import sample
from model_engine.step_plan import Chunk, Outcome, SamplingMetadata, StepPlan


class ModelRunner:
    steps_ahead = 0

    def __init__(
        self, model: LanguageModel, kv: KvTensors, post_processors: PostProcessors | None = None
    ) -> None:
        self.model = model
        self.kv = kv
        self._post_processors = post_processors or PostProcessors()
        self._launched: deque[StepPlan] = deque()
        kernels = model.kernels
        forward = partial(_forward, model, kv)
        tokens_per_block = kv.layout.tokens_per_block
        self._compute: Callable[[ModelInput], Tensor] = (
            kernels.replayer(forward, tokens_per_block, model.spec.hidden_size)
            if isinstance(kernels, Replaying) and not model.taps.names
            else partial(_call_directly, kernels, forward, tokens_per_block, model.spec.hidden_size)
        )

    def launch(self, plan: StepPlan) -> None:
        self._launched.append(plan)

    def collect(self) -> list[Outcome]:
        return self.run(self._launched.popleft())

    def run(self, plan: StepPlan) -> list[Outcome]:
        self.model.loras.load(plan.lora_loads)
        if self.model.communicator.shard.rank:  # only the leader draws
            self.kv.copy_forked_blocks(plan.chunks)
            self.logits(plan)
            return []
        if not plan.has_extras:
            return _sample_plainly(self.logits(plan), plan.chunks)
        self.kv.copy_forked_blocks(plan.chunks)
        logits_pipeline = LogitsPipeline(plan, self._post_processors)
        scored = [chunk for chunk in plan.chunks if chunk.scoring]
        sizes = [
            sum(bool(chunk.draw) for chunk in plan.chunks),
            *(chunk.num_undrawn for chunk in scored),
        ]
        drawn, *prompts = self.logits(plan).split(sizes)
        for chunk, logits in zip(scored, prompts, strict=True):
            logits_pipeline.score_prompt(chunk, [logits] if len(logits) else [])
        tokens = _sample(logits_pipeline.prepare_draws(drawn), logits_pipeline.draws)
        logits_pipeline.measure(
            torch.tensor([-1 if token is None else token for token in tokens], device=drawn.device)
        )
        return logits_pipeline.outcomes(tokens)

    def logits(self, plan: StepPlan) -> Tensor:
        """Computes the chunks' KV. Gives a row for each chunk that has a draw, then the other rows of scored ones."""
        return self._compute(prepare_inputs(plan.chunks, logits_first=True))


def _sample(logits: Tensor, draws: list[SamplingMetadata]) -> list[int | None]:
    return [sample(row, draw) for row, draw in zip(logits.cpu().numpy(), draws, strict=True)]


def _sample_plainly(logits: Tensor, chunks: list[Chunk]) -> list[Outcome]:
    """It spares itself the draws that follow a wrong guess."""
    tokens: list[Outcome] = []
    rows = iter(logits.cpu().numpy())
    awaited: tuple[int, Outcome] = -1, None  # the place of the last right token, and what it drew
    for chunk in chunks:
        if chunk.draw:
            row = next(rows)
            is_right = not chunk.is_draft or awaited == (chunk.parent_place, chunk.token_ids[0])
            tokens.append(sample(row, chunk.draw) if is_right or chunk.probe is not None else None)
            if is_right:
                awaited = chunk.place, tokens[-1]
    return tokens


def _forward(
    model: LanguageModel,
    kv: KvTensors,
    token_ids: Tensor,
    positions: Tensor,
    given: Tensor,
    attn_metadatas: Sequence[AttentionMetadata],
    num_logits: int,
) -> Tensor:
    hidden = model.hidden_states(
        token_ids,
        positions,
        given,
        [LayerCache(blocks, attn_metadatas[group]) for group, blocks in kv.layers],
    )
    return (
        model.logits(hidden[:num_logits])
        if num_logits
        else hidden.new_empty(0, model.spec.vocab_size).float()
    )


def _call_directly(
    kernels: Kernels, forward: Forward, tokens_per_block: int, width: int, step: ModelInput
) -> Tensor:
    token_ids, positions = (
        torch.tensor(values, device=kernels.device)
        for values in (step.token_ids, step.compute_positions())
    )
    attn_metadatas = [
        kernels.build_attn_metadata(spans, tokens_per_block) for spans in step.spans_by_group
    ]
    given = token_ids.new_empty(len(token_ids), width, dtype=kernels.activation_dtype)
    if step.inputs_embeds is not None:
        given[token_ids == GIVEN] = torch.from_numpy(step.inputs_embeds).to(given)
    return forward(token_ids, positions, given, attn_metadatas, len(step.logits_indices))
