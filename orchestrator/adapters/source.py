"""Finds an adapter that the cluster's owner names, on disk or on the Hugging Face Hub."""

from pathlib import Path

from baton.adapter import CONFIG_FILE, WEIGHTS_FILE
from orchestrator.model_source import download


def folder_of(source: str) -> Path:
    local = Path(source).expanduser()
    return local if local.is_dir() else download("adapter", source, [CONFIG_FILE, WEIGHTS_FILE])
