"""Helpers for tests that talk to a running cluster."""

import time
from contextlib import contextmanager

import psutil

from baton import Request, SamplingConfig

ANY_PORTS = {"port": 0, "grpc_port": 0, "device": "cpu"}
# This is below every transfer timeout in the tests, which would otherwise free leaked blocks.
_CLEAN_TIMEOUT_S = 15.0


def wait_for(condition, timeout_s=30.0):
    """Polls `condition`, and returns its first true value. The timeout is for hangs."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout_s} s"
        time.sleep(0.02)
    return value


def workers_of(client):
    return {worker["name"]: worker for worker in client.status()["workers"]}


def wait_until_clean(client):
    """Waits until no ready worker has a request or a KV block in use."""

    def is_clean():
        alive = [worker for worker in workers_of(client).values() if worker["state"] == "ready"]
        return all(worker["kv_blocks"]["in_use"] == worker["requests"] == 0 for worker in alive)

    wait_for(is_clean, timeout_s=_CLEAN_TIMEOUT_S)


def freeze(pid):
    """Stops a process, and waits for that: on a busy machine its threads outrun the signal."""
    process = psutil.Process(pid)
    process.suspend()
    wait_for(lambda: process.status() == psutil.STATUS_STOPPED)


@contextmanager
def frozen(client, *names):
    """Stops these workers for a while, so that no request of theirs can end, however fast it is."""
    workers = workers_of(client)
    pids = [workers[name]["pid"] for name in names]
    try:
        for pid in pids:
            freeze(pid)
        yield
    finally:
        for pid in pids:
            psutil.Process(pid).resume()


def tokens_of(responses):
    return [token for response in responses for token in response.result.output_token_ids[0]]


def text_of(responses):
    return "".join(response.result.text for response in responses)


def greedy(prompt, max_tokens=12, **options):
    options = {"sampling": SamplingConfig(temperature=0), "ignore_eos": True} | options
    return Request(input_token_ids=list(prompt), max_tokens=max_tokens, **options)
