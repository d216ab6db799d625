"""Runs a cluster. `Cluster` is the only public name in this package."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestrator.cluster import Cluster

__all__ = ["Cluster"]


def __getattr__(name: str) -> Any:
    # Loaded on first use: it brings in gRPC and aiohttp, and `baton check` or `baton status` should not wait for that.
    if name != "Cluster":
        raise AttributeError(f"module 'orchestrator' has no attribute {name!r}")
    from orchestrator.cluster import Cluster

    return Cluster
