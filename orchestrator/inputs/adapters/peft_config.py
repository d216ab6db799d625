"""Parses adapter_config.json, and refuses what would make Baton's output differ from PEFT's."""

import json
import re
from typing import Any, Literal

import msgspec

from baton.adapter import CONFIG_FILE
from baton.errors import InvalidRequestError

MAX_CONFIG_BYTES = 256 << 10
# These keys turn on variants of LoRA that Baton does not run. PEFT names most of them `use_*` or
# `*_config`, so matching those forms also refuses the variants of later versions.
_UNSUPPORTED_KEY = re.compile(
    r"use_(?!rslora$).*|(?!eva_|runtime_).*_config|modules_to_save|trainable_token_indices"
    r"|alora_invocation_tokens|layer_replication|lora_bias|target_parameters"
)
# These values of `init_lora_weights` leave the base model's weights as they are.
_SUPPORTED_INITS = (True, False, "gaussian", "eva", "orthogonal", "nora")
# This is put in front of a module's name, so that a suffix can stand for the whole name.
_NAME_START = "^."


class PeftConfig(msgspec.Struct):
    """The keys of adapter_config.json that Baton reads.

    `parse_peft_config` rewrites the keys of `rank_pattern` and `alpha_pattern` as name suffixes.
    """

    peft_type: Literal["LORA", "PROMPT_TUNING"]
    task_type: Literal["CAUSAL_LM"] | None = None
    base_model_name_or_path: str | None = None
    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    bias: Literal["none"] = "none"
    init_lora_weights: bool | str = True
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None

    @property
    def targets_all_layers(self) -> bool:
        """Whether the config surely adapts the same modules in every layer."""
        if not isinstance(self.target_modules, list):
            return False
        has_exceptions = self.exclude_modules or self.layers_to_transform is not None
        names_a_layer = re.search(r"\d", "".join(self.target_modules))
        return not has_exceptions and not names_a_layer

    def lora_rank(self, module: str) -> int:
        return _look_up_module(self.rank_pattern, module, default=self.r)

    def lora_scale(self, module: str) -> float:
        """Returns alpha / rank for a module, or alpha / sqrt(rank) with rank-stabilised LoRA."""
        alpha = _look_up_module(self.alpha_pattern, module, default=self.lora_alpha)
        exponent = 0.5 if self.use_rslora else 1
        return alpha / self.lora_rank(module) ** exponent


def parse_peft_config(data: bytes) -> PeftConfig:
    if len(data) > MAX_CONFIG_BYTES:
        raise InvalidRequestError(f"{CONFIG_FILE} may have at most {MAX_CONFIG_BYTES >> 10} KiB")
    try:
        settings = json.loads(data)
        config = msgspec.convert(settings, PeftConfig)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(
            f"{CONFIG_FILE} is not of a LoRA or prompt tuning that Baton runs: {error}"
        ) from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{CONFIG_FILE} is not valid JSON: {error}") from None
    for key, value in settings.items():
        if value and _UNSUPPORTED_KEY.fullmatch(key):
            raise InvalidRequestError(f"{key[:100]!r} in {CONFIG_FILE} is not supported")
    if config.init_lora_weights not in _SUPPORTED_INITS:
        raise InvalidRequestError(
            "its init_lora_weights changes the base model, or is not supported. "
            "For PiSSA and the like, save it with path_initial_model_for_weight_conversion"
        )
    config.rank_pattern = _patterns_to_suffixes(config.rank_pattern)
    config.alpha_pattern = _patterns_to_suffixes(config.alpha_pattern)
    return config


def _patterns_to_suffixes(patterns: dict[str, Any] | None) -> dict[str, Any]:
    """Rewrites each pattern as a suffix of module names, and refuses those that are more than that.

    PEFT takes any regular expression here, but one from a client could run for hours.
    """
    suffixes: dict[str, Any] = {}
    for pattern, value in (patterns or {}).items():
        name = pattern.replace("\\.", ".").removeprefix("^").removeprefix(".*")
        if not re.fullmatch(r"[\w.]+", name):
            raise InvalidRequestError(
                f"rank_pattern and alpha_pattern take module names, not {pattern[:100]!r}"
            )
        if ".*" in pattern:
            suffix = name
        elif pattern.startswith("^"):
            suffix = _NAME_START + name
        else:
            suffix = "." + name
        suffixes.setdefault(suffix, value)
    return suffixes


def _look_up_module(suffixes: dict[str, Any] | None, module: str, default: Any) -> Any:
    """Returns the value of the first suffix that the module's name ends with, or else `default`."""
    marked_name = _NAME_START + module
    for suffix, value in (suffixes or {}).items():
        if marked_name.endswith(suffix):
            return value
    return default
