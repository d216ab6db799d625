"""Reads a request to Whisper: its features, and the tokens that tell the decoder what to do."""

from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np

from baton.errors import ConfigError, InvalidRequestError
from baton.request import Request
from model_engine.config.encoder_spec import WhisperSpec
from model_engine.config.model_spec import ModelSpec
from orchestrator.inputs.limits import InputLimits
from orchestrator.inputs.media.encoder_inputs import Tokenize, lay_out
from orchestrator.inputs.parsed_input import ParsedInput, refuse_fields
from orchestrator.inputs.request_grammar import grammar_field


class WhisperGenerationConfig(msgspec.Struct):
    """From generation_config.json. A model for English alone has neither languages nor tasks."""

    decoder_start_token_id: int
    no_timestamps_token_id: int
    eos_token_id: int | list[int]
    prev_sot_token_id: int | None = None
    lang_to_id: dict[str, int] = {}
    task_to_id: dict[str, int] = {}
    suppress_tokens: list[int] | None = None
    begin_suppress_tokens: list[int] | None = None
    language: str | None = None
    task: str | None = None
    # positions and tokens: the older way to set both
    forced_decoder_ids: list[tuple[int, int | None]] | None = None


class SpeechInputProcessor:
    def __init__(
        self, spec: ModelSpec, shape: WhisperSpec, generation: dict[str, Any], extractor: Any
    ) -> None:
        self.extractor = extractor  # transformers', from samples to features
        self._shape = shape
        self._decoder_positions = spec.max_positions - shape.max_length
        self._ids = ids = msgspec.convert(generation, WhisperGenerationConfig)
        self._languages = {name.strip("<|>"): token_id for name, token_id in ids.lang_to_id.items()}
        self.start_id = ids.decoder_start_token_id
        # no file names it, but it has this place in every Whisper
        self.no_speech_id = ids.no_timestamps_token_id - 1
        self.end_of_text_id = int(np.min(ids.eos_token_id))  # only special tokens follow it
        words = set(range(spec.vocab_size)).difference(ids.suppress_tokens or ())
        first_words = words.difference(ids.begin_suppress_tokens or ())
        self._text = _bits(first_words, spec.vocab_size), _bits(words, spec.vocab_size)

        if self._languages and ids.task is not None and ids.task not in ids.task_to_id:
            raise ConfigError(
                f"`task` in generation_config.json is {ids.task!r}; set it to transcribe or translate"
            )
        # As in transformers, `language` or `task` sets `forced_decoder_ids` aside.
        forced = (
            dict(ids.forced_decoder_ids or ()) if ids.language is None and ids.task is None else {}
        )
        self._forced_task = next(
            (task for task, each in ids.task_to_id.items() if each == forced.get(2)), None
        )
        self._default_language = self.language_of(forced.get(1))
        if ids.language is not None:
            self._default_language = self._code_of(ids.language)
        choices = [self._languages.values(), *([each] for each in self._task_ids(None))]
        self._detection = tuple(_bits(each, spec.vocab_size) for each in choices)

    def language_for(self, asked: str | None) -> str | None:
        """The code of the language that is asked for, or else of the checkpoint's. None if it is to be detected."""
        return self._default_language if asked is None else self._code_of(asked)

    def task_for(self, asked_language: str | None) -> str:
        """Whether the checkpoint is set to "transcribe" or to "translate"."""
        forced_task = self._forced_task if asked_language is None else None
        return self._ids.task or forced_task or "transcribe"

    def language_of(self, token_id: int | None) -> str | None:
        return next((code for code, each in self._languages.items() if each == token_id), None)

    def read(self, request: Request, tokenize: Tokenize, limits: InputLimits) -> ParsedInput:
        features = self._features(request)
        detection = tuple[bytes, ...]()
        language = self.language_for(request.language)
        if request.input_token_ids:
            refuse_fields(request, "input_token_ids are all of the decoder's prompt", "language")
            own = tokenize(request, False)
        elif language is None and self._languages:
            if request.sampling.beam_width > 1 or grammar_field(request):
                raise InvalidRequestError(
                    "beams and grammars need language, or they would have to choose it"
                )
            own = self._start(request, tokenize)
            detection = self._detection
        else:
            language_ids = [self._languages[language]] if language in self._languages else []
            own = self._start(request, tokenize) + language_ids + self._task_ids(request.language)
        if len(own) >= self._decoder_positions:
            raise InvalidRequestError(
                f"This model's maximum context length is {self._decoder_positions} tokens besides the audio, "
                f"and the prompt's {len(own)} leave no room for an answer"
            )
        reading = lay_out(request, "features", features, self._shape.max_length, own)
        return reading._replace(
            max_tokens=self._decoder_positions - len(own), allowed=detection + self._text
        )

    def _features(self, request: Request) -> bytes:
        refuse_fields(request, "the model transcribes speech", "messages")
        given = request.encoder_input
        shape = self._shape
        if (
            given is None
            or given.features is None
            or given.token_ids is not None
            or given.skip_cross_attention
        ):
            raise InvalidRequestError(
                "the model transcribes speech: it needs encoder_input.features, and takes neither "
                "encoder_input.token_ids nor skip_cross_attention"
            )
        if len(given.features) != 4 * shape.num_mel_bins * shape.num_frames:
            raise InvalidRequestError(
                f"encoder_input.features has {len(given.features)} bytes, which are not "
                f"{shape.num_mel_bins} x {shape.num_frames} float32 numbers"
            )
        if not np.isfinite(np.frombuffer(given.features, np.float32)).all():
            raise InvalidRequestError("encoder_input.features may hold only finite numbers")
        return given.features

    def _start(self, request: Request, tokenize: Tokenize) -> list[int]:
        """A text prompt is what was said before. As in training, its end takes at most half of the positions."""
        ids = self._ids
        text = (request.prompt or "").strip()
        if not text:
            return [ids.decoder_start_token_id]
        if ids.prev_sot_token_id is None:
            raise InvalidRequestError(
                "prompt cannot be used: the model's generation_config has no prev_sot_token_id"
            )
        words = [
            each
            for each in tokenize(Request(prompt=" " + text), False)
            if each < self.end_of_text_id
        ]
        return [
            ids.prev_sot_token_id,
            *words[1 - self._decoder_positions // 2 :],
            ids.decoder_start_token_id,
        ]

    def _task_ids(self, asked_language: str | None) -> list[int]:
        """The tokens that follow the language's."""
        task_ids = [self._ids.task_to_id[self.task_for(asked_language)]] if self._languages else []
        return [*task_ids, self._ids.no_timestamps_token_id]

    def _code_of(self, language: str) -> str:
        """Takes a code (`fr`), a locale (`fr-CA`), an English name (`French`) or a token (`<|fr|>`)."""
        known = sorted(self._languages) or ["en"]
        code = language.strip("<|> ").lower().replace("_", "-").partition("-")[0]
        if code not in known:
            from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

            code = TO_LANGUAGE_CODE.get(code, code)
        if code not in known:
            raise InvalidRequestError(
                f"language is {language[:50]!r}, and the model knows {', '.join(known)}"
            )
        return code


def _bits(token_ids: Iterable[int], vocab_size: int) -> bytes:
    allowed = np.zeros(vocab_size, bool)
    allowed[list(token_ids)] = True
    return np.packbits(allowed, bitorder="little").tobytes()
