"""Decides which tests share a process in a parallel run, and tunes the garbage collector."""

import gc
from pathlib import Path

import pytest

CLUSTER_TESTS = Path(__file__).with_name("cluster")
# These start Ray only in child processes, so they have no use for the shared cluster.
OWN_RAY = {"test_ray_job.py", "test_verify.py"}


def pytest_configure():
    """Makes garbage collections rarer, since a full one takes a second with every test imported."""
    gc.set_threshold(100_000)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Keeps each file in one process, and likewise all the tests that share Ray and its cluster."""
    if not config.pluginmanager.hasplugin("xdist"):
        return
    for item in items:
        if item.path.parent == CLUSTER_TESTS and item.path.name not in OWN_RAY:
            group = "cluster"
        else:
            group = f"{item.path.parent.name}-{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))
