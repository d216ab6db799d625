"""What operators see of a cluster: metrics, stats, traces, logs and KV events. Nothing is decided from these."""
