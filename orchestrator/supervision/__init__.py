"""All use of Ray: starting workers, replacing those that die, and scaling the cluster.

Read supervisor.py first, which says what happens when a worker dies, and then ray_worker.py.
placement.py decides what a worker asks of Ray. scaler.py adds workers, removes them and changes
their roles, for `baton scale` or for autoscaler.py.
"""
