"""Cuts long sound into the windows that a model hears at once."""

from collections.abc import Iterator

import numpy as np

_PAUSE_S = 0.2  # longer than the silences within a word
_SHORTEST_END_S = 2.0  # a model makes words up for a mere scrap


def windows_of(samples: np.ndarray, rate: int, max_samples: int) -> Iterator[np.ndarray]:
    """Each but the last ends amid the quietest pause in the last third of its room."""
    pause, earliest = round(_PAUSE_S * rate), max_samples * 2 // 3
    while len(samples) > max_samples:
        latest = min(max_samples, len(samples) - round(_SHORTEST_END_S * rate))
        totals = np.cumsum(np.square(samples[earliest:latest], dtype=np.int64))
        energies = totals[pause:] - totals[:-pause]
        cut = latest - int(energies[::-1].argmin()) - pause // 2  # the latest of equals
        yield samples[:cut]
        samples = samples[cut:]
    yield samples
