"""Sound files for tests."""

import wave
from io import BytesIO
from pathlib import Path

import av
import numpy as np

SPEECH = Path(__file__).parents[1] / "data" / "speech.flac"  # made by espeak-ng
SPOKEN = "This is a test. Thank you very much for your time."


def speech():
    """As int16 at 16 kHz."""
    with av.open(SPEECH) as file:
        return np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])


def wav(samples, rate=16_000):
    """Of int16, with a column for each channel if there are several."""
    with wave.open(file := BytesIO(), "wb") as writer:
        writer.setparams(
            (samples.size // len(samples) if samples.size else 1, 2, rate, 0, "NONE", "")
        )
        writer.writeframes(samples.astype("<i2").tobytes())
    return file.getvalue()


def encoded(samples, container, codec, rate=16_000, layout="mono"):
    """`samples` are mono int16 at 16 kHz."""
    with av.open(file := BytesIO(), "w", format=container) as output:
        write_sound(output, samples, codec, rate, layout)
    return file.getvalue()


def write_sound(output, samples, codec, rate=16_000, layout="mono"):
    track = output.add_stream(codec, rate=rate, layout=layout, options={"strict": "experimental"})
    frame = av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
    frame.sample_rate = 16_000
    frame.pts = 0
    output.mux([*track.encode(frame), *track.encode(None)])
