"""The orchestrator: the process that takes requests, routes them, and supervises the workers.

`Cluster` is the only public name in this package. Read cluster.py and launch.py for how one starts.
A request goes through frontends/, service/, inputs/, dispatch/ and outputs/.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestrator.cluster import Cluster

__all__ = ["Cluster"]


def __getattr__(name: str) -> Any:
    # `Cluster` is imported on first use. It brings in gRPC and aiohttp, and `baton check` or
    # `baton status` should not wait for those.
    if name != "Cluster":
        raise AttributeError(f"module 'orchestrator' has no attribute {name!r}")
    from orchestrator.cluster import Cluster

    return Cluster
