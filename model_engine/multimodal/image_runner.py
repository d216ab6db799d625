"""The runner of a vision-language model: it runs the vision tower, and wraps the model's runner."""

from dataclasses import replace

import numpy as np
import torch

from model_engine.multimodal.encoder_cache import EncodeFn, EncoderCache
from model_engine.step_plan import Chunk, Outcome, StepPlan, StepRunner


class ImageRunner:
    """A `StepRunner` that replaces each chunk's images with their embeddings (inputs_embeds).

    Only a worker's leader has one, so its followers get embeddings and never an image file.
    """

    def __init__(
        self, runner: StepRunner, hidden_size: int, encoder_cache: EncoderCache[EncodeFn]
    ) -> None:
        self.steps_ahead = runner.steps_ahead
        self._runner = runner
        self._hidden_size = hidden_size
        self._encoder_cache = encoder_cache

    def launch(self, plan: StepPlan) -> None:
        mm_items = [item for chunk in plan.chunks if chunk.extras for item in chunk.extras.mm_items]
        if mm_items:
            images = [mm_item for mm_item in mm_items if mm_item.kind == "image"]
            embeddings_by_digest = {
                digest: rows.to("cpu", torch.float32).numpy()
                for digest, rows in self._encoder_cache.get_or_encode(images).items()
            }
            for mm_item in mm_items:
                if mm_item.kind == "rows":  # the request supplied the embeddings itself
                    values = np.frombuffer(mm_item.data, np.float32)
                    embeddings_by_digest[mm_item.digest] = values.reshape(-1, self._hidden_size)
            chunks = [_add_embeddings(chunk, embeddings_by_digest) for chunk in plan.chunks]
            plan = replace(plan, chunks=chunks)
        self._runner.launch(plan)

    def collect(self) -> list[Outcome]:
        return self._runner.collect()


def _add_embeddings(chunk: Chunk, embeddings_by_digest: dict[bytes, np.ndarray]) -> Chunk:
    """Returns a chunk with an embedding for each of its image tokens, in place of its images."""
    if not (chunk.extras and chunk.extras.mm_items):
        return chunk
    embeddings = list(chunk.extras.inputs_embeds or [None] * len(chunk.token_ids))
    for mm_item in chunk.extras.mm_items:
        positions = (
            position for start, end in mm_item.prompt_ranges for position in range(start, end)
        )
        for position, row in zip(positions, embeddings_by_digest[mm_item.digest], strict=True):
            if 0 <= position - chunk.start < len(embeddings):
                embeddings[position - chunk.start] = row.tobytes()
    return replace(chunk, extras=replace(chunk.extras, inputs_embeds=embeddings, mm_items=()))
