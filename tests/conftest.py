from pathlib import Path

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """In a parallel run a file stays in one process, and so do all the tests that share Ray and its cluster."""
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            group = (
                "cluster"
                if item.path.parent == Path(__file__).with_name("cluster")
                else f"{item.path.parent.name}-{item.path.stem}"
            )
            item.add_marker(pytest.mark.xdist_group(group))
