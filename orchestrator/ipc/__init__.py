"""The TCP connection between the orchestrator and each worker, and its msgpack codec."""
