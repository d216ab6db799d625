"""Reads a model's generation_config.json: its end tokens, sampling defaults and banned tokens.

Each key that changes transformers' output is either obeyed or refused by name. The exceptions are
the keys that choose the search and its limits, such as `num_beams` and `max_new_tokens`, which are
for each request to set.
"""

import logging
from dataclasses import replace
from typing import Annotated, Any

import msgspec

from baton.errors import ConfigError, InvalidRequestError
from baton.messages import LogitsRules, TokenizedRequest
from baton.request import Request, SamplingConfig
from model_engine.config.model_spec import ModelSpec
from orchestrator.hub.model_source import ModelSource
from orchestrator.inputs.sampling_params import parse_sampling_config
from orchestrator.model.tokenizer_files import TokenizerFiles

log = logging.getLogger("baton")

# The file may give a default for these sampling parameters.
_SAMPLING_KEYS = ["temperature", "top_k", "top_p", "min_p", "repetition_penalty"]
# Baton cannot obey these keys. Each is listed with its neutral values, which are accepted because
# they have no effect. null is always neutral.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "begin_suppress_tokens": ([],),
    "constraints": ([],),
    "dola_layers": (),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "exponential_decay_length_penalty": (),
    "force_words_ids": ([],),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "guidance_scale": (1,),
    "sequence_bias": ([], {}),
    "token_healing": (False,),
    "watermarking_config": (),
}
_UNSUPPORTED_IF_SAMPLING = {
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "top_h": (),
    "typical_p": (1,),
}
_UNSUPPORTED_IF_GREEDY = {"penalty_alpha": (0,)}
# For Whisper, SpeechInputProcessor obeys these keys itself.
_SPEECH_KEYS = ("suppress_tokens", "begin_suppress_tokens")

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _GenerationConfig(msgspec.Struct):
    """The keys of generation_config.json that Baton reads, besides the sampling parameters."""

    eos_token_id: int | list[int] = []
    stop_strings: str | list[str] = []
    suppress_tokens: list[int] = []
    bad_words_ids: list[Annotated[list[int], msgspec.Meta(min_length=1)]] = []
    no_repeat_ngram_size: _Count = 0
    min_new_tokens: _Count | None = None
    min_length: _Count = 0  # counts the decoder's prompt too
    num_beams: int = 1


class GenerationDefaults:
    """The defaults that a checkpoint sets for every request.

    `sampling` has the default sampling parameters, and `bad_words` the token sequences that are
    always banned. `end_ids` end a completion. `chat_end_ids` add the chat template's end-of-turn
    token, and end a chat or an output that follows a grammar.
    """

    def __init__(
        self, source: ModelSource, spec: ModelSpec, hf_config: Any, tokenizer_files: TokenizerFiles
    ) -> None:
        file_name = "generation_config.json"
        if not (source.folder / file_name).exists():
            file_name = "config.json"  # as in transformers
        with source.explain_errors(file_name):
            self.raw_config: dict[str, Any] = {}
            if spec.kind != "encoder":
                self.raw_config = source.read_json(file_name)
            settings = _select_settings(self.raw_config, spec, hf_config)
            _refuse_unsupported(settings, file_name)
            try:
                self.sampling = _parse_sampling_defaults(settings)
                self._config = msgspec.convert(settings, _GenerationConfig, strict=False)
            except (msgspec.ValidationError, InvalidRequestError) as error:
                cause = str(error).replace("`$.", "`")  # msgspec writes a key as a JSON path
                raise ConfigError(f"{file_name} has a wrong value: {cause}") from error
            self.bad_words = _collect_bad_words(self._config, spec.vocab_size, file_name)
            end_ids = [
                *_as_list(self._config.eos_token_id),
                tokenizer_files.eos_id,
                *_find_stop_token_ids(self._config, tokenizer_files, file_name),
            ]
        vocabulary = range(spec.vocab_size)
        self.end_ids = [
            token_id
            for token_id in dict.fromkeys(end_ids)
            if token_id is not None and token_id in vocabulary
        ]
        self.chat_end_ids = self.end_ids
        turn_end = tokenizer_files.end_of_turn_id
        if turn_end is not None and turn_end in vocabulary and turn_end not in self.end_ids:
            self.chat_end_ids = [*self.end_ids, turn_end]
        if self._config.num_beams > 1:
            log.info(
                "num_beams in %s is not used: "
                "a request asks for a beam search with its own beam_width",
                file_name,
            )

    def apply(self, request: Request, tokenized: TokenizedRequest) -> TokenizedRequest:
        """Returns `tokenized` with the defaults that depend on the request filled in.

        These are a chat's end IDs, `no_repeat_ngram_size` and `min_tokens`. A request's own setting
        wins over the model's.
        """
        rules = tokenized.logits_rules or LogitsRules()
        # A grammar alone decides which tokens may repeat, and where the output ends.
        if rules.grammar:
            return replace(tokenized, end_ids=self.chat_end_ids)
        if request.messages and request.end_id is None and not request.ignore_eos:
            tokenized = replace(tokenized, end_ids=self.chat_end_ids)
        if self._config.no_repeat_ngram_size and not rules.no_repeat_ngram_size:
            rules = replace(rules, no_repeat_ngram_size=self._config.no_repeat_ngram_size)
            tokenized = replace(tokenized, logits_rules=rules)
        min_tokens = self._config.min_new_tokens
        if min_tokens is None:
            num_decoder_tokens = len(tokenized.prompt_token_ids) - tokenized.num_encoder_tokens
            min_tokens = self._config.min_length - num_decoder_tokens
        if min_tokens > 0 and not tokenized.sampling.min_tokens:
            sampling = replace(tokenized.sampling, min_tokens=min(min_tokens, tokenized.max_tokens))
            tokenized = replace(tokenized, sampling=sampling)
        return tokenized


def _select_settings(raw_config: dict[str, Any], spec: ModelSpec, hf_config: Any) -> dict[str, Any]:
    """Returns the keys that are set and handled here. `eos_token_id` defaults to config.json's."""
    settings = {key: value for key, value in raw_config.items() if value is not None}
    if spec.kind == "speech_to_text":
        settings = {key: value for key, value in settings.items() if key not in _SPEECH_KEYS}
    eos_token_id = getattr(hf_config.get_text_config(), "eos_token_id", None)
    if eos_token_id is not None:
        settings.setdefault("eos_token_id", eos_token_id)
    return settings


def _refuse_unsupported(settings: dict[str, Any], file_name: str) -> None:
    mode_keys = _UNSUPPORTED_IF_SAMPLING if settings.get("do_sample") else _UNSUPPORTED_IF_GREEDY
    for key, neutral_values in [*_UNSUPPORTED.items(), *mode_keys.items()]:
        if key in settings and settings[key] not in neutral_values:
            raise ConfigError(
                f"{key} in {file_name} is not supported: "
                "serve a copy of the model's folder without that key"
            )


def _parse_sampling_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the sampling parameters that the file sets, checked as a request's would be."""
    defaults = {key: settings.get(key) for key in _SAMPLING_KEYS}
    if settings.get("do_sample") is False:
        defaults["temperature"] = 0
    if defaults["top_k"] == -1:  # as vLLM writes "off"
        defaults["top_k"] = 0
    params = parse_sampling_config(msgspec.convert(defaults, SamplingConfig, strict=False))
    return {key: value for key, value in params.items() if key in defaults}


def _collect_bad_words(
    config: _GenerationConfig, vocab_size: int, file_name: str
) -> list[list[int]]:
    """Returns the token sequences that `suppress_tokens` and `bad_words_ids` ban.

    As in transformers, `bad_words_ids` cannot ban an end token, and `suppress_tokens` may have IDs
    outside the vocabulary.
    """
    for word in config.bad_words_ids:
        if min(word) < 0 or max(word) >= vocab_size:
            raise ConfigError(
                f"bad_words_ids in {file_name} has {word}, "
                f"and the token IDs are 0 to {vocab_size - 1}"
            )
    end_words = [[token_id] for token_id in _as_list(config.eos_token_id)]
    suppressed = [[token_id] for token_id in config.suppress_tokens if 0 <= token_id < vocab_size]
    return suppressed + [word for word in config.bad_words_ids if word not in end_words]


def _find_stop_token_ids(
    config: _GenerationConfig, tokenizer_files: TokenizerFiles, file_name: str
) -> list[int]:
    """Returns the token ID of each of the `stop_strings`, which must be special tokens."""
    stop_strings = _as_list(config.stop_strings)
    for text in stop_strings:
        if text not in tokenizer_files.special_ids:
            raise ConfigError(
                f"stop_strings in {file_name} has {text!r}, and only special tokens are supported "
                "there: serve a copy of the model's folder without it, "
                "and send it as a request's `stop`"
            )
    return [tokenizer_files.special_ids[text] for text in stop_strings]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
