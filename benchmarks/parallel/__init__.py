"""What sharding a worker costs: in memory (memory.py) and KV transfer (transfer.py)."""
