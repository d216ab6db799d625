"""Audio samples and files for tests."""

import wave
from io import BytesIO
from pathlib import Path

import av
import numpy as np

SPEECH = Path(__file__).parents[1] / "data" / "speech.flac"  # made by espeak-ng
SPOKEN = "This is a test. Thank you very much for your time."


def speech():
    """Returns the samples of the recorded speech, as int16 at 16 kHz."""
    with av.open(SPEECH) as file:
        return np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])


def wav(samples, rate=16_000):
    """Returns a wav file of int16 samples, which have a column for each channel if several."""
    num_channels = samples.size // len(samples) if samples.size else 1
    file = BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setnchannels(num_channels)
        writer.setsampwidth(2)
        writer.setframerate(rate)
        writer.writeframes(samples.astype("<i2").tobytes())
    return file.getvalue()


def encode_audio(samples, container, codec, rate=16_000, layout="mono"):
    """Returns an audio file in this format, from mono int16 samples at 16 kHz."""
    file = BytesIO()
    with av.open(file, "w", format=container) as output:
        write_audio(output, samples, codec, rate, layout)
    return file.getvalue()


def write_audio(output, samples, codec, rate=16_000, layout="mono"):
    track = output.add_stream(codec, rate=rate, layout=layout, options={"strict": "experimental"})
    frame = av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
    frame.sample_rate = 16_000
    frame.pts = 0
    output.mux([*track.encode(frame), *track.encode(None)])
