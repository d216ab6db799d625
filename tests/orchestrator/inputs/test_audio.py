"""Decoding audio files, and splitting long audio into windows."""

import random
from io import BytesIO

import av
import numpy as np
import pytest
from transformers import WhisperFeatureExtractor

from baton import InvalidRequestError
from orchestrator.inputs.media import audio_files
from orchestrator.inputs.media.audio_files import decode_audio
from orchestrator.inputs.media.audio_windows import (
    is_silent_or_steady,
    split_in_half,
    split_into_windows,
)
from tests.support.audio import SPEECH, encode_audio, speech, wav, write_audio

RATE = 16_000
FORMATS = [
    ("wav", "pcm_s24le", 44_100, "stereo"),
    ("wav", "pcm_f32le", 48_000, "5.1"),
    ("wav", "pcm_mulaw", 8000, "mono"),
    ("mp3", "libmp3lame", 44_100, "stereo"),
    ("flac", "flac", 96_000, "mono"),
    ("ogg", "libopus", 48_000, "mono"),
    ("ogg", "vorbis", 44_100, "stereo"),
    ("ipod", "aac", 44_100, "stereo"),
    ("ipod", "alac", 22_050, "mono"),
    ("webm", "libopus", 48_000, "stereo"),
]


def tone(seconds, hertz=440, rate=RATE):
    phases = 2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate
    return (8000 * np.sin(phases)).astype(np.int16)


def pitch(samples):
    return np.abs(np.fft.rfft(samples)).argmax() * RATE / len(samples)


def test_plain_samples_come_out_as_they_went_in_and_channels_are_averaged():
    assert np.array_equal(decode_audio(wav(tone(1)), RATE), tone(1))
    both = decode_audio(wav(np.stack([tone(1), tone(1, 1000)], axis=1)), RATE)
    np.testing.assert_allclose(both, tone(1) / 2 + tone(1, 1000) / 2, atol=1)


def test_another_rate_is_resampled():
    resampled = decode_audio(wav(tone(1, rate=44_100), 44_100), RATE)
    np.testing.assert_allclose(resampled[50:-50], tone(1)[50:-50], atol=8)


@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_each_format_keeps_a_tones_pitch_and_length(form):
    samples = decode_audio(encode_audio(tone(1), *form), RATE)
    assert len(samples) == pytest.approx(RATE, rel=0.05)
    assert pitch(samples) == pytest.approx(440, abs=2)


def test_concatenated_mp3_files_are_read_to_the_end_though_their_formats_differ():
    first = encode_audio(tone(1), "mp3", "libmp3lame")
    second = encode_audio(tone(1, 880), *FORMATS[3])
    samples = decode_audio(first + second, RATE)
    assert len(samples) == pytest.approx(2 * RATE, rel=0.1)
    assert [pitch(samples[:8000]), pitch(samples[-8000:])] == pytest.approx([440, 880], abs=4)


def video():
    file = BytesIO()
    with av.open(file, "w", format="mp4") as output:
        track = output.add_stream("mpeg4", width=16, height=16)
        output.mux([*track.encode(av.VideoFrame(16, 16, "yuv420p")), *track.encode(None)])
    return file.getvalue()


@pytest.mark.parametrize(
    ("make", "refusal"),
    [
        (bytes, "is empty"),
        (lambda: b"not a sound", "is not wav, mp3"),
        (lambda: encode_audio(tone(1), "aiff", "pcm_s16be"), "is not wav, mp3"),
        (lambda: encode_audio(tone(1), "matroska", "ac3", 48_000), r"not supported \(ac3\)"),
        (video, "no audio track"),
        (lambda: wav(tone(0)), "no sound in it"),
        (lambda: SPEECH.read_bytes()[:30_000], r"broken after 1\.\d s"),
        (lambda: wav(tone(1), rate=1), "sample rate of 1 Hz"),
        (lambda: wav(np.zeros((100, 9))), "more than 8 channels"),
    ],
)
def test_a_bad_file_is_refused_by_its_cause(make, refusal):
    with pytest.raises(InvalidRequestError, match=f"`file` .*{refusal}"):
        decode_audio(make(), RATE)


@pytest.mark.parametrize("form", [*FORMATS, ("matroska", "flac", 16_000, "mono")], ids=str)
def test_a_file_that_is_cut_short_is_refused(form):
    whole = encode_audio(speech()[: 2 * RATE], *form)
    assert len(decode_audio(whole, RATE)) == pytest.approx(2 * RATE, rel=0.03)
    for share in (0.5, 0.9):
        with pytest.raises(InvalidRequestError, match=r"`file` is (cut short|broken)"):
            decode_audio(whole[: int(share * len(whole))], RATE)


@pytest.mark.parametrize(
    ("container", "codec", "options", "mark"),
    [
        ("wav", "pcm_s16le", {"rf64": "always"}, None),
        ("ipod", "aac", {"movflags": "faststart"}, None),
        ("flac", "flac", {}, b"\xff\xf8"),  # between two frames
    ],
)
def test_a_cut_that_leaves_the_rest_readable_is_noticed(tmp_path, container, codec, options, mark):
    with av.open(tmp_path / "audio", "w", format=container, options=options) as output:
        write_audio(output, tone(3), codec)
    whole = (tmp_path / "audio").read_bytes()
    assert len(decode_audio(whole, RATE)) == pytest.approx(3 * RATE, rel=0.03)
    with pytest.raises(
        InvalidRequestError, match=r"`file` is (cut short: it ends|broken) after [1-3]\.\d s"
    ):
        decode_audio(whole[: whole.rindex(mark) if mark else len(whole) * 2 // 3], RATE)


@pytest.mark.parametrize("declared", [0, 3200, 32_044, 0x7FFF_F000, 0x8000_0000, 0xFFFF_FFFF])
def test_a_streamed_wav_whose_header_has_no_real_length_is_complete(declared):
    data = bytearray(wav(tone(1)))
    data[4:8] = min(declared + 36, 0xFFFF_FFFF).to_bytes(4, "little")
    data[40:44] = declared.to_bytes(4, "little")
    assert np.array_equal(decode_audio(bytes(data), RATE), tone(1))


class Pipe:
    """A file that cannot seek, so a writer cannot go back to fill in the length."""

    def __init__(self):
        self.data = b""

    def write(self, data):
        self.data += data


@pytest.mark.parametrize("form", [form for form in FORMATS if form[0] != "ipod"], ids=str)
def test_a_file_that_was_written_to_a_pipe_is_complete(form):
    pipe = Pipe()
    with av.open(pipe, "w", format=form[0]) as output:
        write_audio(output, tone(1), *form[1:])
    assert len(decode_audio(pipe.data, RATE)) == pytest.approx(RATE, rel=0.07)


def test_what_follows_a_wav_is_not_decoded():
    assert np.array_equal(decode_audio(wav(tone(1)) + b"TAG" + bytes(125), RATE), tone(1))
    with pytest.raises(InvalidRequestError, match="several wav files"):
        decode_audio(wav(tone(1)) * 2, RATE)


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.wav").write_bytes(wav(tone(1)))
    playlist = b"ffconcat version 1.0\nfile private.wav\n"
    with pytest.raises(InvalidRequestError, match="is not wav, mp3"):
        decode_audio(playlist, RATE)
    monkeypatch.setattr(audio_files, "_FFMPEG_OPTIONS", {})
    assert len(decode_audio(playlist, RATE)) == RATE, "FFmpeg would have followed it"


@pytest.mark.parametrize(
    ("limit", "value", "refusal"),
    [
        ("MAX_SECONDS", 10, "limit of 10 s"),
        ("MAX_SAMPLES", 10 * RATE, "160000 samples"),
        ("MAX_FRAMES", 9, "9 frames"),
    ],
)
def test_a_small_file_that_expands_is_refused_before_its_end(monkeypatch, limit, value, refusal):
    samples = np.concatenate([np.zeros(60 * RATE, np.int16), tone(1)])
    broken_late = encode_audio(samples, "flac", "flac")[:-100]
    with pytest.raises(InvalidRequestError, match=r"broken after 6[01]"):
        decode_audio(broken_late, RATE)
    monkeypatch.setattr(audio_files, limit, value)
    with pytest.raises(InvalidRequestError, match=refusal):
        decode_audio(broken_late, RATE)


@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_a_damaged_file_is_read_or_refused_and_raises_nothing_else(form):
    whole = encode_audio(tone(0.2), *form)
    rng = random.Random(0)
    refusals = []
    for _ in range(20):
        data = bytearray(whole[: rng.choice([len(whole), rng.randrange(1, len(whole))])])
        data[rng.randrange(min(len(data), 200))] = rng.randrange(256)
        try:
            assert len(decode_audio(bytes(data), RATE)) > 0
        except InvalidRequestError as error:
            refusals.append(str(error))
    assert {refusal.split()[0] for refusal in refusals} == {"`file`"}


@pytest.mark.parametrize("seconds", [0.01, 30, 30.001, 59.9, 95])
def test_windows_cover_the_audio_and_none_is_tiny(seconds):
    samples = tone(seconds)
    windows = list(split_into_windows(samples, RATE, 30 * RATE))
    assert np.array_equal(np.concatenate(windows), samples)
    assert (len(windows) == 1) == (seconds <= 30)
    assert all(min(2, seconds) * RATE <= len(window) <= 30 * RATE for window in windows)


def test_windows_end_in_pauses_and_not_in_the_gaps_of_a_word():
    samples = tone(70)
    samples[28 * RATE : 28 * RATE + 500] = 0
    for start in (5, 23, 50):
        samples[start * RATE : start * RATE + RATE // 2] //= 50
    windows = split_into_windows(samples, RATE, 30 * RATE)
    first, second, _ = np.cumsum([len(window) / RATE for window in windows])
    assert [first, second] == pytest.approx([23.25, 50.25], abs=0.16)


def test_a_window_is_halved_in_a_pause_near_its_middle():
    samples = tone(12)
    for start in (1, 7):
        samples[start * RATE : start * RATE + RATE // 2] //= 50
    first, second = split_in_half(samples, RATE)
    assert np.array_equal(np.concatenate([first, second]), samples)
    assert len(first) / RATE == pytest.approx(7.25, abs=0.16)


def hiss(seconds, amplitude):
    return np.random.default_rng(0).normal(0, amplitude, seconds * RATE)


def with_speech(background, gain):
    background[RATE : RATE + len(speech())] += gain * speech()
    return background


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: np.zeros(100), True),
        (lambda: hiss(30, 100), True),
        (lambda: hiss(5, 20) + tone(5, 50), True),
        (lambda: with_speech(hiss(30, 1), 0.002), False),
        (lambda: with_speech(hiss(30, 1000), 0.2), False),  # the hiss is louder
        (lambda: with_speech(hiss(5, 5) + tone(5, 50), 0.02), False),
    ],
)
def test_silence_hiss_and_hum_are_told_from_even_faint_speech(make, expected):
    samples = make().round().astype(np.int16)
    features = WhisperFeatureExtractor()(samples / 32768, sampling_rate=RATE, return_tensors="np")
    [log_mel] = features.input_features
    assert is_silent_or_steady(samples, log_mel[:, : len(samples) // 160]) == expected
