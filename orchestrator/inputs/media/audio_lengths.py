"""Compares a sound file with the length that it declares, since FFmpeg reads one that is cut short without a word.

A recorder that streams cannot know the length, and declares none or a placeholder. Such a file is taken as whole.
"""

import re
from typing import NamedTuple

from av.container import InputContainer

from baton.errors import InvalidRequestError

# Streaming writers put about 2 or 4 GiB into a wav's header, which no file that Baton takes can have.
_MIN_PLACEHOLDER_BYTES = 0x7F00_0000
_MAX_CHUNKS = 10_000
# the header counts the encoder's delay and padding, which are not decoded
_MP3_PADDING_SAMPLES = 3 * 1152
_OGG_HEADER_BYTES = 27
_OGG_MAX_PAGE_BYTES = 65_307
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"


class _WavSound(NamedTuple):
    start: int
    declared_bytes: int | None


def wav_understates_length(data: bytes) -> bool:
    """Whether sound goes on after the length in a wav's header, which some writers take from their first piece."""
    sound = _wav_sound(data)
    if sound is None or sound.declared_bytes is None:
        return False
    end = sound.start + sound.declared_bytes
    riff_end = 8 + int.from_bytes(data[4:8], "little")
    rest = data[end : end + 5].removeprefix(b"\0" * (end % 2))
    if rest.startswith(b"RIFF"):
        raise InvalidRequestError(
            "`file` is several wav files in a row; send each by itself, or join their sound"
        )
    return riff_end <= end + 1 < len(data) and not rest.startswith(
        (b"ID3", b"id3 ", b"TAG", b"LIST")
    )


def require_whole(data: bytes, container: InputContainer, decoded_seconds: float) -> None:
    """Raises if the file ends before it says that it does."""
    if _is_cut_short(data, container, decoded_seconds):
        raise InvalidRequestError(
            f"`file` is cut short: it ends after {decoded_seconds:.1f} s of sound, but says that there is more; "
            "send the whole file, or encode this part again"
        )


def _is_cut_short(data: bytes, container: InputContainer, decoded_seconds: float) -> bool:
    match container.format.name.partition(",")[0]:
        case "wav":
            sound = _wav_sound(data)
            # Some writers count the header as sound, so a file may fall short by that much.
            return sound is not None and (sound.declared_bytes or 0) > len(data)
        case "mov":
            return _mp4_ends_in_a_box(data)
        case "matroska":
            return _matroska_declared_end(data) > len(data)
        case "ogg":
            return _ogg_ends_in_a_page(data)
        case "flac":
            return _missing_samples(container, decoded_seconds) > 16  # resampling rounds
        case _:
            return (
                _mp3_declares_length(data)
                and _missing_samples(container, decoded_seconds) > _MP3_PADDING_SAMPLES
            )


def _missing_samples(container: InputContainer, decoded_seconds: float) -> float:
    track = container.streams.audio[0]
    if track.duration is None or track.time_base is None:
        return 0
    return (float(track.duration * track.time_base) - decoded_seconds) * min(
        track.sample_rate, 48_000
    )


def _wav_sound(data: bytes) -> _WavSound | None:
    """Finds the `data` chunk. In RF64, a wav for large files, its length is in the `ds64` chunk."""
    if data[:4] not in (b"RIFF", b"RF64"):
        return None
    offset = 12
    for _ in range(_MAX_CHUNKS):
        if offset + 8 > len(data):
            break
        size = int.from_bytes(data[offset + 4 : offset + 8], "little")
        if data[offset : offset + 4] == b"data":
            if data[12:16] == b"ds64":
                size = int.from_bytes(data[28:36], "little")
            return _WavSound(offset + 8, size if size < _MIN_PLACEHOLDER_BYTES else None)
        offset += 8 + size + size % 2
    return None


def _mp4_ends_in_a_box(data: bytes) -> bool:
    offset = 0
    for _ in range(_MAX_CHUNKS):
        size = int.from_bytes(data[offset : offset + 4])
        if size == 1:  # a 64-bit size follows the box's type
            size = int.from_bytes(data[offset + 8 : offset + 16])
        if size < 8:  # the end, or a box that runs to the end
            break
        if offset + size > len(data):
            return data[offset + 4 : offset + 8] in (b"mdat", b"moof", b"moov")
        offset += size
    return False


def _matroska_declared_end(data: bytes) -> int:
    """Where the segment ends, or 0 if its size is unknown, as in a browser's recording."""
    segment = data.find(_MATROSKA_SEGMENT, 0, 1024)
    start = segment + len(_MATROSKA_SEGMENT)
    if segment < 0 or start >= len(data):
        return 0
    # the leading zeros of a size say how many more bytes it has
    width = 9 - data[start].bit_length()
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(data[start : start + width]) & unknown
    return 0 if size == unknown else start + width + size


def _ogg_ends_in_a_page(data: bytes) -> bool:
    """Ogg declares no length for the whole, but each page declares its own."""
    page = data.rfind(b"OggS\0", -_OGG_MAX_PAGE_BYTES)
    if page < 0:
        return False
    table = page + _OGG_HEADER_BYTES
    num_segments = int.from_bytes(data[table - 1 : table])
    return table + num_segments + sum(data[table : table + num_segments]) > len(data)


def _mp3_declares_length(data: bytes) -> bool:
    """Without one of these headers in its first frame, FFmpeg only estimates the length from the bit rate."""
    start = 0
    if data.startswith(b"ID3"):
        start = 10 + sum(
            byte << shift for byte, shift in zip(data[6:10], (21, 14, 7, 0), strict=False)
        )
    return re.search(rb"Xing|Info|VBRI", data[start : start + 64]) is not None
