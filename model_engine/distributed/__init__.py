"""Tensor and pipeline parallelism: each rank's shard, and the collectives between ranks.

Read `sharding.py` first. Starting and driving the ranks is the job of `worker_process/ranks/`.
"""
