"""Gets a model's weights onto the node of the rank that asks."""

import json
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from baton.errors import ConfigError
from model_engine.config.head_specs import MEDUSA_FILE
from orchestrator.hub.errors import hide_credentials_in_logs, hub_failure, without_credentials

WEIGHT_INDEX = "model.safetensors.index.json"
WEIGHT_FILES = ["model*.safetensors", WEIGHT_INDEX, MEDUSA_FILE]


@dataclass(frozen=True)
class HubSnapshot:
    """A revision as the orchestrator resolved it. It travels to the nodes unencrypted, so it holds no credentials."""

    name: str
    commit: str
    endpoint: str
    is_offline: bool


Snapshots = Mapping[Path, HubSnapshot | None]  # by the orchestrator's folder of each model


def find_weights(folder: Path, snapshot: HubSnapshot | None, node: str) -> Path:
    """`folder` is where the orchestrator has the model. Ranks that download together share the Hub cache's locks."""
    if snapshot is None and not folder.is_dir():
        raise ConfigError(f"the model's folder {folder} is not on the node {node}")
    if snapshot is None or has_weights(folder):
        return folder
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # most ranks get by without its time and memory
    from huggingface_hub import constants, snapshot_download

    hide_credentials_in_logs()
    # The node's own HF_ENDPOINT may be the same Hub's with a user name and a password.
    endpoint = (
        constants.ENDPOINT
        if without_credentials(constants.ENDPOINT) == snapshot.endpoint
        else snapshot.endpoint
    )

    def fetch(is_offline: bool) -> Path:
        access = {"endpoint": endpoint, "local_files_only": is_offline}
        files = {
            "revision": snapshot.commit,
            "allow_patterns": WEIGHT_FILES,
            "ignore_patterns": "*/*",
        }
        return Path(snapshot_download(snapshot.name, **access, **files))  # type: ignore[call-overload]

    with suppress(OSError):  # this writes nothing, so the cache may be read-only
        if has_weights(cached := fetch(is_offline=True)):
            return cached
    lacks = f"the cache on {node} lacks the weights of {snapshot.name} at {snapshot.commit}"
    if snapshot.is_offline:
        raise ConfigError(f"{lacks}, and HF_HUB_OFFLINE is set")
    print(f"Fetching {snapshot.name} on {node}", file=sys.stderr)
    try:
        return fetch(is_offline=False)
    # the Hub's errors, and those of its HTTP library, have no common base
    except Exception as error:
        cause = hub_failure(
            error, f"the node {node}, before Ray starts there (each node uses its own)"
        )
        raise ConfigError(f"{lacks}, and they could not be fetched: {cause}") from None


def has_weights(folder: Path) -> bool:
    with suppress(OSError, ValueError, KeyError):
        shards = json.loads((folder / WEIGHT_INDEX).read_bytes())["weight_map"].values()
        return all((folder / shard).exists() for shard in set(shards))
    return any((folder / name).exists() for name in ("model.safetensors", MEDUSA_FILE))
