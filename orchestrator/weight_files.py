"""Gets a model's weights onto the node of the rank that asks."""

import json
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from baton.errors import ConfigError
from model_engine.models.head_specs import MEDUSA_FILE

WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json", MEDUSA_FILE]


@dataclass(frozen=True)
class HubSnapshot:
    """A revision as the orchestrator resolved it, with its own means of access, which a node's shell may lack."""

    name: str
    commit: str
    endpoint: str
    is_offline: bool
    token: str | None = field(repr=False)


Snapshots = Mapping[Path, HubSnapshot | None]  # by the orchestrator's folder of each model


def find_weights(folder: Path, snapshot: HubSnapshot | None, node: str) -> Path:
    """`folder` is where the orchestrator has the model. Ranks that download together share the Hub cache's locks."""
    if snapshot is None and not folder.is_dir():
        raise ConfigError(f"the model's folder {folder} is not on the node {node}")
    if snapshot is None or _has_weights(folder):
        return folder
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import snapshot_download  # most ranks get by without its time and memory

    def fetch(is_offline: bool) -> Path:
        access = {"endpoint": snapshot.endpoint, "token": snapshot.token, "local_files_only": is_offline}
        files = {"revision": snapshot.commit, "allow_patterns": WEIGHT_FILES, "ignore_patterns": "*/*"}
        return Path(snapshot_download(snapshot.name, **access, **files))  # type: ignore[call-overload]

    with suppress(OSError):  # this writes nothing, so the cache may be read-only
        if _has_weights(cached := fetch(is_offline=True)):
            return cached
    lacks = f"the cache on {node} lacks the weights of {snapshot.name} at {snapshot.commit}"
    if snapshot.is_offline:
        raise ConfigError(f"{lacks}, and HF_HUB_OFFLINE is set")
    print(f"Fetching {snapshot.name} on {node}", file=sys.stderr)
    try:
        return fetch(is_offline=False)
    except Exception as error:  # the Hub's errors, and those of its HTTP library, have no common base
        raise ConfigError(f"{lacks}, and they could not be fetched: {' '.join(str(error).split())[:400]}") from error


def _has_weights(folder: Path) -> bool:
    with suppress(OSError, ValueError, KeyError):
        shards = json.loads((folder / "model.safetensors.index.json").read_bytes())["weight_map"].values()
        return all((folder / shard).exists() for shard in set(shards))
    return any((folder / name).exists() for name in ("model.safetensors", MEDUSA_FILE))
