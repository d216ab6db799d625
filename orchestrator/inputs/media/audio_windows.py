"""Splits long audio into the windows that Whisper reads, and detects windows without speech."""

from collections.abc import Iterator

import numpy as np

_PAUSE_S = 0.2  # longer than the silences within a word
_MIN_LAST_WINDOW_S = 2.0  # the model hallucinates words for a shorter one

_MAX_SILENT_AMPLITUDE = 8  # of 32,768, which is -72 dB: no more than dither
_NUM_BANDS = 8
_SYLLABLE_FRAMES = 20  # of 10 ms each
_EDGE_FRAMES = 3  # ignored at each end, where the audio begins or stops with a click
_MIN_STEADY_FRAMES = 100
_MAX_STEADY_RISE_DB = 3.0
_DB_PER_FEATURE_UNIT = 40


def split_into_windows(samples: np.ndarray, rate: int, max_samples: int) -> Iterator[np.ndarray]:
    """Splits audio into consecutive windows of at most `max_samples`.

    To keep words whole, each cut is at the quietest pause in the last third of a full window.
    """
    while len(samples) > max_samples:
        earliest = max_samples * 2 // 3
        latest = min(max_samples, len(samples) - round(_MIN_LAST_WINDOW_S * rate))
        cut = _find_quietest_pause(samples, rate, earliest, latest)
        yield samples[:cut]
        samples = samples[cut:]
    yield samples


def split_in_half(samples: np.ndarray, rate: int) -> list[np.ndarray]:
    """Splits a window of a second or more in two, at the quietest pause in its middle third."""
    cut = _find_quietest_pause(samples, rate, len(samples) // 3, len(samples) * 2 // 3)
    return [samples[:cut], samples[cut:]]


def is_silent_or_steady(samples: np.ndarray, log_mel: np.ndarray) -> bool:
    """Whether a window is silence or steady noise (hiss, hum), for which Whisper hallucinates.

    `log_mel` has Whisper's features of the samples, as [mel bins, frames] without the padding.
    Speech makes some band of frequencies louder for the length of a syllable, even under noise that
    is louder than the speech.
    """
    if int(samples.max()) - int(samples.min()) <= 2 * _MAX_SILENT_AMPLITUDE:
        return True
    if log_mel.shape[1] < _MIN_STEADY_FRAMES:
        return False
    moving_average = np.ones(_SYLLABLE_FRAMES) / _SYLLABLE_FRAMES
    for band in np.array_split(log_mel[:, _EDGE_FRAMES:-_EDGE_FRAMES], _NUM_BANDS):
        levels = np.convolve(band.mean(axis=0), moving_average, "valid")
        rise_db = (levels.max() - np.median(levels)) * _DB_PER_FEATURE_UNIT
        if rise_db > _MAX_STEADY_RISE_DB:
            return False
    return True


def _find_quietest_pause(samples: np.ndarray, rate: int, earliest: int, latest: int) -> int:
    """Returns the index of the middle of the quietest pause in a range. The latest wins a tie."""
    pause_samples = round(_PAUSE_S * rate)
    cumulative_energy = np.cumsum(np.square(samples[earliest:latest], dtype=np.int64))
    energies = cumulative_energy[pause_samples:] - cumulative_energy[:-pause_samples]
    pause_end = latest - int(energies[::-1].argmin())
    return pause_end - pause_samples // 2
