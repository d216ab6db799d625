"""Tensor and pipeline parallelism: each rank's shard, and the collectives between ranks."""
