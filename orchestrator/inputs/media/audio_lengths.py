"""Detects a truncated audio file, by comparing it with the length that its container declares.

FFmpeg decodes a truncated file without an error. A recorder that streams cannot know the length,
and declares none or a placeholder, so such a file counts as complete.
"""

import re
from typing import NamedTuple

from av.container import InputContainer

from baton.errors import InvalidRequestError

# Streaming writers declare about 2 or 4 GiB in a wav's header, which is more than Baton accepts.
_MIN_PLACEHOLDER_BYTES = 0x7F00_0000
_MAX_CHUNKS = 10_000  # the most wav chunks or mp4 boxes that are looked at
_WAV_TRAILER_IDS = (b"ID3", b"id3 ", b"TAG", b"LIST")  # metadata that may follow the samples
_FLAC_ROUNDING_SAMPLES = 16  # resampling rounds the decoded length
# An mp3's header counts the encoder's delay and padding, which are not decoded.
_MP3_PADDING_SAMPLES = 3 * 1152
_OGG_HEADER_BYTES = 27
_OGG_MAX_PAGE_BYTES = 65_307
_MATROSKA_SEGMENT_ID = b"\x18\x53\x80\x67"


class _WavDataChunk(NamedTuple):
    """The `data` chunk of a wav file, which holds the samples."""

    start: int  # the offset of the first sample
    declared_bytes: int | None  # None for a placeholder


def wav_understates_length(data: bytes) -> bool:
    """Whether a wav's samples continue past the length in its header.

    Some streaming writers declare the length of the first buffer that they write. Several wav files
    in a row are refused.
    """
    chunk = _find_wav_data_chunk(data)
    if chunk is None or chunk.declared_bytes is None:
        return False
    chunk_end = chunk.start + chunk.declared_bytes
    riff_end = 8 + int.from_bytes(data[4:8], "little")
    padding = b"\0" * (chunk_end % 2)  # chunks begin at even offsets
    next_bytes = data[chunk_end : chunk_end + 5].removeprefix(padding)
    if next_bytes.startswith(b"RIFF"):
        raise InvalidRequestError(
            "`file` is several wav files in a row; send each by itself, or join their audio"
        )
    has_undeclared_bytes = riff_end <= chunk_end + 1 < len(data)
    return has_undeclared_bytes and not next_bytes.startswith(_WAV_TRAILER_IDS)


def require_complete(data: bytes, container: InputContainer, decoded_seconds: float) -> None:
    """Refuses a file that ends before its declared length."""
    if _is_truncated(data, container, decoded_seconds):
        raise InvalidRequestError(
            f"`file` is cut short: it ends after {decoded_seconds:.1f} s of audio, "
            "but says that there is more; send the whole file, or encode this part again"
        )


def _is_truncated(data: bytes, container: InputContainer, decoded_seconds: float) -> bool:
    match container.format.name.partition(",")[0]:
        case "wav":
            chunk = _find_wav_data_chunk(data)
            # Some writers count the header as samples, so the whole file's length is compared.
            return chunk is not None and (chunk.declared_bytes or 0) > len(data)
        case "mov":
            return _mp4_ends_inside_box(data)
        case "matroska":
            return _matroska_declared_end(data) > len(data)
        case "ogg":
            return _ogg_ends_inside_page(data)
        case "flac":
            return _count_missing_samples(container, decoded_seconds) > _FLAC_ROUNDING_SAMPLES
        case _:  # mp3
            if not _mp3_declares_length(data):
                return False
            return _count_missing_samples(container, decoded_seconds) > _MP3_PADDING_SAMPLES


def _count_missing_samples(container: InputContainer, decoded_seconds: float) -> float:
    """Returns the declared length less the decoded one, in samples at no more than 48 kHz."""
    track = container.streams.audio[0]
    if track.duration is None or track.time_base is None:
        return 0
    missing_seconds = float(track.duration * track.time_base) - decoded_seconds
    return missing_seconds * min(track.sample_rate, 48_000)


def _find_wav_data_chunk(data: bytes) -> _WavDataChunk | None:
    """Finds the `data` chunk, or returns None if the file is not a wav that has one."""
    if data[:4] not in (b"RIFF", b"RF64"):
        return None
    # After the file's 12-byte header, each chunk begins with a 4-byte ID and a 4-byte size.
    offset = 12
    for _ in range(_MAX_CHUNKS):
        if offset + 8 > len(data):
            break
        size = int.from_bytes(data[offset + 4 : offset + 8], "little")
        if data[offset : offset + 4] == b"data":
            # RF64, which is wav for large files, keeps the real size in its `ds64` chunk.
            if data[12:16] == b"ds64":
                size = int.from_bytes(data[28:36], "little")
            return _WavDataChunk(offset + 8, size if size < _MIN_PLACEHOLDER_BYTES else None)
        offset += 8 + size + size % 2
    return None


def _mp4_ends_inside_box(data: bytes) -> bool:
    """Whether the file ends inside a top-level box that holds or indexes the samples."""
    offset = 0
    for _ in range(_MAX_CHUNKS):
        size = int.from_bytes(data[offset : offset + 4])
        if size == 1:  # a 64-bit size follows the box's type
            size = int.from_bytes(data[offset + 8 : offset + 16])
        if size < 8:  # the end of the file, or a box that runs to the end
            break
        if offset + size > len(data):
            return data[offset + 4 : offset + 8] in (b"mdat", b"moof", b"moov")
        offset += size
    return False


def _matroska_declared_end(data: bytes) -> int:
    """Returns the offset of the segment's end, or 0 if unknown, as in a browser's recording."""
    segment = data.find(_MATROSKA_SEGMENT_ID, 0, 1024)
    size_start = segment + len(_MATROSKA_SEGMENT_ID)
    if segment < 0 or size_start >= len(data):
        return 0
    # The leading zero bits of a size say how many more bytes it has. All ones means unknown.
    num_size_bytes = 9 - data[size_start].bit_length()
    size_end = size_start + num_size_bytes
    all_ones = (1 << 7 * num_size_bytes) - 1
    size = int.from_bytes(data[size_start:size_end]) & all_ones
    return 0 if size == all_ones else size_end + size


def _ogg_ends_inside_page(data: bytes) -> bool:
    """Whether the last page is incomplete. Ogg declares a length only for each page."""
    page_start = data.rfind(b"OggS\0", -_OGG_MAX_PAGE_BYTES)
    if page_start < 0:
        return False
    # The header ends with the number of segments, and a table of their sizes follows it.
    table_start = page_start + _OGG_HEADER_BYTES
    num_segments = int.from_bytes(data[table_start - 1 : table_start])
    table_end = table_start + num_segments
    return table_end + sum(data[table_start:table_end]) > len(data)


def _mp3_declares_length(data: bytes) -> bool:
    """Whether the first frame has a header with the length. If not, FFmpeg only estimates it."""
    start = 0
    if data.startswith(b"ID3"):
        # An ID3 tag has a 10-byte header, which ends with the tag's size in four 7-bit digits.
        digits = zip(data[6:10], (21, 14, 7, 0), strict=False)
        start = 10 + sum(digit << shift for digit, shift in digits)
    return re.search(rb"Xing|Info|VBRI", data[start : start + 64]) is not None
