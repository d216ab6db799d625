"""Cuts long sound into the windows that a model hears at once, and tells which of them are plainly without speech."""

from collections.abc import Iterator

import numpy as np

_PAUSE_S = 0.2  # longer than the silences within a word
_SHORTEST_END_S = 2.0  # a model makes words up for a mere scrap

_MAX_SILENT_AMPLITUDE = 8  # of 32,768, which is -72 dB: no more than dither
_NUM_BANDS = 8
_SYLLABLE_FRAMES = 20  # of 10 ms each
_EDGE_FRAMES = 3  # these hear the click at which the sound begins or ends
_MIN_STEADY_FRAMES = 100
_MAX_STEADY_RISE_DB = 3.0
_DB_PER_FEATURE_UNIT = 40


def windows_of(samples: np.ndarray, rate: int, max_samples: int) -> Iterator[np.ndarray]:
    """Each but the last ends amid the quietest pause in the last third of its room."""
    while len(samples) > max_samples:
        latest = min(max_samples, len(samples) - round(_SHORTEST_END_S * rate))
        cut = _quietest_pause(samples, rate, max_samples * 2 // 3, latest)
        yield samples[:cut]
        samples = samples[cut:]
    yield samples


def halves_of(samples: np.ndarray, rate: int) -> list[np.ndarray]:
    """Cuts a window of a second or more in two, amid the quietest pause in its middle third."""
    cut = _quietest_pause(samples, rate, len(samples) // 3, len(samples) * 2 // 3)
    return [samples[:cut], samples[cut:]]


def is_silent_or_steady(samples: np.ndarray, log_mel: np.ndarray) -> bool:
    """Whether a window is silence, or an unchanging sound such as hiss or hum, for which Whisper makes words up.

    `log_mel` has Whisper's features of the samples, as [mel bins, frames] without the padding. Speech makes some band
    of frequencies louder for the length of a syllable, even under noise that is louder than the speech.
    """
    if int(samples.max()) - int(samples.min()) <= 2 * _MAX_SILENT_AMPLITUDE:
        return True
    if log_mel.shape[1] < _MIN_STEADY_FRAMES:
        return False
    for band in np.array_split(log_mel[:, _EDGE_FRAMES:-_EDGE_FRAMES], _NUM_BANDS):
        levels = np.convolve(
            band.mean(axis=0), np.ones(_SYLLABLE_FRAMES) / _SYLLABLE_FRAMES, "valid"
        )
        if (levels.max() - np.median(levels)) * _DB_PER_FEATURE_UNIT > _MAX_STEADY_RISE_DB:
            return False
    return True


def _quietest_pause(samples: np.ndarray, rate: int, earliest: int, latest: int) -> int:
    """The index of the middle of the pause. Of equally quiet ones it takes the latest."""
    pause = round(_PAUSE_S * rate)
    totals = np.cumsum(np.square(samples[earliest:latest], dtype=np.int64))
    energies = totals[pause:] - totals[:-pause]
    return latest - int(energies[::-1].argmin()) - pause // 2
