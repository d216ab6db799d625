"""Continuous batching: admission, chunked prefill and preemption."""
