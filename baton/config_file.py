"""Turns cluster YAML, TensorRT-LLM's `disagg_config.yaml` included, into a ClusterConfig."""

import difflib
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from types import NoneType
from typing import Any, TypeVar, get_args, get_type_hints

import msgspec
import yaml

from baton import config
from baton.config import MAX_INSTANCES, ClusterConfig, Role, SectionConfig, WorkerConfig
from baton.errors import ConfigError

log = logging.getLogger("baton")

Settings = dict[str, Any]
T = TypeVar("T")

MAX_FILE_BYTES = 1 << 20


def _names(cls: Any) -> set[str]:
    return {field.name for field in fields(cls)}


_MEMORY_FRACTION = "free_gpu_memory_fraction"  # TensorRT-LLM also takes it outside kv_cache_config
_WORKER_KEYS = _names(WorkerConfig) | {_MEMORY_FRACTION}
_SECTION_KEYS = _names(SectionConfig) | _WORKER_KEYS
_INHERITED_KEYS = _WORKER_KEYS | {"router"}
_NESTED_KEYS = {
    "kv_cache_config": _names(config.KvCacheConfig),
    "scheduler_config": _names(config.SchedulerConfig),
    "dynamic_batch_config": _names(config.DynamicBatchConfig),
    "speculative_config": _names(config.SpeculativeConfig),
    "debug_config": _names(config.DebugConfig),
    "lora_config": _names(config.LoraConfig),
    "router": _names(config.RouterConfig),
    "conditional_disagg_config": _names(config.ConditionalDisaggConfig),
    "slo": _names(config.SloConfig),
    "autoscale": _names(config.AutoscaleConfig),
}
# TensorRT-LLM keys that tune machinery Baton does not have, or not at that place. None of them changes an answer.
_FOREIGN_KEYS = {
    "attn_backend", "backend", "cache_transceiver_config", "context_chunking_policy", "copy_on_partial_reuse",
    "cross_kv_cache_fraction", "cuda_graph_config", "disable_overlap_scheduler", "eagle_choices", "enable_attention_dp",
    "enable_autotuner", "enable_chunked_prefill", "enable_iter_perf_stats", "enable_partial_reuse",
    "event_buffer_max_size", "is_keep_all", "is_public_pool", "is_use_oldest", "max_non_leaves_per_layer",
    "medusa_choices", "moe_backend", "moe_config", "moe_expert_parallel_size", "moe_tensor_parallel_size",
    "num_postprocess_workers", "print_iter_log", "stream_interval", "torch_compile_config", "urls", "use_cuda_graph",
    "use_dynamic_tree",
}  # fmt: skip
_OLDER_NAMES = {
    "dynamic_tree_max_topK": "max_branches",
    "num_eagle_layers": "max_depth",
    "num_medusa_heads": "max_depth",
    "prompt_lookup_num_tokens": "max_draft_len",
    "speculative_model_dir": "speculative_model",
}


def load_config(
    source: str | os.PathLike[str] | Mapping[str, Any] | None = None, overrides: Mapping[str, Any] | None = None
) -> ClusterConfig:
    """Reads a YAML file, or a mapping with the same keys. `overrides` has dotted keys, such as `a.b`, and wins."""
    raw = _read_yaml(Path(source)) if isinstance(source, str | os.PathLike) else dict(source or {})
    for dotted_key, value in (overrides or {}).items():
        *parents, key = dotted_key.split(".")
        override = {key: value}
        for parent in reversed(parents):
            override = {parent: override}
        raw = _merge(raw, override)

    if raw.get("api_key", "") is None:  # more likely a secret that went missing than a wish for no key
        raise ConfigError("api_key is empty: give it a value, or leave it out")

    foreign: set[str] = set()
    top = _checked(raw, _names(ClusterConfig) | _INHERITED_KEYS, "", foreign)
    inherited = {key: top.pop(key) for key in _INHERITED_KEYS if key in top}
    _convert(inherited, SectionConfig, "")
    sections = {
        role: _checked(top[role.section_key], _SECTION_KEYS, role.section_key, foreign)
        for role in Role
        if role.section_key in top
    }
    _count_instances(sections, raw)
    resolved = {
        role.section_key: _resolve(_merge(inherited, sections[role]), role.section_key, foreign) for role in Role
    }
    cluster = _convert(top | resolved, ClusterConfig, "")
    for parent, keys in _NESTED_KEYS.items():
        for key in sorted(foreign & keys):
            foreign.remove(key)
            log.warning("%s is ignored where it stands; it belongs under %s", key, parent)
    if foreign:
        log.warning("These TensorRT-LLM keys have no meaning in Baton: %s", ", ".join(sorted(foreign)))
    return cluster


class _StrictLoader(yaml.SafeLoader):
    """PyYAML, less its silent surprises: a repeated key wins, 010 is 8, and a tag such as 2025-01-31 is a date."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        is_number = tag.endswith((":int", ":float"))
        if tag.endswith(":timestamp") or (is_number and re.search(r"^[-+]?0[0-9_]+$|:", value)):
            return self.DEFAULT_SCALAR_TAG
        return tag

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark = self.peek_event().start_mark
        node = super().compose_node(parent, index)
        if node is not None and node.end_mark is None:
            raise yaml.MarkedYAMLError(problem="an alias is inside its own anchor", problem_mark=mark)
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return node


def _read_yaml(path: Path) -> Settings:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > MAX_FILE_BYTES:
        raise ConfigError(f"{path} is larger than a cluster YAML may be ({MAX_FILE_BYTES} bytes)")
    try:
        settings = yaml.load(content, _StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(part for part in (error.context, error.problem) if part)
        problem = "use spaces, not tabs" if repr("\t") in problem else problem
        raise ConfigError(f"{path}{line}: not valid YAML: {problem}") from error
    except yaml.YAMLError as error:
        raise ConfigError(f"{path} is not UTF-8 text: {str(error).splitlines()[0]}") from error
    except (ValueError, KeyError, RecursionError) as error:  # PyYAML lets these through, as for `!!int x`
        raise ConfigError(f"{path}: not valid YAML: {error}") from error
    if not isinstance(settings, dict):
        raise ConfigError(f"{path} holds no `key: value` settings")
    return settings


def _merge(base: Mapping[str, Any], override: Mapping[str, Any]) -> Settings:
    merged = dict(base)
    for key, value in override.items():
        both_nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = _merge(base[key], value) if both_nested else value
    return merged


def _checked(settings: Any, known: set[str], where: str, foreign: set[str]) -> Settings:
    """A copy without nulls and TensorRT-LLM's own keys, which are added to `foreign`. Any other key is an error."""
    if not isinstance(settings, Mapping):
        raise ConfigError(f"{where} must hold `key: value` settings, not {settings!r}")
    checked = {}
    for key, value in settings.items():
        path = f"{where}.{key}" if where else str(key)
        if (newer := _OLDER_NAMES.get(key)) in known:
            if newer in settings:
                raise ConfigError(f"{path} is another name for {newer}: give only one")
            key = newer
        if key in _FOREIGN_KEYS and key not in known:
            foreign.add(key)
        elif key not in known:
            raise ConfigError(f"unknown key {path!r}{_suggestion(str(key), known)}")
        elif value is not None:
            checked[key] = _checked(value, _NESTED_KEYS[key], path, foreign) if key in _NESTED_KEYS else value
    if _MEMORY_FRACTION in checked and "kv_cache_config" in known:
        return _merge({"kv_cache_config": {_MEMORY_FRACTION: checked.pop(_MEMORY_FRACTION)}}, checked)
    return checked


def _suggestion(key: str, known: set[str]) -> str:
    if key == "kv_cache_dtype":
        return "; it is dtype, under kv_cache_config"
    homes = {"at the top level": _names(ClusterConfig), "in a section such as context_servers": _SECTION_KEYS}
    homes |= {f"under {parent}": keys for parent, keys in _NESTED_KEYS.items()}
    for home, keys in homes.items():
        if key in keys:
            return f"; it belongs {home}"
    close = difflib.get_close_matches(key.lower(), _FOREIGN_KEYS, n=1, cutoff=0.85)
    close = close or difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.55)
    return f"; did you mean {close[0]!r}?" if close else f"; the keys here are {', '.join(sorted(known))}"


def _count_instances(sections: dict[Role, Settings], raw: Settings) -> None:
    """Gives every role a section with a `num_instances`."""
    urls: dict[Role, list[str]] = {role: [] for role in Role}
    for role, section in sections.items():
        listed = _convert(raw[role.section_key].get("urls") or [], list[str], f"{role.section_key}.urls")
        instances = _convert(section.get("instances", []), list[Any], f"{role.section_key}.instances")
        where = f"{role.section_key}.num_instances"
        count = _convert(section.get("num_instances", len(listed or instances) or 1), int, where)
        if not 0 <= count <= MAX_INSTANCES:
            raise ConfigError(f"{where} must be from 0 to {MAX_INSTANCES}, not {count}")
        section["num_instances"], urls[role] = count, listed[:count]

    has_mixed = Role.MIXED in sections and sections[Role.MIXED]["num_instances"] > 0
    context = sections.setdefault(Role.CONTEXT, {"num_instances": 0 if has_mixed else 1})
    generation = sections.setdefault(Role.GENERATION, {"num_instances": 0 if has_mixed else 1})

    # In TensorRT-LLM, one URL under both roles is one server that does both.
    shared = len(set(urls[Role.CONTEXT]) & set(urls[Role.GENERATION]))
    if shared and any(section.get("instances") for section in sections.values()):
        raise ConfigError("`instances` cannot be combined with a URL under both roles: use mixed_servers instead")
    of_both = _merge(context, generation) if shared else {}
    mixed = sections.setdefault(Role.MIXED, of_both | {"num_instances": 0, "instances": []})
    mixed["num_instances"] += shared
    context["num_instances"] -= shared
    generation["num_instances"] -= shared


def _resolve(section: Settings, where: str, foreign: set[str]) -> SectionConfig:
    count, overrides = section["num_instances"], section.pop("instances", [])
    _convert(section, SectionConfig, where)
    if 0 < count < len(overrides):
        raise ConfigError(f"{where}.instances has {len(overrides)} entries, but num_instances is {count}")
    instances = []
    for index, override in enumerate([*overrides, *[None] * count][:count]):
        path = f"{where}.instances[{index}]"
        settings = _merge(section, _checked({} if override is None else override, _WORKER_KEYS, path, foreign))
        instances.append(_convert(settings, WorkerConfig, path))
    return _convert(section | {"instances": instances}, SectionConfig, where)


def _convert(value: Any, kind: type[T], where: str) -> T:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        problem, _, inner = str(error).partition(" - at `$")
        inner = inner.rstrip("`")
        if problem.startswith("Invalid enum value"):
            problem = f"{problem.removeprefix('Invalid enum value ')} is not one of {_choices(kind, inner)}"
            problem += "; a checkpoint in FP8 needs no setting" if inner.endswith(".quantization") else ""
        elif re.match(r"Expected `str.*, got `(int|float|bool)`$", problem):
            problem += "; put the value in quotes"
        path = (where + inner).lstrip(".")
        raise ConfigError(f"{path}: {problem}" if path else problem) from error


def _choices(kind: Any, dotted_path: str) -> str:
    for name in dotted_path.lstrip(".").split("."):
        kind = get_type_hints(kind)[name]
        kind = get_args(kind)[0] if NoneType in get_args(kind) else kind
    return ", ".join(get_args(kind))
