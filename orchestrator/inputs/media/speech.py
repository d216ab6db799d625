"""Input processing for Whisper: its audio features, and the decoder prompt that sets its task.

The decoder's prompt is: earlier text (optional), the start token, the language, the task, and the
no-timestamps token. To detect the language, the prompt ends at the start token, and token masks
make the model sample a language and then force the other two.
"""

from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np

from baton.errors import ConfigError, InvalidRequestError
from baton.request import Request
from model_engine.config.encoder_spec import WhisperSpec
from model_engine.config.model_spec import ModelSpec
from orchestrator.inputs.limits import FLOAT32_BYTES, InputLimits, require_finite
from orchestrator.inputs.media.encoder_inputs import Tokenize, build_encoder_decoder_input
from orchestrator.inputs.parsed_input import ParsedInput, refuse_fields
from orchestrator.inputs.request_grammar import find_grammar_field

# These are positions in `forced_decoder_ids`, where the start token has position 0.
_LANGUAGE_POSITION = 1
_TASK_POSITION = 2


class WhisperGenerationConfig(msgspec.Struct):
    """Whisper's keys in generation_config.json. An English-only model has no languages or tasks."""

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
    # These (position, token ID) pairs are the older way to set the language and the task.
    forced_decoder_ids: list[tuple[int, int | None]] | None = None


class SpeechInputProcessor:
    """The `EncoderInputProcessor` of Whisper. It also knows the model's languages and tasks."""

    def __init__(
        self,
        spec: ModelSpec,
        encoder_spec: WhisperSpec,
        generation_config: dict[str, Any],
        extractor: Any,
    ) -> None:
        self.extractor = extractor  # transformers' feature extractor, from samples to log-mel
        self._encoder_spec = encoder_spec
        self._max_decoder_positions = spec.max_positions - encoder_spec.max_length
        config = msgspec.convert(generation_config, WhisperGenerationConfig)
        self._config = config
        self._language_ids = {
            token.strip("<|>"): token_id for token, token_id in config.lang_to_id.items()
        }
        self.start_id = config.decoder_start_token_id
        # No config names the no-speech token, but it has this ID in every Whisper.
        self.no_speech_id = config.no_timestamps_token_id - 1
        # All higher IDs are special tokens.
        self.end_of_text_id = int(np.min(config.eos_token_id))

        # The first mask is for the text's first token, and the second for all later ones.
        allowed_ids = set(range(spec.vocab_size)).difference(config.suppress_tokens or ())
        allowed_first_ids = allowed_ids.difference(config.begin_suppress_tokens or ())
        self._text_masks = (
            _build_token_mask(allowed_first_ids, spec.vocab_size),
            _build_token_mask(allowed_ids, spec.vocab_size),
        )

        if self._language_ids and config.task is not None and config.task not in config.task_to_id:
            raise ConfigError(
                f"`task` in generation_config.json is {config.task!r}; "
                "set it to transcribe or translate"
            )
        # As in transformers, `forced_decoder_ids` is ignored if `language` or `task` is set.
        forced_ids = {}
        if config.language is None and config.task is None:
            forced_ids = dict(config.forced_decoder_ids or ())
        self._forced_task = _find_name(config.task_to_id, forced_ids.get(_TASK_POSITION))
        self._default_language = self.token_to_language(forced_ids.get(_LANGUAGE_POSITION))
        if config.language is not None:
            self._default_language = self._parse_language(config.language)

        language_mask = _build_token_mask(self._language_ids.values(), spec.vocab_size)
        task_masks = [
            _build_token_mask([token_id], spec.vocab_size)
            for token_id in self._build_task_ids(requested_language=None)
        ]
        self._detection_masks = (language_mask, *task_masks)

    def resolve_language(self, requested_language: str | None) -> str | None:
        """Returns the code of the requested language, or else of the checkpoint's default.

        None means that the language is to be detected, or that the model knows only English.
        """
        return (
            self._default_language
            if requested_language is None
            else self._parse_language(requested_language)
        )

    def resolve_task(self, requested_language: str | None) -> str:
        """Returns the task that the checkpoint is set to: "transcribe" or "translate".

        As in transformers, a request that names a language ignores `forced_decoder_ids`.
        """
        forced_task = self._forced_task if requested_language is None else None
        return self._config.task or forced_task or "transcribe"

    def token_to_language(self, token_id: int | None) -> str | None:
        """Returns the code of the language whose token this is, or None for any other token."""
        return _find_name(self._language_ids, token_id)

    def parse(self, request: Request, tokenize: Tokenize, limits: InputLimits) -> ParsedInput:
        features = self._check_features(request)
        token_masks: tuple[bytes, ...] = self._text_masks
        language = self.resolve_language(request.language)
        if request.input_token_ids:
            refuse_fields(request, "input_token_ids are all of the decoder's prompt", "language")
            decoder_ids = tokenize(request, add_special_tokens=False)
        elif language is None and self._language_ids:
            if request.sampling.beam_width > 1 or find_grammar_field(request):
                raise InvalidRequestError(
                    "beams and grammars need language, or they would have to choose it"
                )
            decoder_ids = self._build_start_ids(request, tokenize)
            token_masks = self._detection_masks + self._text_masks
        else:
            decoder_ids = self._build_start_ids(request, tokenize)
            if language in self._language_ids:
                decoder_ids.append(self._language_ids[language])
            decoder_ids += self._build_task_ids(request.language)
        if len(decoder_ids) >= self._max_decoder_positions:
            raise InvalidRequestError(
                f"This model's maximum context length is {self._max_decoder_positions} tokens "
                f"besides the audio, and the prompt's {len(decoder_ids)} "
                "leave no room for an answer"
            )
        parsed = build_encoder_decoder_input(
            request,
            kind="features",
            data=features,
            num_rows=self._encoder_spec.max_length,
            decoder_ids=decoder_ids,
        )
        max_tokens = self._max_decoder_positions - len(decoder_ids)
        return parsed._replace(max_tokens=max_tokens, allowed_token_masks=token_masks)

    def _check_features(self, request: Request) -> bytes:
        """Validates the request's log-mel features, and returns them."""
        refuse_fields(request, "the model transcribes speech", "messages")
        encoder_input = request.encoder_input
        if (
            encoder_input is None
            or encoder_input.features is None
            or encoder_input.token_ids is not None
            or encoder_input.skip_cross_attention
        ):
            raise InvalidRequestError(
                "the model transcribes speech: it needs encoder_input.features, and takes neither "
                "encoder_input.token_ids nor skip_cross_attention"
            )
        features = encoder_input.features
        num_mel_bins = self._encoder_spec.num_mel_bins
        num_frames = self._encoder_spec.num_frames
        if len(features) != num_mel_bins * num_frames * FLOAT32_BYTES:
            raise InvalidRequestError(
                f"encoder_input.features has {len(features)} bytes, which are not "
                f"{num_mel_bins} x {num_frames} float32 numbers"
            )
        require_finite("encoder_input.features", features)
        return features

    def _build_start_ids(self, request: Request, tokenize: Tokenize) -> list[int]:
        """Returns the decoder's prompt up to and including the start token.

        A text prompt is what was said before this audio. As in training, only its end is kept, and
        it takes at most half of the decoder's positions.
        """
        config = self._config
        text = (request.prompt or "").strip()
        if not text:
            return [config.decoder_start_token_id]
        if config.prev_sot_token_id is None:
            raise InvalidRequestError(
                "prompt cannot be used: the model's generation_config has no prev_sot_token_id"
            )
        token_ids = tokenize(Request(prompt=" " + text), add_special_tokens=False)
        text_ids = [token_id for token_id in token_ids if token_id < self.end_of_text_id]
        max_text_tokens = self._max_decoder_positions // 2 - 1
        text_ids = text_ids[-max_text_tokens:]
        return [config.prev_sot_token_id, *text_ids, config.decoder_start_token_id]

    def _build_task_ids(self, requested_language: str | None) -> list[int]:
        """Returns the tokens that follow the language's: the task, if any, and no-timestamps."""
        if not self._language_ids:
            return [self._config.no_timestamps_token_id]
        task = self.resolve_task(requested_language)
        return [self._config.task_to_id[task], self._config.no_timestamps_token_id]

    def _parse_language(self, language: str) -> str:
        """Returns the code of a language that is written as `fr`, `fr-CA`, French or `<|fr|>`."""
        known_codes = sorted(self._language_ids) or ["en"]
        code = language.strip("<|> ").lower().replace("_", "-").partition("-")[0]
        if code not in known_codes:
            # This import is late, to keep transformers out of start-up.
            from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

            code = TO_LANGUAGE_CODE.get(code, code)
        if code not in known_codes:
            raise InvalidRequestError(
                f"language is {language[:50]!r}, and the model knows {', '.join(known_codes)}"
            )
        return code


def _find_name(ids_by_name: dict[str, int], token_id: int | None) -> str | None:
    """Returns the first name that maps to `token_id`, or None."""
    return next((name for name, other_id in ids_by_name.items() if other_id == token_id), None)


def _build_token_mask(token_ids: Iterable[int], vocab_size: int) -> bytes:
    """Returns a bitmask over the vocabulary that allows only these tokens."""
    is_allowed = np.zeros(vocab_size, bool)
    is_allowed[list(token_ids)] = True
    return np.packbits(is_allowed, bitorder="little").tobytes()
