"""A worker's scheduler: continuous batching, admission, chunked prefill and preemption.

Read scheduler.py first. It is all plain code, with no torch, no threads and no clock of its own.
"""
