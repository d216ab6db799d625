"""Gives each chunk the embeddings of the images that it covers, before another runner sees it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from baton.messages import MultiModalItem
from model_engine.multimodal.encoder_cache import EncoderCache
from model_engine.step_plan import Chunk, Outcome, StepPlan, StepRunner

ImageTower = Callable[[Sequence[MultiModalItem]], list[Tensor]]


class ImageRunner:
    """Only a worker's leader has one, so its other ranks get rows and never a file."""

    def __init__(self, runner: StepRunner, width: int, tower: EncoderCache[ImageTower]) -> None:
        self.steps_ahead = runner.steps_ahead
        self._runner = runner
        self._width = width
        self._tower = tower

    def launch(self, plan: StepPlan) -> None:
        if media := [
            mm_item for chunk in plan.chunks if chunk.extras for mm_item in chunk.extras.media
        ]:
            seen = self._tower.rows_of(each for each in media if each.kind == "image")
            rows = {digest: each.to("cpu", torch.float32).numpy() for digest, each in seen.items()}
            for ready in (each for each in media if each.kind == "rows"):
                rows[ready.digest] = np.frombuffer(ready.data, np.float32).reshape(-1, self._width)
            plan = replace(plan, chunks=[_with_rows(chunk, rows) for chunk in plan.chunks])
        self._runner.launch(plan)

    def collect(self) -> list[Outcome]:
        return self._runner.collect()


def _with_rows(chunk: Chunk, rows: dict[bytes, np.ndarray]) -> Chunk:
    if not (chunk.extras and chunk.extras.media):
        return chunk
    embeddings = list(chunk.extras.embeddings or [None] * len(chunk.token_ids))
    for mm_item in chunk.extras.media:
        places = (place for start, end in mm_item.places for place in range(start, end))
        for place, row in zip(places, rows[mm_item.digest], strict=True):
            if 0 <= place - chunk.start < len(embeddings):
                embeddings[place - chunk.start] = row.tobytes()
    return replace(chunk, extras=replace(chunk.extras, embeddings=embeddings, media=()))
