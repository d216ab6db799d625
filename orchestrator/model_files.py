"""Finds a model, on disk or on the Hugging Face Hub, and reads what the orchestrator needs of it."""

import json
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoTokenizer

from baton.config import ClusterConfig
from baton.errors import ConfigError
from baton.request import SamplingConfig
from model_engine.models.spec import require_supported, spec_from_config
from orchestrator.requests.intake import checked_settings
from orchestrator.requests.tokenizer import PromptTokenizer

log = logging.getLogger("baton")

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_WEIGHT_FILES = ["model*.safetensors"]
_TOKENIZER_FILES = ["tokenizer.json", "tokenizer.model", "vocab.json"]
_SAMPLING_KEYS = ["temperature", "top_k", "top_p", "min_p", "repetition_penalty"]


class ModelFiles:
    """Making it fetches the small files alone, so that a model is refused before its weights are downloaded."""

    def __init__(self, config: ClusterConfig) -> None:
        self._name = config.model
        self._is_local = Path(config.model).expanduser().is_dir()
        if self._is_local and config.revision:
            raise ConfigError(f"revision is for Hub models, and {config.model} is a folder")
        local = Path(config.model).expanduser().resolve()
        self.folder = local if self._is_local else self._download(_SMALL_FILES, config.revision)
        with self._reading("config.json"):
            require_supported(json.loads((self.folder / "config.json").read_bytes()))
            model_config = AutoConfig.from_pretrained(self.folder)
            self.spec = spec_from_config(model_config)
        with self._reading("generation_config.json"):
            path = self.folder / "generation_config.json"
            generation = json.loads(path.read_bytes()) if path.exists() else {}
            self.sampling_defaults = _sampling_defaults(generation)
            ends = generation.get("eos_token_id")
            ends = model_config.eos_token_id if ends is None else ends
            ends = msgspec.convert([ends] if isinstance(ends, int) else ends or [], list[int])
            self.end_ids = [end for end in ends if 0 <= end < self.spec.vocab_size]
        self.tokenizer = self._load_tokenizer(config.chat_template)

    def fetch_weights(self) -> None:
        if not self._is_local:
            self._download(_WEIGHT_FILES, revision=self.folder.name)  # a snapshot's folder is named after its commit

    def _download(self, patterns: list[str], revision: str | None) -> Path:
        # On a thread that an interrupt leaves behind: the Hub's library would finish the file first.
        pool = ThreadPoolExecutor(1, thread_name_prefix="download")
        options: dict[str, Any] = {"revision": revision, "allow_patterns": patterns, "ignore_patterns": "*/*"}
        try:
            return Path(pool.submit(lambda: str(snapshot_download(self._name, **options))).result())
        except Exception as error:  # the Hub's errors, and those of its HTTP library, have no common base
            cause = " ".join(str(error).split())[:400]
            raise ConfigError(f"the model {self._name!r} is no folder, and the Hub did not give it: {cause}") from error
        finally:
            pool.shutdown(wait=False)

    def _load_tokenizer(self, chat_template: str | None) -> PromptTokenizer | None:
        if not any((self.folder / name).exists() for name in _TOKENIZER_FILES):
            log.warning("%s has no tokenizer, so it takes and gives token IDs only", self._name)
            return None
        if chat_template and "{" not in chat_template:
            with self._reading("chat_template"):
                chat_template = Path(chat_template).expanduser().read_text("utf-8-sig")
        with self._reading("the tokenizer"):
            return PromptTokenizer(AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False), chat_template)

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            raise ConfigError(f"{self._name}: {error}") from error
        except Exception as error:  # transformers has no error type of its own for a bad file
            raise ConfigError(f"cannot read {what} for {self._name}: {error}") from error


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    given = {key: generation.get(key) for key in _SAMPLING_KEYS}
    if generation.get("do_sample") is False:
        given["temperature"] = 0
    if given["top_k"] == -1:  # as vLLM writes "off"
        given["top_k"] = 0
    settings = checked_settings(msgspec.convert(given, SamplingConfig, strict=False))
    return {key: value for key, value in settings.items() if key in given}
