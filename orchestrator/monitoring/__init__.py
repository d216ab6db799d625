"""What operators see of a cluster: metrics, stats, traces, the request log and KV events.

Read `recorder.py` first: it turns the dispatcher's events into timelines and metrics. `monitor.py`
serves them to the front ends. Nothing here routes or schedules a request, though autoscaling reads
the estimate in `demand.py`.
"""
