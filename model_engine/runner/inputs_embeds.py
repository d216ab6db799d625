"""The rows of a step whose embeddings come with their request."""

import numpy as np

from model_engine.kernels.interface import GIVEN
from model_engine.step_plan import Chunk


def token_ids_of(chunk: Chunk) -> list[int]:
    if not (embeddings := chunk.extras and chunk.extras.embeddings):
        return chunk.token_ids
    return [
        GIVEN if row else token_id
        for token_id, row in zip(chunk.token_ids, embeddings, strict=True)
    ]


def given_rows(parts: list[tuple[Chunk, int, int]]) -> np.ndarray | None:
    """Of these chunks, each from one token up to another."""
    rows = [
        np.frombuffer(row, np.float32)
        for chunk, first, end in parts
        if chunk.extras and chunk.extras.embeddings
        for row in chunk.extras.embeddings[first:end]
        if row
    ]
    return np.stack(rows) if rows else None
