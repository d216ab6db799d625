"""A cluster's status as a table, which `baton status` and `baton scale` print."""

from collections.abc import Mapping
from typing import Any

from orchestrator.utils.tables import align_columns


def format_status_table(cluster: Mapping[str, Any]) -> str:
    """Formats the body of `GET /v1/cluster`: a row for each worker, then adapters and draining."""
    workers = cluster["workers"]
    rows = [_format_row(worker, cluster["draining"]) for worker in workers]
    header = list(rows[0])
    lines = align_columns([header, *(list(row.values()) for row in rows)])
    if cluster["adapters"]:
        lines.append(f"Adapters: {', '.join(cluster['adapters'])}")
    if cluster["draining"]:
        state = "is draining" if any(worker["requests"] for worker in workers) else "has drained"
        lines.append(
            f"The cluster {state}, and refuses new requests. `baton drain --all --undo` ends that."
        )
    return "\n".join(lines)


def display_state(worker: Mapping[str, Any], is_cluster_draining: bool) -> str:
    """Returns the state to show for a worker. No worker is "ready" in a draining cluster."""
    state: str = worker["state"]
    if is_cluster_draining and state == "ready":
        return "draining" if worker["requests"] else "drained"
    return state


def _format_row(worker: Mapping[str, Any], is_cluster_draining: bool) -> dict[str, str]:
    """Returns a worker's cells, by their columns' headings."""
    blocks = worker["kv_blocks"]
    ranks = worker["ranks"]
    return {
        "WORKER": worker["name"],
        "STATE": display_state(worker, is_cluster_draining),
        "ROLE": str(worker["role"]),
        "NODE": ",".join(dict.fromkeys(rank["node"] for rank in ranks)),
        "PID": ",".join(str(rank["pid"]) for rank in ranks),
        "REQUESTS": str(worker["requests"]),
        "KV BLOCKS": f"{blocks['in_use']}/{blocks['total']}",
        "CACHED": str(blocks["cached"]),
        "SENT": f"{worker['kv_bytes_sent'] / 1e6:,.1f} MB",
        "RECEIVED": f"{worker['kv_bytes_received'] / 1e6:,.1f} MB",
        "PREFILLED": str(worker["prefill_tokens"]),
        "RESTARTS": str(worker["restarts"]),
        "LAST DEATH": " ".join(worker["last_death"].split()) or "-",
    }
