"""Turns a transformers config into plain data, and finds the keys that a family has not read.

Only keys that transformers itself would use count. Published configs have many that no code reads.
"""

import dataclasses
import inspect
import json
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from transformers import modeling_rope_utils

from model_engine.config.rope import complete_rope_parameters, list_rope_parameters

# These are shell patterns for the keys that change no model's arithmetic in inference.
_HARMLESS_KEYS = (
    # What the model is, and what a call returns.
    "architectures", "model_type", "transformers_version", "_name_or_path", "dtype", "use_cache",
    "output_attentions", "output_hidden_states", "output_router_logits", "return_dict",
    "id2label", "label2id", "problem_type", "is_encoder_decoder",
    "chunk_size_feed_forward", "pretraining_tp",
    # What the orchestrator reads, for generation.
    "*_token_id", "*suppress_tokens",
    # What only training uses.
    "*dropout*", "*_pdrop", "*layerdrop", "initializer_*", "init_std", "router_aux_loss_coef",
    "router_jitter_noise",
    # What only some kinds of RoPE use, and the older name of `rope_type`.
    "original_max_position_embeddings", "type",
)  # fmt: skip


def to_plain_config(config: Any) -> dict[str, Any]:
    """Returns a config's keys as JSON values. A key that has two names is there under both."""
    text_config = config.get_text_config()
    if getattr(text_config, "rope_parameters", None):
        # Like transformers' models, this standardises again, now that the top-level keys are set.
        text_config.standardize_rope_params()
    values = json.loads(config.to_json_string(use_diff=False), object_hook=_decode_float)
    values |= {alias: values[key] for alias, key in config.attribute_map.items() if key in values}
    values["_name_or_path"] = config.name_or_path
    complete_rope_parameters(values.get("text_config") or values)
    return values


def find_unread_keys(config: Any, read_keys: set[str], unused: Iterable[str]) -> list[str]:
    """Returns the keys that would change transformers' arithmetic, and that are not in `read_keys`.

    `unused` has the family's own patterns for keys that do not count.
    """
    read_keys = read_keys | {
        key for alias, key in config.attribute_map.items() if alias in read_keys
    }
    patterns = [*_HARMLESS_KEYS, *unused]
    return sorted(
        key
        for key in set(_list_effective_keys(config)) - read_keys
        if not any(fnmatchcase(key, pattern) for pattern in patterns)
    )


def read_modeling_source(config: Any) -> str:
    """Returns the source of the installed transformers' model for a config, without running it."""
    folder = Path(inspect.getfile(type(config))).parent
    return "".join(path.read_text(encoding="utf-8") for path in folder.glob("modeling_*.py"))


def _decode_float(value: dict[str, Any]) -> Any:
    """Undoes transformers' way of writing an infinity as JSON."""
    return float(value["__float__"]) if list(value) == ["__float__"] else value


def _list_effective_keys(config: Any) -> Iterator[str]:
    """Yields the keys that may change the arithmetic of transformers' model.

    Those are the keys that its source looks up, and the others that the config's class declares if
    they are not at their defaults. A default that is null, false, 0 or 1 switches nothing on.
    """
    values = config.to_dict()
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    source = read_modeling_source(config)
    looked_up = set(re.findall(r'config(?:\.|, ")(\w+)', source))
    for key, value in values.items():
        if key not in defaults:
            is_effective = key in looked_up and value is not None
        elif value == defaults[key]:
            is_effective = key in looked_up and (value is True or value not in (None, 0, 1))
        else:
            is_effective = True
        if is_effective:
            yield key
    rope_source = source + inspect.getsource(modeling_rope_utils)
    for parameters in list_rope_parameters(values):
        yield from (key for key in parameters if f'"{key}"' in rope_source)
    if (text_config := config.get_text_config()) is not config:
        yield from _list_effective_keys(text_config)
