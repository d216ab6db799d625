"""Has a speech model transcribe sound of any length: all of its speech, and nothing for its silence."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import numpy as np

from baton.errors import InvalidRequestError
from baton.inputs import EncoderInput
from baton.request import OutputConfig, Request, SamplingConfig
from baton.response import FinishReason, Result
from orchestrator.frontends.openai.serving import final_results
from orchestrator.inputs.media.audio_windows import halves_of, is_silent_or_steady, windows_of
from orchestrator.inputs.media.speech import SpeechInputProcessor
from orchestrator.service.service import Service
from orchestrator.utils.thread_pools import in_audio_lane

MAX_HALVINGS = 2  # of a window whose text reaches the token limit
_MIN_SECONDS_TO_HALVE = 2

# A window has no speech if the no-speech token's probability is above the first number of a pair, and the mean
# log-prob of its text is below the second. The first pair is close to Whisper's own rule (0.6 and -1), which by itself
# keeps the word that the model confidently makes up for a quiet room.
_NO_SPEECH_RULES = ((0.5, -1.0), (0.8, -0.5))


@dataclass(frozen=True, eq=False)
class _Window:
    start: int  # the index of its first sample in the whole sound
    samples: np.ndarray
    encoder_input: EncoderInput
    is_silent: bool


class Transcriber:
    """Serves one call. `settings` is a request without the sound, and `hold` hears how many bytes are kept."""

    def __init__(
        self,
        service: Service,
        speech: SpeechInputProcessor,
        settings: Request,
        hold: Callable[[int], None],
    ) -> None:
        self._service = service
        self._speech = speech
        self._settings = settings
        self._hold = hold
        self._held_bytes = 0
        self._rate: int = speech.extractor.sampling_rate

    async def transcribe(self, samples: np.ndarray) -> list[Result]:
        """The result for each window that has speech, in order. `samples` are mono int16 at the model's rate."""
        self._hold_more(samples.nbytes)
        windows = await self._windows(
            0, windows_of(samples, self._rate, self._speech.extractor.n_samples)
        )
        finished: dict[int, Result] = {}
        num_halvings = 0
        while True:
            results = await self._recognize(windows)
            unfinished = [
                window
                for window, result in results.items()
                if result.finish_reason is FinishReason.LENGTH
            ]
            finished |= {
                window.start: result
                for window, result in results.items()
                if window not in unfinished
            }
            if not unfinished:
                return [finished[start] for start in sorted(finished)]
            windows = []
            for window in unfinished:
                if (
                    num_halvings == MAX_HALVINGS
                    or len(window.samples) < _MIN_SECONDS_TO_HALVE * self._rate
                ):
                    raise self._too_many_tokens(window)
                windows += await self._windows(window.start, halves_of(window.samples, self._rate))
            num_halvings += 1

    async def _windows(self, start: int, pieces: Iterable[np.ndarray]) -> list[_Window]:
        """Makes windows of consecutive pieces of sound, the first of which begins at `start`."""
        windows = await in_audio_lane(partial(self._extract_features, start, pieces))
        self._hold_more(sum(len(window.encoder_input.features or b"") for window in windows))
        return windows

    def _extract_features(self, start: int, pieces: Iterable[np.ndarray]) -> list[_Window]:
        extractor = self._speech.extractor
        windows = []
        for samples in pieces:
            scaled = samples / np.float32(1 << 15)
            [log_mel] = extractor(
                scaled, sampling_rate=self._rate, return_tensors="np"
            ).input_features
            is_silent = is_silent_or_steady(
                samples, log_mel[:, : len(samples) // extractor.hop_length]
            )
            windows.append(
                _Window(
                    start,
                    samples,
                    EncoderInput(features=log_mel.astype("<f4").tobytes()),
                    is_silent,
                )
            )
            start += len(samples)
        return windows

    async def _recognize(self, windows: list[_Window]) -> dict[_Window, Result]:
        """Transcribes the windows together, and leaves out those that have no speech.

        Silent windows are sent too: only the service checks the settings, and a bad one is refused for any sound.
        """
        output = OutputConfig(log_probs=0)
        requests = [
            replace(self._settings, encoder_input=each.encoder_input, output=output)
            for each in windows
        ]
        answers = await self._run(requests)
        results = {
            window: result
            for window, result in zip(windows, answers, strict=True)
            if not window.is_silent
        }
        confidence = {window: self._mean_log_prob(result) for window, result in results.items()}
        doubtful = [
            each
            for each in results
            if any(confidence[each] < limit for _, limit in _NO_SPEECH_RULES)
        ]
        for window, no_speech in zip(
            doubtful, await self._no_speech_probabilities(doubtful), strict=True
        ):
            if any(
                no_speech > least and confidence[window] < limit
                for least, limit in _NO_SPEECH_RULES
            ):
                del results[window]
        return results

    def _mean_log_prob(self, result: Result) -> float:
        """Of the text and its end token. The tokens of a detected language and of the task do not count."""
        log_probs = [
            each.log_prob
            for each in result.log_probs[0]
            if each.token_id <= self._speech.end_of_text_id
        ]
        return fmean(log_probs or [0.0])

    async def _no_speech_probabilities(self, windows: list[_Window]) -> list[float]:
        """How likely the no-speech token is to follow the start token, or 0 where another token is likelier.

        That position is in a transcription's prompt, so this takes one more token, with the encoder's rows cached.
        """
        probe = replace(
            self._settings,
            prompt=None,
            language=None,
            input_token_ids=[self._speech.start_id],
            max_tokens=1,
            sampling=SamplingConfig(temperature=0),
            output=OutputConfig(log_probs=1),
        )
        results = await self._run(
            [replace(probe, encoder_input=each.encoder_input) for each in windows]
        )
        return [
            math.exp(each.log_probs[0][0].top.get(self._speech.no_speech_id, -math.inf))
            for each in results
        ]

    async def _run(self, requests: list[Request]) -> list[Result]:
        if not requests:
            return []
        async with self._service.stream(requests) as stream:
            return await final_results(stream)

    def _hold_more(self, num_bytes: int) -> None:
        self._held_bytes += num_bytes
        self._hold(self._held_bytes)

    def _too_many_tokens(self, window: _Window) -> InvalidRequestError:
        start_s = window.start / self._rate
        end_s = start_s + len(window.samples) / self._rate
        return InvalidRequestError(
            f"`file` cannot be transcribed from {start_s:.1f} s to {end_s:.1f} s: the text does not end within the "
            "model's token limit, which usually means that the model repeats itself; set `language`, shorten `prompt`, "
            "try a `temperature` of 0.2, or cut that part out"
        )
