"""One Ray node at a given address, started as ray.cluster_utils does it. It waits for a line on stdin first."""

import json
import sys

address, head, resources = sys.argv[1:]
print("in its namespace", flush=True)

from ray._private.node import Node  # noqa: E402
from ray._private.parameter import RayParams  # noqa: E402

input()
is_head = head.startswith(f"{address}:")
place = (
    {"gcs_server_port": int(head.partition(":")[2]), "include_dashboard": False}
    if is_head
    else {"gcs_address": head}
)
sizes = {"num_cpus": 0, "object_store_memory": 100 << 20, "resources": json.loads(resources)}
node = Node(RayParams(node_ip_address=address, no_monitor=True, **place, **sizes), head=is_head)
print("started", flush=True)
sys.stdin.read()
