"""Reads how an encoder-only model is meant to be used, from the files that sentence-transformers saves with it."""

from typing import Any

from baton.errors import ConfigError
from baton.inputs import PoolingMethod
from model_engine.config.encoder_spec import BertSpec
from model_engine.config.model_spec import ModelSpec
from orchestrator.hub.model_source import ModelSource
from orchestrator.inputs.pooling import PoolingDefaults

_METHODS: dict[str, PoolingMethod] = {
    **dict.fromkeys(["cls", "cls_token"], "cls"),
    **dict.fromkeys(["mean", "mean_tokens"], "mean"),
    "lasttoken": "last",
}
_MODULES = ("Transformer", "Pooling", "Normalize")
# The Transformer module's settings are in the first of these that exists.
_TRANSFORMER_FILES = [
    f"sentence_{family}_config.json" for family in ("bert", "roberta", "camembert", "xlm-roberta")
]
# Each of these changes how the model or its tokenizer is loaded or called.
_UNSUPPORTED_TRANSFORMER_KEYS = (
    *(
        "model_args",
        "model_kwargs",
        "config_args",
        "config_kwargs",
        "tokenizer_args",
        "processor_kwargs",
    ),
    *("processing_kwargs", "tokenizer_name_or_path"),
)
_TRANSFORMER_OUTPUTS = ("last_hidden_state", "logits")


def pooling_defaults(source: ModelSource, spec: ModelSpec, language: str | None) -> PoolingDefaults:
    """Gives what `SentenceTransformer.encode` does by default, and refuses what Baton would do differently."""
    assert isinstance(spec.encoder, BertSpec)
    folders = _module_folders(source)
    _require_plain_encoding(
        source.read_json("config_sentence_transformers.json", {}), spec.hidden_size
    )
    method: PoolingMethod = "score" if spec.encoder.num_labels else "mean"
    if "Pooling" in folders:
        name = f"{folders['Pooling']}/config.json"
        source.fetch_file(name)
        method = _method(source.read_json(name))
    own = _transformer_settings(source)
    # Newer versions keep the limit with the tokenizer.
    max_length = own.get("max_seq_length") or source.read_json("tokenizer_config.json", {}).get(
        "model_max_length"
    )
    return PoolingDefaults(
        method,
        "Normalize" in folders,
        max_length and int(max_length),
        bool(own.get("do_lower_case")),
        language,
    )


def _module_folders(source: ModelSource) -> dict[str, str]:
    """Gives the subfolder of each module in modules.json, by its class's name."""
    folders: dict[str, str] = {}
    for module in source.read_json("modules.json", []):
        name = module["type"].rpartition(".")[2]
        # the repository's own code, whatever its name
        if not module["type"].startswith("sentence_transformers."):
            name = module["type"]
        if name not in _MODULES:
            raise ConfigError(f"modules.json has a {name} module; Baton runs {', '.join(_MODULES)}")
        if any(later in folders for later in _MODULES[_MODULES.index(name) :]):
            raise ConfigError(
                f"modules.json has {name} out of order; Baton runs {', '.join(_MODULES)}, each once"
            )
        folders[name] = module["path"]
    return folders


def _require_plain_encoding(settings: dict[str, Any], width: int) -> None:
    """`settings` are those of config_sentence_transformers.json."""
    remedy = "is not supported: serve a copy of the model's folder without it"
    name = settings.get("default_prompt_name")
    if name and (prompt := (settings.get("prompts") or {}).get(name)):
        raise ConfigError(
            f"default_prompt_name ({name}) in config_sentence_transformers.json {remedy}, "
            f"and put {prompt!r} in front of each text"
        )
    if (size := settings.get("truncate_dim")) is not None and size < width:
        raise ConfigError(
            f"truncate_dim ({size}) in config_sentence_transformers.json {remedy}, and ask for `dimensions: {size}`"
        )


def _transformer_settings(source: ModelSource) -> dict[str, Any]:
    for name in _TRANSFORMER_FILES:
        settings = source.read_json(name, {})
        for key in _UNSUPPORTED_TRANSFORMER_KEYS:
            value = settings.get(key)
            if isinstance(value, dict):
                # sentence-transformers drops this one too
                value = value.keys() - {"trust_remote_code"}
            if value:
                raise ConfigError(f"{key} in {name} is not supported")
        for modality, call in (settings.get("modality_config") or {}).items():
            if modality != "text" or call.get("method_output_name") not in _TRANSFORMER_OUTPUTS:
                raise ConfigError(
                    f"modality_config in {name} is not supported, except for a text's last hidden state"
                )
        if settings:
            return settings
    return {}


def _method(config: dict[str, Any]) -> PoolingMethod:
    flags = [
        key.removeprefix("pooling_mode_")
        for key, is_on in config.items()
        if is_on and key.startswith("pooling_mode_")
    ]
    modes = config.get("pooling_mode") or flags
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if mode not in _METHODS:
        raise ConfigError(
            f"pooling by {mode or 'nothing'} is not supported; Baton has cls, mean and lasttoken"
        )
    return _METHODS[mode]
