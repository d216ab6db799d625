"""The adapters that requests can name."""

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

Tuning = LoraWeights | PromptTable

MAX_KEPT = 4096  # of each kind, because a tiny adapter costs more than its bytes
_NAME = re.compile(r"\w[\w.:/@+-]{0,199}", re.ASCII)


class AdapterRegistry:
    """Named ones stay until they are unloaded. Those with a task ID have the room that is left, and the one that was
    used longest ago goes first. Any thread may call it.
    """

    def __init__(self, config: ClusterConfig, spec: ModelSpec) -> None:
        # replaced and never changed, so it can be read without the lock
        self.named: dict[str, Tuning] = {}
        self.fingerprints: dict[str, str] = {}  # of the named ones; replaced likewise
        self._config = config
        self._spec = spec
        self._tasks: dict[tuple[str, int], Tuning] = {}  # by salt and ID
        self._lock = threading.Lock()

    def load(
        self, key: str | int, config_file: bytes, weights: bytes, cache_salt: str = ""
    ) -> Tuning:
        # It needs torch, which a starting cluster imports only once its ports and its model are known to be there.
        from orchestrator.inputs.adapters.peft_files import read_adapter

        with _naming(key):
            if isinstance(key, str):
                self._check_name(key, cache_salt)
            tuning = read_adapter(
                config_file, weights, self._spec, self._config.lora_config.max_lora_rank
            )
            if isinstance(tuning, LoraWeights) and not self._config.max_loras:
                raise InvalidRequestError(
                    "the cluster has no room for LoRA: start it with lora_config.max_loras"
                )
            fingerprint = (
                {key: adapter_fingerprint(config_file, weights)} if isinstance(key, str) else {}
            )
            with self._lock:
                self._keep(key, cache_salt, tuning)
                self.fingerprints = self.fingerprints | fingerprint
        return tuning

    def unload(self, name: str) -> None:
        with self._lock:
            self.find(name, "")
            self.named = {each: tuning for each, tuning in self.named.items() if each != name}
            self.fingerprints = {each: self.fingerprints[each] for each in self.named}

    def find(self, adapter: str | Adapter, cache_salt: str) -> Tuning:
        if isinstance(adapter, str):
            if tuning := self.named.get(adapter):
                return tuning
            raise InvalidRequestError(f"no adapter with the name {adapter[:200]!r} is loaded")
        if adapter.config or adapter.weights:
            return self.load(adapter.task_id, adapter.config, adapter.weights, cache_salt)
        with self._lock:
            if tuning := self._tasks.pop((cache_salt, adapter.task_id), None):
                return self._tasks.setdefault((cache_salt, adapter.task_id), tuning)
        raise InvalidRequestError(
            f"the adapter with the task ID {adapter.task_id} is unknown under this cache_salt, or has been evicted: "
            "send its files again"
        )

    def _check_name(self, name: str, cache_salt: str) -> None:
        if not _NAME.fullmatch(name):
            raise InvalidRequestError(
                "a name has up to 200 ASCII letters, digits and _.:/@+-, and begins with none of .:/@+-"
            )
        if name in self._config.model_names:
            raise InvalidRequestError("that is the model's own name")
        if cache_salt:
            raise InvalidRequestError("cache_salt goes with a task ID; a name is for every caller")

    def _keep(self, key: str | int, cache_salt: str, tuning: Tuning) -> None:
        limit = self._config.lora_config.host_cache_size
        others = {name: each for name, each in self.named.items() if name != key}
        room = limit - _size_of(tuning) - sum(map(_size_of, others.values()))
        if room < 0:
            raise InvalidRequestError(
                f"it has {_size_of(tuning)} bytes, and with the named ones would pass "
                f"lora_config.host_cache_size ({limit})"
            )
        if isinstance(key, int):
            self._tasks.pop((cache_salt, key), None)
        elif len(others) >= MAX_KEPT:
            raise InvalidRequestError(f"a cluster can have {MAX_KEPT} named adapters")
        room -= sum(map(_size_of, self._tasks.values()))
        while room < 0 or len(self._tasks) >= MAX_KEPT:
            room += _size_of(self._tasks.pop(next(iter(self._tasks))))
        if isinstance(key, int):
            self._tasks[cache_salt, key] = tuning
        else:
            self.named = self.named | {key: tuning}


def _size_of(tuning: Tuning) -> int:
    return len(tuning.weights if isinstance(tuning, LoraWeights) else tuning.data)


@contextmanager
def _naming(key: str | int) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        label = repr(key[:200]) if isinstance(key, str) else f"with the task ID {key}"
        raise InvalidRequestError(f"the adapter {label} is refused: {error}") from None
