"""Fingerprints: short digests that identify a model or an adapter, whatever its served name.

`baton batch` stores them in its output rows. Do not change how they are computed, or users can no
longer resume the outputs that they have stored.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from baton.errors import ConfigError
from orchestrator.hub.model_source import ModelSource, require_no_lfs_pointer
from orchestrator.hub.weight_files import WEIGHT_INDEX

_NUM_DIGITS = 12
_MODEL_FILES = (
    "config*.json", "*_config.json", "modules.json", "[0-9]_*/config.json", "chat_template.*",
    "additional_chat_templates/*", "tokenizer.*", "vocab.*", "merges.txt",
    "special_tokens_map.json", "added_tokens.json", "tiktoken.model",
)  # fmt: skip
_SAMPLE_BYTES = 4096  # read from each tensor
_HEADER_SIZE_BYTES = 8  # a safetensors file begins with the size of its JSON header
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def model_fingerprint(source: ModelSource, other_settings: Sequence[str]) -> str:
    """Digests the checkpoint and the settings that change its output, but not the cluster's layout.

    A Hub model is identified by its commit. A folder is identified by its contents, so it may be
    moved or copied. `other_settings` come from `describe_arithmetic`, and most models have none.
    """
    config = source.config
    workers = [worker for _, _, worker in config.workers()]
    # The three KV cache settings that are read here are the same on all workers.
    kv_cache_config = workers[0].kv_cache_config
    settings = [
        source.chat_template,
        config.tool_call_format,
        config.reasoning_format,
        config.load_format,
        config.quantization,
        sorted({worker.dtype for worker in workers}),
        kv_cache_config.dtype,
        kv_cache_config.max_attention_window,
        kv_cache_config.sink_token_length,
        *other_settings,
    ]
    with source.explain_errors("the files"):
        checkpoint_id = _digest(_read_folder(source)) if source.is_local else source.commit
    return _digest([checkpoint_id.encode(), msgspec.json.encode(settings)])


def adapter_fingerprint(config_file: bytes, weights: bytes) -> str:
    """Digests the two files of a PEFT adapter."""
    return _digest([config_file, weights])


def _read_folder(source: ModelSource) -> Iterator[bytes]:
    """Yields the small files whole, then samples of the weights, which take minutes to read."""
    folder = source.folder
    small_files = {path for pattern in _MODEL_FILES for path in folder.glob(pattern)}
    for path in sorted(small_files):
        yield path.read_bytes()
    if source.config.load_format == "dummy":
        return
    shards = source.read_json(WEIGHT_INDEX, {}).get("weight_map", {}).values()
    weight_files = {folder / name for name in ("model.safetensors", *shards)}
    weight_files.update(folder.glob("[0-9]_*/model.safetensors"))
    for path in sorted(filter(Path.is_file, weight_files)):
        yield from _sample_tensors(path)


def _sample_tensors(path: Path) -> Iterator[bytes]:
    """Yields the middle of every tensor in a safetensors file: a fine-tune may change only one."""
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(_HEADER_SIZE_BYTES), "little")
        try:
            header = json.loads(file.read(min(header_size, _MAX_HEADER_BYTES)))
        except ValueError:
            require_no_lfs_pointer(path)
            raise ConfigError(f"{path.name} is cut off or damaged: download it again") from None
        header.pop("__metadata__", None)
        data_start = _HEADER_SIZE_BYTES + header_size
        for start, end in sorted(entry["data_offsets"] for entry in header.values()):
            size = min(end - start, _SAMPLE_BYTES)
            file.seek(data_start + (start + end - size) // 2)
            yield file.read(size)


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:_NUM_DIGITS]
