"""For tests that talk to a running cluster."""

import time

from baton import Request, SamplingConfig

ANY_PORTS = {"port": 0, "grpc_port": 0, "device": "cpu"}


def wait_for(condition, timeout_s=30.0):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout_s} s"
        time.sleep(0.02)
    return value


def workers_of(client):
    return {worker["name"]: worker for worker in client.status()["workers"]}


def wait_until_clean(client):
    def is_clean():
        alive = [worker for worker in workers_of(client).values() if worker["state"] == "ready"]
        return all(worker["kv_blocks"]["in_use"] == worker["requests"] == 0 for worker in alive)

    wait_for(is_clean, timeout_s=2.0)


def tokens_of(responses):
    return [token for response in responses for token in response.result.output_token_ids[0]]


def text_of(responses):
    return "".join(response.result.text for response in responses)


def greedy(prompt, max_tokens=12, **options):
    options = {"sampling": SamplingConfig(temperature=0), "ignore_eos": True} | options
    return Request(input_token_ids=list(prompt), max_tokens=max_tokens, **options)
