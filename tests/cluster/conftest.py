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
    with Cluster(
        {"model": str(tiny_model), "served_model_name": "tiny", **ANY_PORTS, **post_processors.SETTINGS}
    ) as running:
        yield running
