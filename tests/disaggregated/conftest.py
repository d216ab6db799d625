"""The tiny model that these tests share, and a dispatcher that waits for slow links."""

from unittest import mock

import pytest

from tests.support.models import save_tiny_model
from tests.support.pipeline import LONG_TIMEOUT_S


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"), max_position_embeddings=1024)


@pytest.fixture(scope="module", autouse=True)
def requests_wait_for_links():
    """A request would otherwise give up on a link that is slow to connect, and move no KV."""
    with mock.patch("orchestrator.dispatch.link_manager.WORTH_WAITING_S", LONG_TIMEOUT_S):
        yield
