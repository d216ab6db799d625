"""Does the encoder's part of each step, and leaves the decoder's to another runner."""

from collections import deque
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from model_engine.kernels.interface import Span
from model_engine.kv_cache.tensors import KvTensors
from model_engine.models.seq2seq import Encoder
from model_engine.multimodal.encoder_cache import EncoderCache
from model_engine.runner.pooling_runner import embeddings_of
from model_engine.step_plan import Chunk, Outcome, Scores, StepPlan, StepRunner


class _Launched(NamedTuple):
    chunks: list[Chunk]
    encoded: dict[int, Tensor]  # by chunk: the encoder's rows that it has
    decodes: bool


class EncoderRunner:
    """The encoder reads all of an input at once. Each row of its output then has KV of its own, so a chunk or a cache
    hit may end anywhere among them.
    """

    def __init__(self, decoder: StepRunner, kv: KvTensors, encoder: EncoderCache[Encoder]) -> None:
        self.steps_ahead = decoder.steps_ahead
        self._decoder = decoder
        self._kv = kv
        self._encoder = encoder
        self._launched: deque[_Launched] = deque()

    def launch(self, plan: StepPlan) -> None:
        encoding = {
            at: chunk for at, chunk in enumerate(plan.chunks) if chunk.start < chunk.num_encoded
        }
        encoded = (
            dict(zip(encoding, self._store(list(encoding.values())), strict=True))
            if encoding
            else {}
        )
        own = [
            _decoders_part(each)
            for each in plan.chunks
            if each.start + len(each.token_ids) > each.num_encoded
        ]
        if own:
            self._decoder.launch(replace(plan, chunks=own))
        self._launched.append(_Launched(plan.chunks, encoded, bool(own)))

    def collect(self) -> list[Outcome]:
        chunks, encoded, decodes = self._launched.popleft()
        if not decodes and self._kv.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        drawn = iter(self._decoder.collect() if decodes else ())
        outcomes: list[Outcome] = []
        for at, chunk in enumerate(chunks):
            if chunk.scoring:
                outcomes.append(
                    Scores([], b"", embeddings_of(encoded[at]) if at in encoded else None)
                )
            outcomes += islice(drawn, len(chunk.draws))
        return outcomes

    def _store(self, chunks: list[Chunk]) -> list[Tensor]:
        media = [chunk.extras.media[0] for chunk in chunks if chunk.extras]
        whole = self._encoder.rows_of(media)
        parts = [
            whole[mm_item.digest][chunk.start : chunk.start + len(chunk.token_ids)]
            for chunk, mm_item in zip(chunks, media, strict=True)
        ]
        spans = [
            Span(chunk.start, len(rows), chunk.block_tables[0])
            for chunk, rows in zip(chunks, parts, strict=True)
        ]
        self._encoder.tower.store(torch.cat(parts), spans, self._kv)
        return parts


def _decoders_part(chunk: Chunk) -> Chunk:
    if chunk.extras is None:
        return chunk
    start = max(chunk.start, chunk.num_encoded)
    extras = replace(chunk.extras, scoring=None, media=())
    return replace(
        chunk, token_ids=chunk.token_ids[start - chunk.start :], start=start, extras=extras
    )
