"""How a rank finds the weights on its own node."""

import io
import logging
import os
import pickle
import subprocess
import sys
import traceback
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import constants

from baton import ConfigError, load_config
from orchestrator.hub.model_source import ModelSource
from orchestrator.hub.weight_files import HubSnapshot, find_weights
from tests.support.mock_hub import COMMIT, NAME, PASSWORD, TOKEN, mock_hub, use_hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    model = tmp_path / "model"
    model.mkdir()
    index = '{"weight_map": {"a": "model-1.safetensors"}}'
    (model / "model.safetensors.index.json").write_text(index)
    (model / "config.json").write_text("{}")
    (model / "model-1.safetensors").write_bytes(b"weights")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(os, "environ", os.environ | {"HF_TOKEN": TOKEN})
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    with mock_hub(model) as (url, served):
        yield HubSnapshot(NAME, COMMIT, url, is_offline=False), served


def test_cached_weights_need_no_write_to_the_cache_and_no_call_to_the_hub(hub, tmp_path):
    def state():
        mtimes = {path: path.lstat().st_mtime_ns for path in (tmp_path / "cache").rglob("*")}
        return served.total(), mtimes

    snapshot, served = hub
    folder = find_weights(tmp_path / "elsewhere", snapshot, "10.0.0.2")
    assert (folder.name, (folder / "model-1.safetensors").read_bytes()) == (COMMIT, b"weights")
    before = state()
    for is_offline in (False, True):
        node_snapshot = replace(snapshot, is_offline=is_offline)
        assert find_weights(tmp_path / "elsewhere", node_snapshot, "10.0.0.2") == folder
    assert state() == before


def test_an_offline_node_that_lacks_the_weights_is_named(hub, tmp_path):
    with pytest.raises(
        ConfigError, match=f"the cache on 10.0.0.2 lacks the weights of {NAME} .*HF_HUB_OFFLINE"
    ):
        find_weights(tmp_path / "elsewhere", replace(hub[0], is_offline=True), "10.0.0.2")


def test_the_token_stays_with_the_orchestrator_and_each_node_uses_its_own(
    hub, tmp_path, monkeypatch
):
    use_hub(monkeypatch, hub[0].endpoint)
    snapshot = ModelSource(load_config({"model": NAME})).snapshot()
    assert TOKEN.encode() not in pickle.dumps(snapshot)

    del os.environ["HF_TOKEN"]
    with pytest.raises(ConfigError, match=r"status 401.* set HF_TOKEN .* on the node 10\.0\.0\.2"):
        find_weights(tmp_path / "elsewhere", snapshot, "10.0.0.2")
    (tmp_path / "token").write_text(TOKEN)  # as `hf auth login` saves it
    folder = find_weights(tmp_path / "elsewhere", snapshot, "10.0.0.2")
    assert (folder / "model-1.safetensors").exists()


def test_a_rank_beside_the_orchestrator_needs_no_token(hub, monkeypatch):
    use_hub(monkeypatch, hub[0].endpoint)
    source = ModelSource(load_config({"model": NAME}))
    source.fetch_weights()  # as with a private Ray
    del os.environ["HF_TOKEN"]
    assert find_weights(source.folder, source.snapshot(), "127.0.0.1") == source.folder


def test_a_password_in_the_endpoint_reaches_neither_nodes_nor_errors_nor_logs(
    hub, tmp_path, monkeypatch
):
    with_password = hub[0].endpoint.replace("//", f"//user:{PASSWORD}@")
    use_hub(monkeypatch, with_password)
    snapshot = ModelSource(load_config({"model": NAME})).snapshot()
    assert snapshot == hub[0]

    del os.environ["HF_TOKEN"]  # the node's own HF_ENDPOINT has the password
    folder = find_weights(tmp_path / "elsewhere", snapshot, "10.0.0.2")
    assert (folder / "model-1.safetensors").exists()

    use_hub(monkeypatch, with_password.replace("user:", "stranger:"))
    with pytest.raises(ConfigError, match="status 401") as refusal:
        ModelSource(load_config({"model": "team/other"}))
    assert PASSWORD not in "".join(traceback.format_exception(refusal.value))

    [handler] = logging.getLogger("huggingface_hub").handlers
    monkeypatch.setattr(handler, "stream", io.StringIO())
    logging.getLogger("huggingface_hub.utils._http").warning(
        "timed out while requesting HEAD %s", with_password
    )
    assert handler.stream.getvalue() == f"timed out while requesting HEAD {hub[0].endpoint}\n"


def test_a_folder_must_be_on_every_node(tmp_path):
    with pytest.raises(ConfigError, match=r"elsewhere is not on the node 10\.0\.0\.2"):
        find_weights(tmp_path / "elsewhere", None, "10.0.0.2")


def test_a_mirror_whose_index_is_ahead_gives_the_commit_that_it_has(hub, tmp_path):
    environment = {
        "HF_ENDPOINT": hub[0].endpoint,
        "HF_TOKEN": TOKEN,
        "HF_HOME": str(tmp_path),
        "HF_HUB_OFFLINE": "0",
    }
    files = ["model.safetensors.index.json", "*.safetensors"]
    program = (
        "from orchestrator.hub.model_source import download; "
        f"print(download('model', {NAME!r}, {files}), end='')"
    )
    command = [sys.executable, "-c", program]
    folder = Path(subprocess.check_output(command, env=os.environ | environment, text=True))
    assert (folder.name, (folder / "model-1.safetensors").read_bytes()) == (COMMIT, b"weights")
