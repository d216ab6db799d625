"""The model and the cluster that these tests share. Their other clusters share its Ray."""

import openai
import pytest

from orchestrator import Cluster
from tests.support import post_processors
from tests.support.clusters import ANY_PORTS
from tests.support.models import save_tiny_model


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def cluster(tiny_model):
    """1 context + 1 generation worker on Ray, shared by every test that leaves it whole."""
    settings = {
        "model": str(tiny_model),
        "served_model_name": "tiny",
        "lora_config": {"max_loras": 2},
        # Neither can run out in a test: a worker may be frozen, and a leaked hold stays in sight.
        "worker_timeout_seconds": 600,
        "lease_seconds": 600,
    }
    with Cluster(settings | ANY_PORTS | post_processors.SETTINGS) as running:
        yield running


@pytest.fixture(scope="module")
def api(cluster):
    with openai.OpenAI(base_url=f"{cluster.http_url}/v1", api_key="unused", max_retries=0) as api:
        yield api


@pytest.fixture(scope="module")
def client(cluster):
    with cluster.client() as client:
        yield client
