"""The runner of an encoder-only (pooling) model, which gives embeddings or a reranker's scores.

Its chunks are whole prompts, with no samples, and the model works out its own positions. So it has
no use for `prepare_inputs`.
"""

import math
from collections import deque
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from baton.messages import PoolingParams
from baton.response import Embeddings
from model_engine.config.encoder_spec import BertSpec
from model_engine.kernels.attention_backend import LayerCache, Span
from model_engine.kv_cache.tensors import KvTensors
from model_engine.models.bert import BertInput, BertModel
from model_engine.runner.warm_up import doubling_sizes
from model_engine.step_plan import Chunk, ChunkExtras, ChunkScores, Outcome, StepPlan

_DUMMY_TOKEN_ID = 0  # stands for a first token, which ends the request


class PoolingRunner:
    """A synchronous `StepRunner` that encodes each prompt and pools its hidden states.

    A chunk's outcomes are its embeddings and then a dummy token, or None if they are not finite.
    """

    steps_ahead = 0

    def __init__(self, model: BertModel, kv: KvTensors) -> None:
        self.model = model
        self.kv = kv
        self._launched: deque[StepPlan] = deque()

    def launch(self, plan: StepPlan) -> None:
        self._launched.append(plan)

    def collect(self) -> list[Outcome]:
        chunks = self._launched.popleft().chunks
        inputs = [_build_bert_input(chunk) for chunk in chunks]
        lengths = [len(chunk.token_ids) for chunk in chunks]
        spans = [
            Span(0, length, chunk.block_tables[0], num_encoded=length)
            for chunk, length in zip(chunks, lengths, strict=True)
        ]
        [(_, blocks)] = self.kv.layers
        tokens_per_block = self.kv.layout.tokens_per_block
        attn_metadata = self.model.kernels.attention.build_metadata(spans, tokens_per_block)
        hidden = self.model.hidden_states(inputs, LayerCache(blocks, attn_metadata))
        pooled = [
            self._pool(rows, bert_input.pooling)
            for rows, bert_input in zip(hidden.split(lengths), inputs, strict=True)
        ]
        outcomes: list[Outcome] = []
        for rows in pooled:
            outcomes.append(ChunkScores(log_probs=[], logits=b"", embeddings=to_embeddings(rows)))
            outcomes.append(_DUMMY_TOKEN_ID if rows.isfinite().all() else None)
        return outcomes

    def warm_up(self, max_num_tokens: int) -> None:
        """Compiles and loads the kernels of every step up to this size, and of every pooling."""
        spec = cast(BertSpec, self.model.spec.encoder)
        steps = [(size, PoolingParams("mean")) for size in doubling_sizes(max_num_tokens)]
        # The other methods work on one row of each prompt, so one size serves.
        steps += [(1, PoolingParams("cls")), (1, PoolingParams("cls", normalize=True))]
        if spec.num_labels:
            steps.append((1, PoolingParams("score")))
        for num_tokens, pooling in steps:
            extras = ChunkExtras(pooling=pooling)
            chunks = []
            for start in range(0, num_tokens, spec.max_length):
                length = min(spec.max_length, num_tokens - start)
                block_table = [0] * math.ceil(length / self.kv.layout.tokens_per_block)
                chunks.append(
                    Chunk([0] * length, 0, [block_table], sampling_metadata=None, extras=extras)
                )
            self.launch(StepPlan(chunks))
            self.collect()

    def _pool(self, rows: Tensor, pooling: PoolingParams) -> Tensor:
        """Pools one prompt's hidden states.

        Prompts are not batched here, because the order of torch's sums can depend on the shape.
        """
        match pooling.method:
            case "cls":
                rows = rows[:1]
            case "last":
                rows = rows[-1:]
            case "mean":
                rows = rows.float().mean(0, keepdim=True)
            case "score":
                rows = self.model.classify(rows[:1])
        return functional.normalize(rows.float()) if pooling.normalize else rows


def _build_bert_input(chunk: Chunk) -> BertInput:
    assert chunk.extras
    assert chunk.extras.pooling
    return BertInput(chunk.token_ids, chunk.extras.pooling)


def to_embeddings(rows: Tensor) -> Embeddings:
    """Copies rows to the host, in the float32 form of a response. It waits for the device."""
    return Embeddings(width=rows.shape[1], data=rows.to("cpu", torch.float32).numpy().tobytes())
