"""The orchestrator's store of loaded adapters, which requests select by name or by task ID."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from baton.adapter import Adapter, PromptTable
from baton.config import ClusterConfig
from baton.errors import InvalidRequestError
from baton.messages import LoraWeights
from model_engine.config.model_spec import ModelSpec
from orchestrator.hub.fingerprints import adapter_fingerprint

LoadedAdapter = LoraWeights | PromptTable

# This limits the named adapters, and separately those with a task ID, because a tiny adapter costs
# more than its bytes.
MAX_ADAPTERS = 4096
_NAME_PATTERN = re.compile(r"\w[\w.:/@+-]{0,199}", re.ASCII)


class AdapterRegistry:
    """The loaded LoRA and prompt-tuning adapters, within `lora_config.host_cache_size` bytes.

    A named adapter is for every caller, and stays until it is unloaded. An adapter with a task ID
    (TensorRT-LLM's way) belongs to one `cache_salt`, and lives in an LRU cache in the memory that
    the named ones leave. The registry is thread-safe.
    """

    def __init__(self, config: ClusterConfig, spec: ModelSpec) -> None:
        # These two dicts are replaced and never mutated, so they can be read without the lock.
        self.by_name: dict[str, LoadedAdapter] = {}
        self.fingerprints: dict[str, str] = {}  # of the named adapters
        self._config = config
        self._spec = spec
        # The key is (cache_salt, task ID), and the least recently used adapter comes first.
        self._by_task_id: dict[tuple[str, int], LoadedAdapter] = {}
        self._lock = threading.Lock()

    def load(
        self, key: str | int, config_file: bytes, weights: bytes, cache_salt: str = ""
    ) -> LoadedAdapter:
        """Validates an adapter's files and stores it under `key`, which is a name or a task ID.

        It replaces any adapter with the same key.
        """
        # This import is late because it needs torch, which a starting cluster imports only after it
        # has checked its ports and found its model.
        from orchestrator.inputs.adapters.peft_files import read_adapter

        with _name_adapter_in_errors(key):
            if isinstance(key, str):
                self._check_name(key, cache_salt)
            max_lora_rank = self._config.lora_config.max_lora_rank
            adapter = read_adapter(config_file, weights, self._spec, max_lora_rank)
            if isinstance(adapter, LoraWeights) and not self._config.max_loras:
                raise InvalidRequestError(
                    "the cluster has no room for LoRA: start it with lora_config.max_loras"
                )
            new_fingerprints = {}
            if isinstance(key, str):
                new_fingerprints[key] = adapter_fingerprint(config_file, weights)
            with self._lock:
                self._store(key, cache_salt, adapter)
                self.fingerprints = self.fingerprints | new_fingerprints
        return adapter

    def unload(self, name: str) -> None:
        """Removes a named adapter, and refuses a name that is not loaded."""
        with self._lock:
            self._find_named(name)
            self.by_name = {key: adapter for key, adapter in self.by_name.items() if key != name}
            self.fingerprints = {key: self.fingerprints[key] for key in self.by_name}

    def find(self, adapter: str | Adapter, cache_salt: str) -> LoadedAdapter:
        """Resolves a request's `adapter`. One that comes with its files is loaded first."""
        if isinstance(adapter, str):
            return self._find_named(adapter)
        if adapter.config or adapter.weights:
            return self.load(adapter.task_id, adapter.config, adapter.weights, cache_salt)
        key = (cache_salt, adapter.task_id)
        with self._lock:
            if loaded := self._by_task_id.pop(key, None):
                self._by_task_id[key] = loaded  # now the most recently used
                return loaded
        raise InvalidRequestError(
            f"the adapter with the task ID {adapter.task_id} is unknown under this cache_salt, "
            "or has been evicted: send its files again"
        )

    def _find_named(self, name: str) -> LoadedAdapter:
        if adapter := self.by_name.get(name):
            return adapter
        raise InvalidRequestError(f"no adapter with the name {name[:200]!r} is loaded")

    def _check_name(self, name: str, cache_salt: str) -> None:
        if not _NAME_PATTERN.fullmatch(name):
            raise InvalidRequestError(
                "a name has up to 200 ASCII letters, digits and _.:/@+-, "
                "and begins with none of .:/@+-"
            )
        if name in self._config.model_names:
            raise InvalidRequestError("that is the model's own name")
        if cache_salt:
            raise InvalidRequestError("cache_salt goes with a task ID; a name is for every caller")

    def _store(self, key: str | int, cache_salt: str, adapter: LoadedAdapter) -> None:
        """Stores an adapter, evicting those with task IDs until it fits. The lock must be held."""
        max_bytes = self._config.lora_config.host_cache_size
        other_named = [other for name, other in self.by_name.items() if name != key]
        free_bytes = max_bytes - _adapter_bytes(adapter) - sum(map(_adapter_bytes, other_named))
        if free_bytes < 0:
            raise InvalidRequestError(
                f"it has {_adapter_bytes(adapter)} bytes, and with the named ones would pass "
                f"lora_config.host_cache_size ({max_bytes})"
            )
        if isinstance(key, int):
            self._by_task_id.pop((cache_salt, key), None)
        elif len(other_named) >= MAX_ADAPTERS:
            raise InvalidRequestError(f"a cluster can have {MAX_ADAPTERS} named adapters")
        free_bytes -= sum(map(_adapter_bytes, self._by_task_id.values()))
        while free_bytes < 0 or len(self._by_task_id) >= MAX_ADAPTERS:
            oldest_key = next(iter(self._by_task_id))
            free_bytes += _adapter_bytes(self._by_task_id.pop(oldest_key))
        if isinstance(key, int):
            self._by_task_id[cache_salt, key] = adapter
        else:
            self.by_name = self.by_name | {key: adapter}


def _adapter_bytes(adapter: LoadedAdapter) -> int:
    return len(adapter.weights if isinstance(adapter, LoraWeights) else adapter.data)


@contextmanager
def _name_adapter_in_errors(key: str | int) -> Iterator[None]:
    """Puts the adapter's name or task ID in front of any InvalidRequestError from the block."""
    try:
        yield
    except InvalidRequestError as error:
        label = repr(key[:200]) if isinstance(key, str) else f"with the task ID {key}"
        raise InvalidRequestError(f"the adapter {label} is refused: {error}") from None
