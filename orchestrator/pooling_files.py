"""Reads how an encoder-only model is meant to be used, from the files that sentence-transformers saves with it."""

import json
from typing import Any

from baton.errors import ConfigError
from baton.inputs import PoolingMethod
from orchestrator.intake.texts import PoolingDefaults
from orchestrator.model_source import ModelSource

_METHODS: dict[str, PoolingMethod] = {
    **dict.fromkeys(["cls", "cls_token"], "cls"),
    **dict.fromkeys(["mean", "mean_tokens"], "mean"),
    "lasttoken": "last",
}
_MODULES = ("Transformer", "Pooling", "Normalize")


def pooling_defaults(source: ModelSource, has_classifier: bool, language: str | None) -> PoolingDefaults:
    folders = {each["type"].rpartition(".")[2]: each["path"] for each in _read(source, "modules.json")}
    if others := folders.keys() - _MODULES:
        raise ConfigError(f"modules.json has a {min(others)} module; Baton runs {', '.join(_MODULES)}")
    if name := _read(source, "config_sentence_transformers.json").get("default_prompt_name"):
        raise ConfigError(f"default_prompt_name ({name}) is not supported")
    method: PoolingMethod = "score" if has_classifier else "mean"
    if "Pooling" in folders:
        method = _method(json.loads(source.fetch_file(f"{folders['Pooling']}/config.json").read_bytes()))
    own = _read(source, "sentence_bert_config.json")
    # Newer versions keep the limit with the tokenizer.
    max_length = own.get("max_seq_length") or _read(source, "tokenizer_config.json").get("model_max_length")
    return PoolingDefaults(
        method, "Normalize" in folders, max_length and int(max_length), bool(own.get("do_lower_case")), language
    )


def _method(config: dict[str, Any]) -> PoolingMethod:
    flags = [
        key.removeprefix("pooling_mode_") for key, is_on in config.items() if is_on and key.startswith("pooling_mode_")
    ]
    modes = config.get("pooling_mode") or flags
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if mode not in _METHODS:
        raise ConfigError(f"pooling by {mode or 'nothing'} is not supported; Baton has cls, mean and lasttoken")
    return _METHODS[mode]


def _read(source: ModelSource, name: str) -> Any:
    path = source.folder / name
    return json.loads(path.read_bytes()) if path.exists() else {}
