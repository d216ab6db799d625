"""From a SamplingConfig to how many sequences a task has, and how their tokens are chosen."""

import secrets
from dataclasses import fields
from typing import Any, Literal

from baton.config import MAX_SEQUENCES
from baton.errors import InvalidRequestError
from baton.messages import BeamSettings, SamplingParams
from baton.request import SamplingConfig
from orchestrator.inputs.limits import require_range

_INT32_MAX = 2**31 - 1
_INT64_MAX = 2**63 - 1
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
_OF_EACH_DRAW = [each.name for each in fields(SamplingParams)]
_NO_SAMPLING = {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
_EARLY_STOPPING: dict[object, Literal["enough", "likely", "certain"]] = {
    True: "enough",
    False: "likely",
    "never": "certain",
}


def checked_settings(config: SamplingConfig) -> dict[str, Any]:
    """The fields of `SamplingParams` that it sets."""
    for name, (low, high) in _RANGES.items():
        require_range(name, getattr(config, name), low, high)
    return {name: value for name in _OF_EACH_DRAW if (value := getattr(config, name)) is not None}


def sampling_of(config: SamplingConfig, defaults: dict[str, Any]) -> SamplingParams:
    settings = {
        "temperature": 1.0,
        "seed": secrets.randbits(63),
        **defaults,
        **checked_settings(config),
    }
    return SamplingParams(**settings | _NO_SAMPLING if config.beam_width > 1 else settings)


def beams_of(config: SamplingConfig, max_beam_width: int) -> BeamSettings | None:
    if not 1 <= config.beam_width <= max_beam_width:
        raise InvalidRequestError(
            f"beam_width must be from 1 to the cluster's max_beam_width, {max_beam_width}, not {config.beam_width}"
        )
    if config.beam_width == 1:
        require_defaults(
            config,
            "beam_width above 1",
            "length_penalty",
            "beam_search_diversity_rate",
            "early_stopping",
        )
        return None
    # Clients send a temperature of 1 or of 0 without being asked, and neither changes which token is likelier.
    for name, neutral in (_NO_SAMPLING | {"top_p_decay": 1.0}).items():
        if getattr(config, name) not in (None, neutral, 1 if name == "temperature" else neutral):
            raise InvalidRequestError(
                f"{name} cannot be combined with beam_width above 1, which draws nothing"
            )
    if (config.num_return_sequences or 0) > config.beam_width:
        raise InvalidRequestError(
            f"num_return_sequences is {config.num_return_sequences}, but beam_width is only {config.beam_width}"
        )
    if config.early_stopping not in _EARLY_STOPPING:
        raise InvalidRequestError('early_stopping must be true, false or "never"')
    return BeamSettings(
        config.length_penalty,
        config.beam_search_diversity_rate,
        _EARLY_STOPPING[config.early_stopping],
    )


def require_defaults(config: SamplingConfig, missing: str, *names: str) -> None:
    """For settings that would have no effect."""
    for name in names:
        if getattr(config, name) != getattr(SamplingConfig, name):
            raise InvalidRequestError(f"{name} needs {missing}")
