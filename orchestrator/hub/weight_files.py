"""Finds a model's weights on a rank's own node, and downloads them there if they are missing."""

import json
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from baton.errors import ConfigError
from model_engine.checkpoint import MEDUSA_FILE
from orchestrator.hub.errors import describe_hub_error, hide_credentials_in_logs, strip_credentials

WEIGHT_INDEX = "model.safetensors.index.json"
WEIGHT_FILES = ["model*.safetensors", WEIGHT_INDEX, MEDUSA_FILE]


@dataclass(frozen=True)
class HubSnapshot:
    """The commit of a Hub model that the orchestrator resolved, so that all nodes load the same.

    It travels to the nodes unencrypted, so it holds no credentials.
    """

    name: str
    commit: str
    endpoint: str
    is_offline: bool


# Each model's snapshot, by the model's folder on the orchestrator. A local folder has None.
Snapshots = Mapping[Path, HubSnapshot | None]


def find_weights(folder: Path, snapshot: HubSnapshot | None, node: str) -> Path:
    """Returns the folder with the model's weights on this node, downloading them if necessary.

    `folder` is where the orchestrator has the model, and `node` names this node in messages. Ranks
    may call this at the same time, because they share the Hugging Face cache's locks.
    """
    if snapshot is None and not folder.is_dir():
        raise ConfigError(f"the model's folder {folder} is not on the node {node}")
    if snapshot is None or has_weights(folder):
        return folder
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # This import is late because it costs time and memory, and most ranks do not need it.
    from huggingface_hub import constants, snapshot_download

    hide_credentials_in_logs()
    endpoint = snapshot.endpoint
    # The node's own HF_ENDPOINT may name the same Hub, with a user name and a password.
    if strip_credentials(constants.ENDPOINT) == endpoint:
        endpoint = constants.ENDPOINT

    def fetch(is_offline: bool) -> Path:
        node_folder = snapshot_download(
            snapshot.name,
            endpoint=endpoint,
            local_files_only=is_offline,
            revision=snapshot.commit,
            allow_patterns=WEIGHT_FILES,
            ignore_patterns="*/*",
        )
        return Path(node_folder)

    # An offline look-up writes nothing, so the cache may be read-only.
    with suppress(OSError):
        cached_folder = fetch(is_offline=True)
        if has_weights(cached_folder):
            return cached_folder
    problem = f"the cache on {node} lacks the weights of {snapshot.name} at {snapshot.commit}"
    if snapshot.is_offline:
        raise ConfigError(f"{problem}, and HF_HUB_OFFLINE is set")
    print(f"Fetching {snapshot.name} on {node}", file=sys.stderr)
    try:
        return fetch(is_offline=False)
    except Exception as error:  # the Hub's errors and its HTTP library's have no common base
        machine = f"the node {node}, before Ray starts there (each node uses its own)"
        cause = describe_hub_error(error, machine)
        raise ConfigError(f"{problem}, and they could not be fetched: {cause}") from None


def has_weights(folder: Path) -> bool:
    """Whether the folder has every shard that its index lists, or else a single weights file."""
    with suppress(OSError, ValueError, KeyError):
        shards = json.loads((folder / WEIGHT_INDEX).read_bytes())["weight_map"].values()
        return all((folder / shard).exists() for shard in set(shards))
    return any((folder / name).exists() for name in ("model.safetensors", MEDUSA_FILE))
