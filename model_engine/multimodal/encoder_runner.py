"""The runner of an encoder-decoder model: it runs the encoder, and wraps the decoder's runner.

The encoder's output takes a sequence's first `num_encoded` slots, which hold the K and V of
cross-attention. The scheduler treats those slots as prompt tokens.
"""

from collections import deque
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from model_engine.kernels.attention_backend import Span
from model_engine.kv_cache.tensors import KvTensors
from model_engine.models.seq2seq import Encoder
from model_engine.multimodal.encoder_cache import EncoderCache
from model_engine.runner.pooling_runner import to_embeddings
from model_engine.step_plan import Chunk, ChunkScores, Outcome, StepPlan, StepRunner


class _EncoderStep(NamedTuple):
    """A step that has been launched and not yet collected."""

    chunks: list[Chunk]
    encoder_outputs: dict[int, Tensor]  # by a chunk's index: the encoder's rows that it covers
    runs_decoder: bool


class EncoderRunner:
    """A `StepRunner` that stores each step's cross-attention KV, and passes on the decoder's part.

    The encoder reads all of an input at once. Each row of its output then has KV of its own, so a
    chunk or a cache hit may end anywhere among those rows.
    """

    def __init__(
        self, decoder_runner: StepRunner, kv: KvTensors, encoder_cache: EncoderCache[Encoder]
    ) -> None:
        self.steps_ahead = decoder_runner.steps_ahead
        self._decoder_runner = decoder_runner
        self._kv = kv
        self._encoder_cache = encoder_cache
        self._launched: deque[_EncoderStep] = deque()

    def launch(self, plan: StepPlan) -> None:
        chunks = plan.chunks
        indices = [index for index, chunk in enumerate(chunks) if chunk.start < chunk.num_encoded]
        encoder_outputs = {}
        if indices:
            outputs = self._encode_and_store([chunks[index] for index in indices])
            encoder_outputs = dict(zip(indices, outputs, strict=True))
        decoder_chunks = [
            _drop_encoder_part(chunk)
            for chunk in chunks
            if chunk.start + len(chunk.token_ids) > chunk.num_encoded
        ]
        if decoder_chunks:
            self._decoder_runner.launch(replace(plan, chunks=decoder_chunks))
        step = _EncoderStep(chunks, encoder_outputs, runs_decoder=bool(decoder_chunks))
        self._launched.append(step)

    def collect(self) -> list[Outcome]:
        chunks, encoder_outputs, runs_decoder = self._launched.popleft()
        if not runs_decoder and self._kv.device.type == "cuda":
            # The KV must be in place on return, and there is no decoder step to wait for.
            torch.cuda.current_stream().synchronize()
        decoder_outcomes = iter(self._decoder_runner.collect() if runs_decoder else ())
        outcomes: list[Outcome] = []
        for index, chunk in enumerate(chunks):
            if chunk.scoring:
                rows = encoder_outputs.get(index)
                embeddings = None if rows is None else to_embeddings(rows)
                outcomes.append(ChunkScores(log_probs=[], logits=b"", embeddings=embeddings))
            outcomes += islice(decoder_outcomes, len(chunk.all_sampling_metadata))
        return outcomes

    def _encode_and_store(self, chunks: list[Chunk]) -> list[Tensor]:
        """Stores the KV of the encoder's rows that each chunk covers, and returns those rows."""
        mm_items = [chunk.extras.mm_items[0] for chunk in chunks if chunk.extras]
        whole_outputs = self._encoder_cache.get_or_encode(mm_items)
        outputs = []
        spans = []
        for chunk, mm_item in zip(chunks, mm_items, strict=True):
            rows = whole_outputs[mm_item.digest][chunk.start : chunk.start + len(chunk.token_ids)]
            outputs.append(rows)
            spans.append(Span(chunk.start, len(rows), chunk.block_tables[0]))
        self._encoder_cache.encoder.store(torch.cat(outputs), spans, self._kv)
        return outputs


def _drop_encoder_part(chunk: Chunk) -> Chunk:
    """Returns a chunk without its encoder slots, and without the extras that concern them."""
    if chunk.extras is None:
        return chunk
    start = max(chunk.start, chunk.num_encoded)
    token_ids = chunk.token_ids[start - chunk.start :]
    extras = replace(chunk.extras, scoring=None, mm_items=())
    return replace(chunk, token_ids=token_ids, start=start, extras=extras)
