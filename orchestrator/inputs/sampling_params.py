"""Validates a request's `SamplingConfig`, and builds its `SamplingParams` and beam search settings.

A sampling parameter's range and default go here. `build_sampling_params` copies each field by
its name. One that a request leaves at None gets the model's default (model/generation_defaults.py),
or else the one in `build_sampling_params`, or else the field's default in `SamplingParams`.
CONTRIBUTING.md lists every step of adding a parameter.

`SamplingParams` is for plain numbers that the sampler reads for every request. What names tokens
or needs the tokenizer (`logit_bias`, `bad_words`), or is rare and needs work of its own at each
step (`no_repeat_ngram_size`, `top_p_decay`), goes to logits_rules.py instead. A fixed range still
belongs in `_RANGES`.
"""

import secrets
from collections.abc import Iterable
from dataclasses import fields
from typing import Any, Literal

from baton.config import MAX_SEQUENCES
from baton.errors import InvalidRequestError
from baton.messages import BeamSettings, SamplingParams
from baton.request import SamplingConfig
from orchestrator.inputs.limits import require_range

_INT32_MAX = 2**31 - 1
_INT64_MAX = 2**63 - 1
# Both ends of a range are allowed.
_RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, 100),
    "top_k": (0, _INT32_MAX),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "seed": (-_INT64_MAX - 1, _INT64_MAX),
    "min_tokens": (0, _INT32_MAX),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "no_repeat_ngram_size": (0, _INT32_MAX),
    "top_p_decay": (0, 1),
    "top_p_min": (0, 1),
    "num_return_sequences": (1, MAX_SEQUENCES),
    "length_penalty": (-10, 10),
    "beam_search_diversity_rate": (0, 100),
}
_PARAM_NAMES = [field.name for field in fields(SamplingParams)]
# Beam search runs with these values, whatever the model's defaults are.
_GREEDY = {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
_BEAM_SEARCH_FIELDS = ("length_penalty", "beam_search_diversity_rate", "early_stopping")
# This maps transformers' values of `early_stopping` to those of BeamSettings.
_EARLY_STOPPING: dict[object, Literal["enough", "likely", "certain"]] = {
    True: "enough",
    False: "likely",
    "never": "certain",
}


def parse_sampling_config(config: SamplingConfig) -> dict[str, Any]:
    """Checks every range, and returns the fields of `SamplingParams` that the config sets."""
    for name, (low, high) in _RANGES.items():
        require_range(name, getattr(config, name), low, high)
    return {name: value for name in _PARAM_NAMES if (value := getattr(config, name)) is not None}


def build_sampling_params(config: SamplingConfig, defaults: dict[str, Any]) -> SamplingParams:
    """Returns the request's sampling parameters, filled in from the model's `defaults`.

    A request without a seed gets a random one here, so that a restart samples the same tokens.
    """
    params = {
        "temperature": 1.0,
        "seed": secrets.randbits(63),
        **defaults,
        **parse_sampling_config(config),
    }
    if config.beam_width > 1:
        params |= _GREEDY
    return SamplingParams(**params)


def build_beam_settings(config: SamplingConfig, max_beam_width: int) -> BeamSettings | None:
    """Validates and returns the request's beam search settings, or None if `beam_width` is 1."""
    if not 1 <= config.beam_width <= max_beam_width:
        raise InvalidRequestError(
            f"beam_width must be from 1 to the cluster's max_beam_width, {max_beam_width}, "
            f"not {config.beam_width}"
        )
    if config.beam_width == 1:
        require_defaults(config, _BEAM_SEARCH_FIELDS, needs="beam_width above 1")
        return None
    for name, neutral_value in (_GREEDY | {"top_p_decay": 1.0}).items():
        value = getattr(config, name)
        # Clients send a temperature of 1 or of 0 by default, and neither changes which token is
        # likelier, so both are accepted.
        is_neutral = value in (None, neutral_value) or (name == "temperature" and value == 1)
        if not is_neutral:
            raise InvalidRequestError(
                f"{name} cannot be combined with beam_width above 1, which does not sample"
            )
    if (config.num_return_sequences or 0) > config.beam_width:
        raise InvalidRequestError(
            f"num_return_sequences is {config.num_return_sequences}, "
            f"but beam_width is only {config.beam_width}"
        )
    if config.early_stopping not in _EARLY_STOPPING:
        raise InvalidRequestError('early_stopping must be true, false or "never"')
    return BeamSettings(
        length_penalty=config.length_penalty,
        diversity_rate=config.beam_search_diversity_rate,
        early_stopping=_EARLY_STOPPING[config.early_stopping],
    )


def require_defaults(config: SamplingConfig, names: Iterable[str], *, needs: str) -> None:
    """Refuses a config that sets any of these fields, which have no effect without `needs`."""
    for name in names:
        if getattr(config, name) != getattr(SamplingConfig, name):
            raise InvalidRequestError(f"{name} needs {needs}")
