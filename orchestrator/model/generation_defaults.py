"""Reads generation_config.json. Each key that changes transformers' answer is obeyed or refused by name.

The exceptions are the keys that choose the search and its limits, such as `num_beams` and `max_new_tokens`. Those are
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
from orchestrator.inputs.sampling_params import checked_settings
from orchestrator.model.tokenizer_files import TokenizerFiles

log = logging.getLogger("baton")

_SAMPLING_KEYS = ["temperature", "top_k", "top_p", "min_p", "repetition_penalty"]
# Keys that Baton cannot obey, each with its values that ask for nothing. null never asks for anything.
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
_SPEECH_KEYS = ("suppress_tokens", "begin_suppress_tokens")  # Whisper's reader obeys these itself

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Rules(msgspec.Struct):
    """The keys that Baton obeys, besides those for sampling."""

    eos_token_id: int | list[int] = []
    stop_strings: str | list[str] = []
    suppress_tokens: list[int] = []
    bad_words_ids: list[Annotated[list[int], msgspec.Meta(min_length=1)]] = []
    no_repeat_ngram_size: _Count = 0
    min_new_tokens: _Count | None = None
    min_length: _Count = 0  # counts the decoder's prompt too
    num_beams: int = 1


class GenerationDefaults:
    """What a checkpoint asks of every answer."""

    def __init__(
        self, source: ModelSource, spec: ModelSpec, model_config: Any, tokenizer: TokenizerFiles
    ) -> None:
        """`model_config` is transformers' config of the model."""
        # transformers reads these keys from config.json if there is no file for them.
        name = (
            "generation_config.json"
            if (source.folder / "generation_config.json").exists()
            else "config.json"
        )
        with source.reading(name):
            self.settings: dict[str, Any] = {} if spec.kind == "encoder" else source.read_json(name)
            given = {key: value for key, value in self.settings.items() if value is not None}
            if spec.kind == "speech_to_text":
                given = {key: value for key, value in given.items() if key not in _SPEECH_KEYS}
            if (config_ends := model_config.get_text_config().eos_token_id) is not None:
                given.setdefault("eos_token_id", config_ends)
            _refuse_unsupported(given, name)
            try:
                self.sampling = _sampling_defaults(given)
                self._rules = msgspec.convert(given, _Rules, strict=False)
            except (msgspec.ValidationError, InvalidRequestError) as error:
                raise ConfigError(
                    f"{name} has a wrong value: {str(error).replace('`$.', '`')}"
                ) from error
            self.bad_words = _bad_words(self._rules, spec.vocab_size, name)
            ends = [
                *_as_list(self._rules.eos_token_id),
                tokenizer.eos_id,
                *_stop_ids(self._rules, tokenizer, name),
            ]
        vocabulary = range(spec.vocab_size)
        self.end_ids = [end for end in dict.fromkeys(ends) if end is not None and end in vocabulary]
        turn_end = tokenizer.end_of_turn_id
        self.chat_end_ids = self.end_ids  # also those that a grammar allows at its end
        if turn_end is not None and turn_end in vocabulary and turn_end not in self.end_ids:
            self.chat_end_ids = [*self.end_ids, turn_end]
        if self._rules.num_beams > 1:
            log.info(
                "num_beams in %s is not used: a request asks for a beam search with its own beam_width",
                name,
            )

    def applied_to(self, request: Request, tokenized: TokenizedRequest) -> TokenizedRequest:
        """Adds the defaults that depend on the request to its task. A request's own setting wins."""
        rules = tokenized.rules or LogitsRules()
        if rules.grammar:  # it alone decides which tokens repeat, and where the answer ends
            return replace(tokenized, end_ids=self.chat_end_ids)
        if request.messages and request.end_id is None and not request.ignore_eos:
            tokenized = replace(tokenized, end_ids=self.chat_end_ids)
        if self._rules.no_repeat_ngram_size and not rules.no_repeat_ngram_size:
            tokenized = replace(
                tokenized,
                rules=replace(rules, no_repeat_ngram_size=self._rules.no_repeat_ngram_size),
            )
        min_tokens = self._rules.min_new_tokens
        if min_tokens is None:
            min_tokens = self._rules.min_length - (len(tokenized.prompt) - tokenized.num_encoded)
        if min_tokens > 0 and not tokenized.sampling.min_tokens:
            tokenized = replace(
                tokenized,
                sampling=replace(
                    tokenized.sampling, min_tokens=min(min_tokens, tokenized.max_tokens)
                ),
            )
        return tokenized


def _refuse_unsupported(given: dict[str, Any], file: str) -> None:
    of_this_mode = _UNSUPPORTED_IF_SAMPLING if given.get("do_sample") else _UNSUPPORTED_IF_GREEDY
    for key, neutral_values in [*_UNSUPPORTED.items(), *of_this_mode.items()]:
        if key in given and given[key] not in neutral_values:
            raise ConfigError(
                f"{key} in {file} is not supported: serve a copy of the model's folder without that key"
            )


def _sampling_defaults(given: dict[str, Any]) -> dict[str, Any]:
    wanted = {key: given.get(key) for key in _SAMPLING_KEYS}
    if given.get("do_sample") is False:
        wanted["temperature"] = 0
    if wanted["top_k"] == -1:  # as vLLM writes "off"
        wanted["top_k"] = 0
    settings = checked_settings(msgspec.convert(wanted, SamplingConfig, strict=False))
    return {key: value for key, value in settings.items() if key in wanted}


def _bad_words(rules: _Rules, vocab_size: int, file: str) -> list[list[int]]:
    """As in transformers, `bad_words_ids` cannot ban an end token, and `suppress_tokens` may exceed the vocabulary."""
    for word in rules.bad_words_ids:
        if min(word) < 0 or max(word) >= vocab_size:
            raise ConfigError(
                f"bad_words_ids in {file} has {word}, and the token IDs are 0 to {vocab_size - 1}"
            )
    ends = [[end] for end in _as_list(rules.eos_token_id)]
    suppressed = [[token_id] for token_id in rules.suppress_tokens if 0 <= token_id < vocab_size]
    return suppressed + [word for word in rules.bad_words_ids if word not in ends]


def _stop_ids(rules: _Rules, tokenizer: TokenizerFiles, file: str) -> list[int]:
    """A stop string that is a special token is one more end token."""
    texts = _as_list(rules.stop_strings)
    for text in texts:
        if text not in tokenizer.special_ids:
            raise ConfigError(
                f"stop_strings in {file} has {text!r}, and only special tokens are supported there: "
                "serve a copy of the model's folder without it, and send it as a request's `stop`"
            )
    return [tokenizer.special_ids[text] for text in texts]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
