"""A cluster's status, as `baton status` and `baton scale` print it."""

from collections.abc import Mapping
from typing import Any

from orchestrator.utils.tables import aligned


def status_table(cluster: Mapping[str, Any]) -> str:
    workers = [_cells_of(worker, cluster["draining"]) for worker in cluster["workers"]]
    lines = aligned(
        [list(workers[0]), *([str(cell) for cell in worker.values()] for worker in workers)]
    )
    if cluster["adapters"]:
        lines.append(f"Adapters: {', '.join(cluster['adapters'])}")
    if cluster["draining"]:
        state = (
            "is draining"
            if any(worker["requests"] for worker in cluster["workers"])
            else "has drained"
        )
        lines.append(
            f"The cluster {state}, and refuses new requests. `baton drain --all --undo` ends that."
        )
    return "\n".join(lines)


def shown_state(worker: Mapping[str, Any], is_cluster_draining: bool) -> str:
    """A worker's state as people should read it: none is ready while the whole cluster drains."""
    state: str = worker["state"]
    if is_cluster_draining and state == "ready":
        return "draining" if worker["requests"] else "drained"
    return state


def _cells_of(worker: Mapping[str, Any], is_cluster_draining: bool) -> dict[str, object]:
    blocks = worker["kv_blocks"]
    ranks = worker["ranks"]
    return {
        "WORKER": worker["name"],
        "STATE": shown_state(worker, is_cluster_draining),
        "ROLE": worker["role"],
        "NODE": ",".join(dict.fromkeys(rank["node"] for rank in ranks)),
        "PID": ",".join(str(rank["pid"]) for rank in ranks),
        "REQUESTS": worker["requests"],
        "KV BLOCKS": f"{blocks['in_use']}/{blocks['total']}",
        "CACHED": blocks["cached"],
        "SENT": f"{worker['kv_bytes_sent'] / 1e6:,.1f} MB",
        "RECEIVED": f"{worker['kv_bytes_received'] / 1e6:,.1f} MB",
        "PREFILLED": worker["prefill_tokens"],
        "RESTARTS": worker["restarts"],
        "LAST DEATH": " ".join(worker["last_death"].split()) or "-",
    }
