"""Decodes an uploaded audio file with FFmpeg (PyAV).

The file is untrusted, so only listed formats and codecs are opened, and the work is bounded.
"""

from collections.abc import Iterator
from io import BytesIO
from itertools import chain, groupby

import av
import numpy as np
from av.container import InputContainer

from baton.errors import InvalidRequestError
from orchestrator.inputs.media.audio_lengths import require_complete, wav_understates_length

MAX_SECONDS = 1800
SAMPLE_RATES = range(4000, 384_001)
MAX_CHANNELS = 8
# These two limits bound the work of decoding, which MAX_SECONDS alone does not.
MAX_SAMPLES = 400_000_000  # of all channels together
MAX_FRAMES = 200_000
_MAX_SKIPPED_PACKETS = 8
_END_PADDING_S = 0.5  # allowed beyond MAX_SECONDS, because encoders pad the end
_SAMPLE_BYTES = 2  # int16

_CODECS = (
    "aac", "adpcm_ima_wav", "adpcm_ms", "alac", "flac", "gsm_ms", "libopus", "libvorbis", "mp2",
    "mp2float", "mp3", "mp3float", "opus", "pcm_alaw", "pcm_f32be", "pcm_f32le", "pcm_f64le",
    "pcm_mulaw", "pcm_s16be", "pcm_s16le", "pcm_s24be", "pcm_s24le", "pcm_s32le", "pcm_u8",
    "vorbis",
)  # fmt: skip
_FFMPEG_OPTIONS = {
    # None of these formats makes FFmpeg open a path or URL that the file names, as a playlist does.
    "format_whitelist": "flac,matroska,mov,mp3,ogg,wav",
    # If one did, FFmpeg would have no protocol to open it with.
    "protocol_whitelist": "none",
    # Opening a file would otherwise decode its video and its cover image.
    "codec_whitelist": ",".join(_CODECS),
}


def decode_audio(data: bytes, rate: int) -> np.ndarray:
    """Returns the file's first audio track as mono int16 samples, resampled to `rate` Hz."""
    if not data:
        raise InvalidRequestError("`file` is empty")
    options = _FFMPEG_OPTIONS
    if wav_understates_length(data):
        options = options | {"ignore_length": "1"}
    try:
        container = av.open(BytesIO(data), "r", container_options=options, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError):
        raise InvalidRequestError(
            "`file` is broken, or is not wav, mp3, flac, ogg, m4a, mp4 or webm"
        ) from None
    pcm = bytearray()
    try:
        with container:
            for mono_frame in _resample(_enforce_limits(_decode_frames(container)), rate):
                # A plane's buffer can be longer than its samples.
                pcm += memoryview(mono_frame.planes[0])[: _SAMPLE_BYTES * mono_frame.samples]
            require_complete(data, container, decoded_seconds=len(pcm) / _SAMPLE_BYTES / rate)
    except InvalidRequestError:  # this is a ValueError too
        raise
    except (av.FFmpegError, OSError, ValueError):
        decoded_seconds = len(pcm) / _SAMPLE_BYTES / rate
        raise InvalidRequestError(
            f"`file` is broken after {decoded_seconds:.1f} s of audio; "
            "send the whole file, or encode it again"
        ) from None
    if not pcm:
        raise InvalidRequestError("`file` has an audio track with no sound in it")
    return np.frombuffer(pcm, np.int16)


def _decode_frames(container: InputContainer) -> Iterator[av.AudioFrame]:
    """Yields the frames of the first audio track."""
    if not container.streams.audio:
        raise InvalidRequestError("`file` has no audio track")
    track = container.streams.audio[0]
    codec = track.codec_context.name if track.codec_context else "unknown"
    if codec not in _CODECS:
        raise InvalidRequestError(
            f"`file` has audio in a codec that is not supported ({codec}); convert it to flac"
        )
    # Concatenated mp3 files have tags between their frames, which fail to decode.
    num_skips_left = _MAX_SKIPPED_PACKETS if container.format.name == "mp3" else 0
    for num_packets, packet in enumerate(container.demux(track)):
        _check_frame_count(num_packets)
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if not num_skips_left:
                raise
            num_skips_left -= 1


def _enforce_limits(frames: Iterator[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """Passes frames on until a limit is exceeded. It counts what is decoded: a header can lie."""
    seconds = 0.0
    num_samples = 0
    for num_frames, frame in enumerate(frames):
        _check_frame_count(num_frames)
        if frame.sample_rate not in SAMPLE_RATES:
            raise InvalidRequestError(
                f"`file` has a sample rate of {frame.sample_rate} Hz, "
                f"outside {SAMPLE_RATES[0]} to {SAMPLE_RATES[-1]}"
            )
        if frame.layout.nb_channels > MAX_CHANNELS:
            raise InvalidRequestError(f"`file` has more than {MAX_CHANNELS} channels")
        seconds += frame.samples / frame.sample_rate
        if seconds > MAX_SECONDS + _END_PADDING_S:
            raise InvalidRequestError(f"`file` is longer than the limit of {MAX_SECONDS} s")
        num_samples += frame.samples * frame.layout.nb_channels
        if num_samples > MAX_SAMPLES:
            raise InvalidRequestError(
                f"`file` has more than {MAX_SAMPLES} samples; convert it to mono at 16 kHz"
            )
        frame.pts = None  # so that gaps in the timestamps are not filled
        yield frame


def _resample(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[av.AudioFrame]:
    """Converts frames to mono int16 at `rate` Hz."""
    # A resampler takes one input format, and concatenated files can have several.
    for _, same_format_frames in groupby(frames, _frame_format):
        resampler = av.AudioResampler("s16", "mono", rate)
        for frame in chain(same_format_frames, [None]):  # None flushes the resampler
            yield from resampler.resample(frame)


def _frame_format(frame: av.AudioFrame) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate


def _check_frame_count(count: int) -> None:
    if count > MAX_FRAMES:
        raise InvalidRequestError(f"`file` has more than {MAX_FRAMES} frames; convert it to flac")
