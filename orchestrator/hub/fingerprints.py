"""Short digests that tell one served model or adapter from another, whatever name it is served under.

`baton batch` stores them in its rows. A change to how they are computed keeps stored outputs from resuming.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from baton.errors import ConfigError
from orchestrator.hub.model_source import ModelSource, require_no_lfs_pointer
from orchestrator.hub.weight_files import WEIGHT_INDEX

_NUM_DIGITS = 12
_MODEL_FILES = (
    "config*.json", "*_config.json", "modules.json", "[0-9]_*/config.json", "chat_template.*",
    "additional_chat_templates/*", "tokenizer.*", "vocab.*", "merges.txt", "special_tokens_map.json",
    "added_tokens.json",
)  # fmt: skip
_SAMPLE_BYTES = 4096  # of each tensor
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def model_fingerprint(source: ModelSource) -> str:
    """Digests the checkpoint and the settings that change its answers, but not the cluster's layout.

    A Hub model is known by its commit. A folder is known by its contents, so it may be moved or copied.
    """
    config = source.config
    workers = [worker for _, _, worker in config.workers()]
    cache = workers[0].kv_cache_config  # these three of its settings are the same on all workers
    settings = [
        source.chat_template,
        config.tool_call_format,
        config.reasoning_format,
        config.load_format,
        config.quantization,
        sorted({worker.dtype for worker in workers}),
        cache.dtype,
        cache.max_attention_window,
        cache.sink_token_length,
    ]
    with source.reading("the files"):
        if Path(source.name).expanduser().is_dir():
            checkpoint = _digest(_folder_contents(source))
        else:
            checkpoint = source.folder.name
    return _digest([checkpoint.encode(), msgspec.json.encode(settings)])


def adapter_fingerprint(config_file: bytes, weights: bytes) -> str:
    return _digest([config_file, weights])


def _folder_contents(source: ModelSource) -> Iterator[bytes]:
    """The small files whole, and samples of the weights, which would take minutes to read whole."""
    folder = source.folder
    for path in sorted({path for pattern in _MODEL_FILES for path in folder.glob(pattern)}):
        yield path.read_bytes()
    if source.config.load_format == "dummy":
        return
    shards = source.read_json(WEIGHT_INDEX, {}).get("weight_map", {}).values()
    paths = {folder / name for name in ("model.safetensors", *shards)} | set(
        folder.glob("[0-9]_*/model.safetensors")
    )
    for path in sorted(filter(Path.is_file, paths)):
        yield from _tensor_samples(path)


def _tensor_samples(path: Path) -> Iterator[bytes]:
    """The middle of every tensor in a safetensors file, since a fine-tune may have changed only one."""
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(min(header_size, _MAX_HEADER_BYTES)))
        except ValueError:
            require_no_lfs_pointer(path)
            raise ConfigError(f"{path.name} is cut off or damaged: download it again") from None
        header.pop("__metadata__", None)
        for start, end in sorted(entry["data_offsets"] for entry in header.values()):
            size = min(end - start, _SAMPLE_BYTES)
            file.seek(8 + header_size + (start + end - size) // 2)
            yield file.read(size)


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:_NUM_DIGITS]
