"""How a rank finds the weights on its own node."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import constants

from baton import ConfigError
from orchestrator.weight_files import HubSnapshot, find_weights
from tests.support.mock_hub import COMMIT, NAME, TOKEN, mock_hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (model := tmp_path / "model").mkdir()
    (model / "model.safetensors.index.json").write_text('{"weight_map": {"a": "model-1.safetensors"}}')
    (model / "model-1.safetensors").write_bytes(b"weights")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    with mock_hub(model) as (url, served):
        yield HubSnapshot(NAME, COMMIT, url, is_offline=False, token=TOKEN), served


def test_a_cache_that_has_them_is_neither_written_to_nor_is_the_hub_asked(hub, tmp_path):
    def state():
        return served.total(), {path: path.lstat().st_mtime_ns for path in (tmp_path / "cache").rglob("*")}

    snapshot, served = hub
    folder = find_weights(tmp_path / "elsewhere", snapshot, "10.0.0.2")
    assert (folder.name, (folder / "model-1.safetensors").read_bytes()) == (COMMIT, b"weights")
    before = state()
    for is_offline in (False, True):
        assert find_weights(tmp_path / "elsewhere", replace(snapshot, is_offline=is_offline), "10.0.0.2") == folder
    assert state() == before
    assert TOKEN not in repr(snapshot)


@pytest.mark.parametrize(("change", "cause"), [({"is_offline": True}, "HF_HUB_OFFLINE"), ({"token": "hf_no"}, "401")])
def test_a_node_that_cannot_get_them_is_named(hub, tmp_path, change, cause):
    with pytest.raises(ConfigError, match=f"the cache on 10.0.0.2 lacks the weights of {NAME} .*{cause}"):
        find_weights(tmp_path / "elsewhere", replace(hub[0], **change), "10.0.0.2")


def test_a_folder_must_be_on_every_node(tmp_path):
    with pytest.raises(ConfigError, match=r"elsewhere is not on the node 10\.0\.0\.2"):
        find_weights(tmp_path / "elsewhere", None, "10.0.0.2")


def test_a_mirror_whose_index_is_ahead_gives_the_commit_that_it_has(hub, tmp_path):
    environment = {"HF_ENDPOINT": hub[0].endpoint, "HF_TOKEN": TOKEN, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    files = ["model.safetensors.index.json", "*.safetensors"]
    program = f"from orchestrator.model_source import download; print(download('model', {NAME!r}, {files}), end='')"
    folder = Path(subprocess.check_output([sys.executable, "-c", program], env=os.environ | environment, text=True))
    assert (folder.name, (folder / "model-1.safetensors").read_bytes()) == (COMMIT, b"weights")
