"""Decodes a caller's sound file, which nothing vouches for."""

from collections.abc import Iterator
from io import BytesIO
from itertools import chain, groupby

import av
import numpy as np
from av.container import InputContainer

from baton.errors import InvalidRequestError
from orchestrator.inputs.media.audio_lengths import require_whole, wav_understates_length

MAX_SECONDS = 1800
SAMPLE_RATES = range(4000, 384_001)
MAX_CHANNELS = 8
# These two bound the work, which the seconds alone do not.
MAX_SAMPLES = 400_000_000  # of all channels together
MAX_FRAMES = 200_000
_MAX_SKIPPED_PACKETS = 8

_CODECS = (
    "aac", "adpcm_ima_wav", "adpcm_ms", "alac", "flac", "gsm_ms", "libopus", "libvorbis", "mp2", "mp2float", "mp3",
    "mp3float", "opus", "pcm_alaw", "pcm_f32be", "pcm_f32le", "pcm_f64le", "pcm_mulaw", "pcm_s16be", "pcm_s16le",
    "pcm_s24be", "pcm_s24le", "pcm_s32le", "pcm_u8", "vorbis",
)  # fmt: skip
_OPTIONS = {
    # none of these makes FFmpeg open what the file names
    "format_whitelist": "flac,matroska,mov,mp3,ogg,wav",
    "protocol_whitelist": "none",  # nor could it
    # opening a file would otherwise decode its video and its cover
    "codec_whitelist": ",".join(_CODECS),
}


def decode_audio(data: bytes, rate: int) -> np.ndarray:
    """The first audio track, as mono int16 at that rate."""
    if not data:
        raise InvalidRequestError("`file` is empty")
    options = _OPTIONS | {"ignore_length": "1"} if wav_understates_length(data) else _OPTIONS
    try:
        container = av.open(BytesIO(data), "r", container_options=options, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError):
        raise InvalidRequestError(
            "`file` is broken, or is not wav, mp3, flac, ogg, m4a, mp4 or webm"
        ) from None
    samples = bytearray()
    try:
        with container:
            # A resampler takes one format, and files that were joined can have several.
            for _, frames in groupby(_within_limits(_frames(container)), _format_of):
                resampler = av.AudioResampler("s16", "mono", rate)
                for mono in chain.from_iterable(map(resampler.resample, chain(frames, [None]))):
                    samples += memoryview(mono.planes[0])[: 2 * mono.samples]
            require_whole(data, container, len(samples) / 2 / rate)
    except InvalidRequestError:
        raise
    except (av.FFmpegError, OSError, ValueError):
        raise InvalidRequestError(
            f"`file` is broken after {len(samples) / 2 / rate:.1f} s of sound; send the whole file, or encode it again"
        ) from None
    if not samples:
        raise InvalidRequestError("`file` has an audio track with no sound in it")
    return np.frombuffer(samples, np.int16)


def _frames(container: InputContainer) -> Iterator[av.AudioFrame]:
    if not container.streams.audio:
        raise InvalidRequestError("`file` has no audio track")
    track = container.streams.audio[0]
    codec = track.codec_context.name if track.codec_context else "unknown"
    if codec not in _CODECS:
        raise InvalidRequestError(
            f"`file` has sound in a codec that is not supported ({codec}); convert it to flac"
        )
    # tags amid the sound, in joined files
    may_skip = _MAX_SKIPPED_PACKETS if container.format.name == "mp3" else 0
    for count, packet in enumerate(container.demux(track)):
        _require_few(count)
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if (may_skip := may_skip - 1) < 0:
                raise


def _within_limits(frames: Iterator[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """By what is decoded, since a header can lie."""
    seconds = 0.0
    num_samples = 0
    for count, frame in enumerate(frames):
        _require_few(count)
        if frame.sample_rate not in SAMPLE_RATES:
            raise InvalidRequestError(
                f"`file` has a sample rate of {frame.sample_rate} Hz, outside {SAMPLE_RATES[0]} to {SAMPLE_RATES[-1]}"
            )
        if frame.layout.nb_channels > MAX_CHANNELS:
            raise InvalidRequestError(f"`file` has more than {MAX_CHANNELS} channels")
        # encoders pad the end
        if (seconds := seconds + frame.samples / frame.sample_rate) > MAX_SECONDS + 0.5:
            raise InvalidRequestError(f"`file` is longer than the limit of {MAX_SECONDS} s")
        if (num_samples := num_samples + frame.samples * frame.layout.nb_channels) > MAX_SAMPLES:
            raise InvalidRequestError(
                f"`file` has more than {MAX_SAMPLES} samples; convert it to mono at 16 kHz"
            )
        frame.pts = None  # gaps in the timestamps are not to be filled
        yield frame


def _require_few(count: int) -> None:
    if count > MAX_FRAMES:
        raise InvalidRequestError(f"`file` has more than {MAX_FRAMES} frames; convert it to flac")


def _format_of(frame: av.AudioFrame) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate
