"""Runs one Ray node, as ray.cluster_utils would, once a line on stdin says that it may."""

import json
import sys

address, head, resources = sys.argv[1:]
print("in its namespace", flush=True)

from ray._private.node import Node  # noqa: E402
from ray._private.parameter import RayParams  # noqa: E402

input()
is_head = head.startswith(f"{address}:")
if is_head:
    role = {"gcs_server_port": int(head.partition(":")[2]), "include_dashboard": False}
else:
    role = {"gcs_address": head}
sizes = {"num_cpus": 0, "object_store_memory": 100 << 20, "resources": json.loads(resources)}
node = Node(RayParams(node_ip_address=address, no_monitor=True, **role, **sizes), head=is_head)
print("started", flush=True)
sys.stdin.read()
