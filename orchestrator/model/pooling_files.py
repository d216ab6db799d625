"""Reads an encoder-only model's pooling defaults from its sentence-transformers files."""

from typing import Any

from baton.errors import ConfigError
from baton.inputs import PoolingMethod
from model_engine.config.encoder_spec import BertSpec
from model_engine.config.model_spec import ModelSpec
from orchestrator.hub.model_source import ModelSource
from orchestrator.inputs.pooling import PoolingDefaults

# This maps the pooling modes of sentence-transformers to Baton's methods.
_METHODS: dict[str, PoolingMethod] = {
    "cls": "cls",
    "cls_token": "cls",
    "mean": "mean",
    "mean_tokens": "mean",
    "lasttoken": "last",
}
_MODULES = ("Transformer", "Pooling", "Normalize")  # in the order in which they run
# The Transformer module's settings are in the first of these files that has any.
_TRANSFORMER_FILES = [
    f"sentence_{family}_config.json" for family in ("bert", "roberta", "camembert", "xlm-roberta")
]
# Each of these keys changes how the model or its tokenizer is loaded or called.
_UNSUPPORTED_TRANSFORMER_KEYS = (
    "model_args",
    "model_kwargs",
    "config_args",
    "config_kwargs",
    "tokenizer_args",
    "processor_kwargs",
    "processing_kwargs",
    "tokenizer_name_or_path",
)
_TRANSFORMER_OUTPUTS = ("last_hidden_state", "logits")


def read_pooling_defaults(
    source: ModelSource, spec: ModelSpec, language: str | None
) -> PoolingDefaults:
    """Returns what `SentenceTransformer.encode` does by default for this model.

    It refuses a model for which Baton would do something else.
    """
    assert isinstance(spec.encoder, BertSpec)
    module_folders = _read_module_folders(source)
    encode_settings = source.read_json("config_sentence_transformers.json", {})
    _require_plain_encoding(encode_settings, spec.hidden_size)
    method: PoolingMethod = "score" if spec.encoder.num_labels else "mean"
    if "Pooling" in module_folders:
        file_name = f"{module_folders['Pooling']}/config.json"
        source.fetch_file(file_name)
        method = _parse_pooling_method(source.read_json(file_name))
    transformer_settings = _read_transformer_settings(source)
    max_length = transformer_settings.get("max_seq_length")
    if not max_length:
        # Newer versions of sentence-transformers keep the limit with the tokenizer.
        max_length = source.read_json("tokenizer_config.json", {}).get("model_max_length")
    return PoolingDefaults(
        method=method,
        normalize="Normalize" in module_folders,
        max_length=max_length and int(max_length),
        do_lower_case=bool(transformer_settings.get("do_lower_case")),
        language=language,
    )


def _read_module_folders(source: ModelSource) -> dict[str, str]:
    """Returns the subfolder of each module in modules.json, by the name of the module's class."""
    folders: dict[str, str] = {}
    for module in source.read_json("modules.json", []):
        name = module["type"].rpartition(".")[2]
        # A class from the repository's own code is refused, even if it has a known name.
        if not module["type"].startswith("sentence_transformers."):
            name = module["type"]
        if name not in _MODULES:
            raise ConfigError(f"modules.json has a {name} module; Baton runs {', '.join(_MODULES)}")
        same_or_later = _MODULES[_MODULES.index(name) :]
        if any(other in folders for other in same_or_later):
            raise ConfigError(
                f"modules.json has {name} out of order; Baton runs {', '.join(_MODULES)}, each once"
            )
        folders[name] = module["path"]
    return folders


def _require_plain_encoding(settings: dict[str, Any], hidden_size: int) -> None:
    """Refuses a default prompt or shortened embeddings in config_sentence_transformers.json."""
    remedy = "is not supported: serve a copy of the model's folder without it"
    if name := settings.get("default_prompt_name"):
        prompts = settings.get("prompts") or {}
        if prompt := prompts.get(name):
            raise ConfigError(
                f"default_prompt_name ({name}) in config_sentence_transformers.json {remedy}, "
                f"and put {prompt!r} in front of each text"
            )
    truncate_dim = settings.get("truncate_dim")
    if truncate_dim is not None and truncate_dim < hidden_size:
        raise ConfigError(
            f"truncate_dim ({truncate_dim}) in config_sentence_transformers.json {remedy}, "
            f"and ask for `dimensions: {truncate_dim}`"
        )


def _read_transformer_settings(source: ModelSource) -> dict[str, Any]:
    """Returns the Transformer module's settings, and refuses those that Baton cannot obey."""
    for file_name in _TRANSFORMER_FILES:
        settings = source.read_json(file_name, {})
        for key in _UNSUPPORTED_TRANSFORMER_KEYS:
            value = settings.get(key)
            if isinstance(value, dict):
                # sentence-transformers ignores this key here too.
                value = value.keys() - {"trust_remote_code"}
            if value:
                raise ConfigError(f"{key} in {file_name} is not supported")
        for modality, call in (settings.get("modality_config") or {}).items():
            if modality != "text" or call.get("method_output_name") not in _TRANSFORMER_OUTPUTS:
                raise ConfigError(
                    f"modality_config in {file_name} is not supported, "
                    "except for a text's last hidden state"
                )
        if settings:
            return settings
    return {}


def _parse_pooling_method(config: dict[str, Any]) -> PoolingMethod:
    """Reads the Pooling module's config, which has `pooling_mode` or a flag for each mode."""
    flagged_modes = [
        key.removeprefix("pooling_mode_")
        for key, is_on in config.items()
        if is_on and key.startswith("pooling_mode_")
    ]
    modes = config.get("pooling_mode") or flagged_modes
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if mode not in _METHODS:
        raise ConfigError(
            f"pooling by {mode or 'nothing'} is not supported; Baton has cls, mean and lasttoken"
        )
    return _METHODS[mode]
