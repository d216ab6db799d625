"""Ray nodes in network namespaces of their own, which reach each other and nothing else."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support.mock_hub import COMMIT, NAME
from tests.support.models import save_tiny_model
from tests.support.paths import ROOT
from tests.support.processes import spawn

pytestmark = pytest.mark.slow


HEAD, FIRST, SECOND = (f"10.77.0.{number}" for number in (1, 2, 3))


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    """Returns what story.py saw. It fails if a request fails, changes or pauses for 20 s."""
    if not all(map(shutil.which, ["ip", "unshare", "nsenter"])) or subprocess.call(
        ["unshare", "--net", "true"]
    ):
        pytest.skip("network namespaces need root, iproute2 and util-linux")
    folder = tmp_path_factory.mktemp("nodes")
    save_tiny_model(folder / "model")
    command = ["unshare", "--net", sys.executable, "-m", "tests.nodes.story", folder]
    with spawn(command, cwd=ROOT) as process:
        assert process.wait() == 0
    return json.loads((folder / "story.json").read_text())


def test_workers_go_where_their_resources_are_and_kv_crosses_between_the_nodes(story):
    workers = {worker["name"]: worker for worker in story["workers"]}
    assert [rank["node"] for rank in workers["context-0"]["ranks"]] == [HEAD, HEAD]
    assert (workers["generation-0"]["node"], workers["generation-1"]["node"]) == (FIRST, SECOND)
    assert all(workers[f"generation-{index}"]["kv_bytes_received"] for index in (0, 1))
    assert sum("crosses nodes over plain sockets" in line for line in story["log"]) == 1


def test_a_worker_says_that_it_waits_for_its_node(story):
    assert any(
        "generation-1 is waiting for Ray's autoscaler" in line and "1 generation" in line
        for line in story["log"]
    )


def test_the_revision_is_resolved_once_and_each_node_downloads_the_weights_once(story):
    assert [fetch for fetch in story["fetches"] if "main" in fetch[1]] == [
        [HEAD, f"/{NAME}/resolve/main/config.json", 1]
    ]
    weights = f"/{NAME}/resolve/{COMMIT}/model.safetensors"
    assert sorted(fetch for fetch in story["fetches"] if fetch[1] == weights) == [
        [node, weights, 1] for node in (HEAD, FIRST, SECOND)
    ]


def test_a_partition_and_a_killed_node_lose_no_request(story):
    assert story["deaths"]["generation-0"] == "it sent no heartbeat for 8 s"
    assert story["deaths"]["generation-1"]
    assert story["failovers"] >= 2
