"""Decoding sound files, and cutting long sound into windows."""

import random
from io import BytesIO

import av
import numpy as np
import pytest

from baton import InvalidRequestError
from orchestrator.frontends import audio_files
from orchestrator.frontends.audio_files import decode_audio
from orchestrator.frontends.audio_windows import windows_of
from tests.support.sounds import SPEECH, encoded, wav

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
    return (8000 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.int16)


def pitch_of(samples):
    return np.abs(np.fft.rfft(samples)).argmax() * RATE / len(samples)


def test_plain_samples_come_out_as_they_went_in_and_channels_are_averaged():
    assert np.array_equal(decode_audio(wav(tone(1)), RATE), tone(1))
    both = decode_audio(wav(np.stack([tone(1), tone(1, 1000)], axis=1)), RATE)
    np.testing.assert_allclose(both, tone(1) / 2 + tone(1, 1000) / 2, atol=1)


def test_another_rate_is_resampled():
    np.testing.assert_allclose(decode_audio(wav(tone(1, rate=44_100), 44_100), RATE)[50:-50], tone(1)[50:-50], atol=8)


@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_each_format_keeps_a_tones_pitch_and_length(form):
    samples = decode_audio(encoded(tone(1), *form), RATE)
    assert len(samples) == pytest.approx(RATE, rel=0.05)
    assert pitch_of(samples) == pytest.approx(440, abs=2)


def test_joined_mp3_files_are_read_to_the_end_though_their_formats_differ():
    first, second = encoded(tone(1), "mp3", "libmp3lame"), encoded(tone(1, 880), *FORMATS[3])
    samples = decode_audio(first + second, RATE)
    assert len(samples) == pytest.approx(2 * RATE, rel=0.1)
    assert [pitch_of(samples[:8000]), pitch_of(samples[-8000:])] == pytest.approx([440, 880], abs=4)


def video():
    with av.open(file := BytesIO(), "w", format="mp4") as output:
        track = output.add_stream("mpeg4", width=16, height=16)
        output.mux([*track.encode(av.VideoFrame(16, 16, "yuv420p")), *track.encode(None)])
    return file.getvalue()


@pytest.mark.parametrize(
    ("make", "refusal"),
    [
        (bytes, "is empty"),
        (lambda: b"not a sound", "is not wav, mp3"),
        (lambda: encoded(tone(1), "aiff", "pcm_s16be"), "is not wav, mp3"),
        (lambda: encoded(tone(1), "matroska", "ac3", 48_000), r"not supported \(ac3\)"),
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


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.wav").write_bytes(wav(tone(1)))
    playlist = b"ffconcat version 1.0\nfile private.wav\n"
    with pytest.raises(InvalidRequestError, match="is not wav, mp3"):
        decode_audio(playlist, RATE)
    monkeypatch.setattr(audio_files, "_OPTIONS", {})
    assert len(decode_audio(playlist, RATE)) == RATE, "FFmpeg would have followed it"


@pytest.mark.parametrize(
    ("limit", "value", "refusal"),
    [("MAX_SECONDS", 10, "limit of 10 s"), ("MAX_SAMPLES", 10 * RATE, "160000 samples"), ("MAX_FRAMES", 9, "9 frames")],
)
def test_a_small_file_that_expands_is_refused_before_its_end(monkeypatch, limit, value, refusal):
    broken_late = encoded(np.concatenate([np.zeros(60 * RATE, np.int16), tone(1)]), "flac", "flac")[:-100]
    with pytest.raises(InvalidRequestError, match=r"broken after 6[01]"):
        decode_audio(broken_late, RATE)
    monkeypatch.setattr(audio_files, limit, value)
    with pytest.raises(InvalidRequestError, match=refusal):
        decode_audio(broken_late, RATE)


@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_a_damaged_file_is_read_or_refused_and_raises_nothing_else(form):
    whole, rng, refusals = encoded(tone(0.2), *form), random.Random(0), []
    for _ in range(20):
        data = bytearray(whole[: rng.choice([len(whole), rng.randrange(1, len(whole))])])
        data[rng.randrange(min(len(data), 200))] = rng.randrange(256)
        try:
            assert len(decode_audio(bytes(data), RATE)) > 0
        except InvalidRequestError as error:
            refusals.append(str(error))
    assert {refusal.split()[0] for refusal in refusals} == {"`file`"}


@pytest.mark.parametrize("seconds", [0.01, 30, 30.001, 59.9, 95])
def test_windows_cover_the_sound_and_leave_no_scrap(seconds):
    samples = tone(seconds)
    windows = list(windows_of(samples, RATE, 30 * RATE))
    assert np.array_equal(np.concatenate(windows), samples)
    assert (len(windows) == 1) == (seconds <= 30)
    assert all(min(2, seconds) * RATE <= len(window) <= 30 * RATE for window in windows)


def test_windows_end_in_pauses_and_not_in_the_gaps_of_a_word():
    samples = tone(70)
    samples[28 * RATE : 28 * RATE + 500] = 0
    for start in (5, 23, 50):
        samples[start * RATE : start * RATE + RATE // 2] //= 50
    first, second, _ = np.cumsum([len(window) / RATE for window in windows_of(samples, RATE, 30 * RATE)])
    assert [first, second] == pytest.approx([23.25, 50.25], abs=0.16)
