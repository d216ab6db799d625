"""Transcribes audio of any length with a speech model such as Whisper.

The audio is cut into windows that fit the encoder, and each window is one request. Windows with no
speech are dropped, since the model makes words up for them. A window whose text reaches the token
limit is halved and transcribed again.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import numpy as np

from baton.errors import InvalidRequestError
from baton.inputs import EncoderInput
from baton.request import OutputConfig, Request, SamplingConfig
from baton.response import FinishReason, Result
from orchestrator.frontends.limits import SizeReporter
from orchestrator.frontends.openai.serving import collect_final_results
from orchestrator.inputs.media.audio_windows import (
    is_silent_or_steady,
    split_in_half,
    split_into_windows,
)
from orchestrator.inputs.media.speech import SpeechInputProcessor
from orchestrator.service.service import Service
from orchestrator.utils.thread_pools import run_in_audio_pool

MAX_HALVINGS = 2  # of a window whose text reaches the token limit
_MIN_SECONDS_TO_HALVE = 2

# A window has no speech if, for either pair, the no-speech token's probability is above the first
# number and the mean log-prob of its text is below the second. The first pair is close to Whisper's
# own rule (0.6 and -1), which by itself keeps the word that the model confidently makes up for a
# quiet room.
_NO_SPEECH_THRESHOLDS = ((0.5, -1.0), (0.8, -0.5))


@dataclass(frozen=True, eq=False)
class _AudioWindow:
    """A stretch of audio that fits the encoder, with its log-mel features."""

    start: int  # the index of its first sample in the whole audio
    samples: np.ndarray
    encoder_input: EncoderInput
    is_silent: bool


class Transcriber:
    """The transcriber of one audio file.

    `base_request` has the caller's settings, and is copied for each window. `report_size` is told
    how many bytes of samples and features are held.
    """

    def __init__(
        self,
        service: Service,
        speech: SpeechInputProcessor,
        base_request: Request,
        report_size: SizeReporter,
    ) -> None:
        self._service = service
        self._speech = speech
        self._base_request = base_request
        self._report_size = report_size
        self._held_bytes = 0
        self._sampling_rate: int = speech.extractor.sampling_rate

    async def transcribe(self, samples: np.ndarray) -> list[Result]:
        """Returns the result of each window that has speech, in order.

        `samples` are mono int16 at the model's sampling rate.
        """
        self._add_held_bytes(samples.nbytes)
        segments = split_into_windows(
            samples, self._sampling_rate, self._speech.extractor.n_samples
        )
        windows = await self._make_windows(0, segments)
        finished: dict[int, Result] = {}  # by the window's start
        num_halvings = 0
        while True:
            results = await self._recognize(windows)
            unfinished = []
            for window, result in results.items():
                if result.finish_reason is FinishReason.LENGTH:
                    unfinished.append(window)
                else:
                    finished[window.start] = result
            if not unfinished:
                return [finished[start] for start in sorted(finished)]
            windows = []
            for window in unfinished:
                is_too_short = len(window.samples) < _MIN_SECONDS_TO_HALVE * self._sampling_rate
                if num_halvings == MAX_HALVINGS or is_too_short:
                    raise self._token_limit_error(window)
                halves = split_in_half(window.samples, self._sampling_rate)
                windows += await self._make_windows(window.start, halves)
            num_halvings += 1

    async def _make_windows(self, start: int, segments: Iterable[np.ndarray]) -> list[_AudioWindow]:
        """Makes a window of each of consecutive segments, the first of which begins at `start`."""
        windows = await run_in_audio_pool(partial(self._extract_features, start, segments))
        self._add_held_bytes(sum(len(window.encoder_input.features or b"") for window in windows))
        return windows

    def _extract_features(self, start: int, segments: Iterable[np.ndarray]) -> list[_AudioWindow]:
        extractor = self._speech.extractor
        windows = []
        for samples in segments:
            scaled = samples / np.float32(1 << 15)
            features = extractor(scaled, sampling_rate=self._sampling_rate, return_tensors="np")
            [log_mel] = features.input_features
            num_frames = len(samples) // extractor.hop_length  # the rest is padding
            window = _AudioWindow(
                start=start,
                samples=samples,
                encoder_input=EncoderInput(features=log_mel.astype("<f4").tobytes()),
                is_silent=is_silent_or_steady(samples, log_mel[:, :num_frames]),
            )
            windows.append(window)
            start += len(samples)
        return windows

    async def _recognize(self, windows: list[_AudioWindow]) -> dict[_AudioWindow, Result]:
        """Transcribes the windows together, and leaves out those that have no speech.

        Silent windows are submitted too. Only the service checks the request's settings, and a bad
        setting must be refused whatever the audio is.
        """
        output = OutputConfig(log_probs=0)
        requests = [
            replace(self._base_request, encoder_input=window.encoder_input, output=output)
            for window in windows
        ]
        all_results = await self._run(requests)
        results = {
            window: result
            for window, result in zip(windows, all_results, strict=True)
            if not window.is_silent
        }
        confidence = {window: self._mean_log_prob(result) for window, result in results.items()}
        doubtful = [
            window
            for window in results
            if any(confidence[window] < max_log_prob for _, max_log_prob in _NO_SPEECH_THRESHOLDS)
        ]
        no_speech_probs = await self._no_speech_probabilities(doubtful)
        for window, no_speech_prob in zip(doubtful, no_speech_probs, strict=True):
            has_no_speech = any(
                no_speech_prob > min_prob and confidence[window] < max_log_prob
                for min_prob, max_log_prob in _NO_SPEECH_THRESHOLDS
            )
            if has_no_speech:
                del results[window]
        return results

    def _mean_log_prob(self, result: Result) -> float:
        """Returns the mean over the text and its end token, without language and task tokens."""
        log_probs = [
            token.log_prob
            for token in result.log_probs[0]
            if token.token_id <= self._speech.end_of_text_id
        ]
        return fmean(log_probs or [0.0])

    async def _no_speech_probabilities(self, windows: list[_AudioWindow]) -> list[float]:
        """Returns, for each window, how likely the no-speech token is to follow the start token.

        The value is 0 where another token is likelier. That position lies inside a transcription's
        prompt, so this takes a further request of one token, which finds the encoder's output
        cached.
        """
        probe = replace(
            self._base_request,
            prompt=None,
            language=None,
            input_token_ids=[self._speech.start_id],
            max_tokens=1,
            sampling=SamplingConfig(temperature=0),
            output=OutputConfig(log_probs=1),
        )
        requests = [replace(probe, encoder_input=window.encoder_input) for window in windows]
        results = await self._run(requests)
        top_log_probs = [result.log_probs[0][0].top for result in results]
        return [math.exp(top.get(self._speech.no_speech_id, -math.inf)) for top in top_log_probs]

    async def _run(self, requests: list[Request]) -> list[Result]:
        if not requests:
            return []
        async with self._service.stream(requests) as stream:
            return await collect_final_results(stream)

    def _add_held_bytes(self, num_bytes: int) -> None:
        self._held_bytes += num_bytes
        self._report_size(self._held_bytes)

    def _token_limit_error(self, window: _AudioWindow) -> InvalidRequestError:
        start_s = window.start / self._sampling_rate
        end_s = start_s + len(window.samples) / self._sampling_rate
        return InvalidRequestError(
            f"`file` cannot be transcribed from {start_s:.1f} s to {end_s:.1f} s: the text does "
            "not end within the model's token limit, which usually means that the model repeats "
            "itself; set `language`, shorten `prompt`, try a `temperature` of 0.2, or cut that "
            "part out"
        )
