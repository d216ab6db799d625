"""Reads adapter_config.json, and refuses what would make the adapter's answers differ from PEFT's."""

import json
import re
from typing import Any, Literal

import msgspec

from baton.adapter import CONFIG_FILE
from baton.errors import InvalidRequestError

MAX_CONFIG_BYTES = 256 << 10
# PEFT switches its variants of LoRA on by a `use_` or a `_config` key, and so will later versions.
_VARIANT = re.compile(
    r"use_(?!rslora$).*|(?!eva_|runtime_).*_config|modules_to_save|trainable_token_indices|alora_invocation_tokens"
    r"|layer_replication|lora_bias|target_parameters"
)
_INITS_THAT_KEEP_THE_MODEL = (True, False, "gaussian", "eva", "orthogonal", "nora")


class PeftConfig(msgspec.Struct):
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
    def treats_layers_alike(self) -> bool:
        targets = self.target_modules
        has_exceptions = self.exclude_modules or self.layers_to_transform is not None
        return (
            isinstance(targets, list)
            and not has_exceptions
            and not re.search(r"\d", "".join(targets))
        )

    def rank_of(self, module: str) -> int:
        return _for_module(self.rank_pattern, module, self.r)

    def scale_of(self, module: str) -> float:
        return _for_module(self.alpha_pattern, module, self.lora_alpha) / self.rank_of(module) ** (
            0.5 if self.use_rslora else 1
        )


def read_config(data: bytes) -> PeftConfig:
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
    if variant := next(
        (key for key, value in settings.items() if value and _VARIANT.fullmatch(key)), None
    ):
        raise InvalidRequestError(f"{variant[:100]!r} in {CONFIG_FILE} is not supported")
    if config.init_lora_weights not in _INITS_THAT_KEEP_THE_MODEL:
        raise InvalidRequestError(
            "its init_lora_weights changes the base model, or is not supported. For PiSSA and the like, "
            "save it with path_initial_model_for_weight_conversion"
        )
    config.rank_pattern, config.alpha_pattern = map(
        _as_endings, (config.rank_pattern, config.alpha_pattern)
    )
    return config


def _as_endings(patterns: dict[str, Any] | None) -> dict[str, Any]:
    """PEFT takes regular expressions, but a client's could run for hours."""
    endings: dict[str, Any] = {}
    for pattern, value in (patterns or {}).items():
        if not re.fullmatch(
            r"[\w.]+", name := pattern.replace("\\.", ".").removeprefix("^").removeprefix(".*")
        ):
            raise InvalidRequestError(
                f"rank_pattern and alpha_pattern take module names, not {pattern[:100]!r}"
            )
        endings.setdefault(
            name if ".*" in pattern else f"^.{name}" if pattern[0] == "^" else f".{name}", value
        )
    return endings


def _for_module(endings: dict[str, Any] | None, module: str, default: Any) -> Any:
    return next(
        (value for ending, value in (endings or {}).items() if f"^.{module}".endswith(ending)),
        default,
    )
