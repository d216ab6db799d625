"""Short digests that tell one served model or adapter from another, whatever name it is served under.

`baton batch` stores them in its rows. A change to how they are computed keeps stored outputs from resuming.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from orchestrator.model_source import ModelSource

_NUM_DIGITS = 12
_MODEL_FILES = ("config*.json", "*_config.json", "tokenizer.*", "chat_template.*", "[0-9]_*/config.json")
_NUM_SAMPLES = 256  # of all the weight files together
_SAMPLE_BYTES = 4096
_GOLDEN_RATIO = 0.6180339887  # its multiples spread evenly, and do not fall on the same tensor of every layer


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
            checkpoint = _digest(_folder_contents(source.folder))
        else:
            checkpoint = source.folder.name
    return _digest([checkpoint.encode(), msgspec.json.encode(settings)])


def adapter_fingerprint(config_file: bytes, weights: bytes) -> str:
    return _digest([config_file, weights])


def _folder_contents(folder: Path) -> Iterator[bytes]:
    """The small files whole, and samples of the weights, which would take minutes to read whole."""
    for path in sorted({path for pattern in _MODEL_FILES for path in folder.glob(pattern)}):
        yield path.read_bytes()
    weight_files = sorted(folder.glob("model*.safetensors"))
    for path in weight_files:
        size = path.stat().st_size
        with path.open("rb") as file:
            for index in range(math.ceil(_NUM_SAMPLES / len(weight_files))):
                file.seek(int(size * ((index + 1) * _GOLDEN_RATIO % 1)))
                yield file.read(_SAMPLE_BYTES)


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:_NUM_DIGITS]
