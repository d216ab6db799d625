"""The rules of sampler.py, carried out on the GPU, so that a step never waits for the host."""

import numpy as np
from torch import Tensor

from model_engine.kernels.cuda.draw import draw_tokens
from model_engine.kernels.cuda.penalties import BANNED, penalise
from model_engine.kernels.upload import upload
from model_engine.sampling.sampler import keyed_uniform
from model_engine.step_plan import Draw


def sample_on_device(logits: Tensor, draws: list[Draw], carried_from: list[int | None], last_drawn: Tensor) -> Tensor:
    """A token for each row, or -1 where there is none to be had. The logits are overwritten.

    A draw that is carried from one of the step before has that one's token, in `last_drawn`, as its newest output.
    """
    device = logits.device
    penalties = [
        (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty)
        for sampling in (draw.sampling for draw in draws)
    ]
    if set(penalties) != {(1, 0, 0)} or any(draw.banned_ids for draw in draws):
        marks = [_marks(draw) for draw in draws]
        bounds = np.cumsum([0, *map(len, marks)])
        ranges = np.column_stack([bounds[:-1], bounds[1:], [-1 if each is None else each for each in carried_from]])
        tables = np.array(penalties, np.float64), ranges.astype(np.int32), np.concatenate(marks).astype(np.int32)
        device_penalties, device_ranges, device_marks = (upload(table, device) for table in tables)
        penalise(logits, device_penalties, device_ranges, device_marks, last_drawn)
    return draw_tokens(logits, upload(np.array([_settings(draw) for draw in draws], np.float64), device))


def _settings(draw: Draw) -> tuple[float, ...]:
    sampling = draw.sampling
    uniform = keyed_uniform(sampling.seed, draw.sequence_index, draw.position)
    return sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, uniform


def _marks(draw: Draw) -> np.ndarray:
    """A row for each token that the draw names: the token, and how often the output has it or BANNED."""
    tokens, places = np.unique(np.array(draw.banned_ids + draw.output + draw.prompt, np.int64), return_inverse=True)
    banned, emitted, _ = np.split(places, np.cumsum([len(draw.banned_ids), len(draw.output)]))
    counts = np.bincount(emitted, minlength=len(tokens))
    counts[banned] = BANNED.value
    return np.column_stack([tokens, counts])
