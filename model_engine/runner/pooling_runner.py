"""Executes the steps of an encoder-only model, whose chunks are whole prompts."""

from collections import deque
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from baton.messages import PoolingParams
from baton.response import Embeddings
from model_engine.config.encoder_spec import BertSpec
from model_engine.kernels.interface import LayerCache, Span
from model_engine.kv_cache.tensors import KvTensors
from model_engine.models.bert import Bert, BertInput
from model_engine.runner.warm_up import doubling_to
from model_engine.step_plan import Chunk, ChunkExtras, Outcome, Scores, StepPlan

_DONE = 0  # in place of a first token, which ends the request


class PoolingRunner:
    steps_ahead = 0

    def __init__(self, model: Bert, kv: KvTensors) -> None:
        self.model = model
        self.kv = kv
        self._launched: deque[StepPlan] = deque()

    def launch(self, plan: StepPlan) -> None:
        self._launched.append(plan)

    def collect(self) -> list[Outcome]:
        chunks = self._launched.popleft().chunks
        texts = list(map(_text_of, chunks))
        lengths = [len(chunk.token_ids) for chunk in chunks]
        spans = [
            Span(0, n, chunk.block_tables[0], num_encoded=n)
            for chunk, n in zip(chunks, lengths, strict=True)
        ]
        [(_, blocks)] = self.kv.layers
        attn_metadata = self.model.kernels.build_attn_metadata(
            spans, self.kv.layout.tokens_per_block
        )
        hidden = self.model.hidden_states(texts, LayerCache(blocks, attn_metadata))
        pooled = [
            self._pool(rows, text.tokenized)
            for rows, text in zip(hidden.split(lengths), texts, strict=True)
        ]
        outcomes: list[Outcome] = []
        for rows in pooled:
            outcomes += [
                Scores([], b"", embeddings_of(rows)),
                _DONE if rows.isfinite().all() else None,
            ]
        return outcomes

    def warm_up(self, max_num_tokens: int) -> None:
        """Compiles and loads the kernels of every step up to this size, and of every way to pool."""
        spec = cast(BertSpec, self.model.spec.encoder)
        steps = [(size, PoolingParams("mean")) for size in doubling_to(max_num_tokens)]
        # These work on one row of each text, so one size serves.
        steps += [(1, PoolingParams("cls")), (1, PoolingParams("cls", normalize=True))]
        if spec.num_labels:
            steps.append((1, PoolingParams("score")))
        for num_tokens, pooling in steps:
            chunks = []
            for start in range(0, num_tokens, spec.max_length):
                length = min(spec.max_length, num_tokens - start)
                table = [0] * -(-length // self.kv.layout.tokens_per_block)
                chunks.append(
                    Chunk([0] * length, 0, [table], None, extras=ChunkExtras(pooling=pooling))
                )
            self.launch(StepPlan(chunks))
            self.collect()

    def _pool(self, rows: Tensor, tokenized: PoolingParams) -> Tensor:
        """Each text by itself, because the order of torch's sums can depend on the shape."""
        match tokenized.method:
            case "cls":
                rows = rows[:1]
            case "last":
                rows = rows[-1:]
            case "mean":
                rows = rows.float().mean(0, keepdim=True)
            case "score":
                rows = self.model.classify(rows[:1])
        return functional.normalize(rows.float()) if tokenized.normalize else rows


def _text_of(chunk: Chunk) -> BertInput:
    assert chunk.extras
    assert chunk.extras.pooling
    return BertInput(chunk.token_ids, chunk.extras.pooling)


def embeddings_of(rows: Tensor) -> Embeddings:
    return Embeddings(width=rows.shape[1], data=rows.to("cpu", torch.float32).numpy().tobytes())
