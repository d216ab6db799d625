"""Helpers for tests that talk to a running cluster."""

import time
from contextlib import contextmanager, suppress
from unittest import mock

import psutil

from baton import FinishReason, Request, SamplingConfig
from baton.messages import Cancel, Generate, Reserve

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


def num_requests(client):
    """Returns how many requests the dispatcher has on the workers."""
    return sum(worker["requests"] for worker in workers_of(client).values())


def wait_until_clean(client):
    """Waits until no ready worker has a request or a KV block in use.

    This finds leaks. It does not show that a worker stopped early: a request can run to its end.
    """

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
            with suppress(psutil.NoSuchProcess):  # It was frozen for so long that it was replaced.
                psutil.Process(pid).resume()


@contextmanager
def cancels_must_reach(cluster, name):
    """Checks that a generation worker is sent a Cancel for each request that ends early.

    It covers the requests that start in the `with` block, all of which must end.
    """
    dispatcher = cluster._service._dispatcher
    take_decisions = dispatcher.take_decisions
    running_ids = set()

    def track_requests():
        decisions = take_decisions()
        commands, responses = decisions
        for command in commands.get(name, ()):
            if isinstance(command, Reserve | Generate):
                running_ids.add(command.key.global_id)
            elif isinstance(command, Cancel):
                running_ids.discard(command.key.global_id)
        for response in responses:
            if response.result and response.result.finish_reason is FinishReason.LENGTH:
                running_ids.discard(response.global_id)
        return decisions

    with mock.patch.object(dispatcher, "take_decisions", track_requests):
        yield
        wait_for(lambda: not running_ids)


def tokens_of(responses):
    return [token for response in responses for token in response.result.output_token_ids[0]]


def text_of(responses):
    return "".join(response.result.text for response in responses)


def greedy(prompt, max_tokens=12, **options):
    options = {"sampling": SamplingConfig(temperature=0), "ignore_eos": True} | options
    return Request(input_token_ids=list(prompt), max_tokens=max_tokens, **options)
