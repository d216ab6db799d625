"""Streams that follow one another while a test changes the cluster under them."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

from baton import SamplingConfig
from tests.support.clusters import greedy, tokens_of, wait_for

STREAMS = [
    greedy(
        range(seed, 40 + 9 * seed),
        100,
        sampling=SamplingConfig(temperature=0.9, seed=seed),
        streaming=True,
    )
    for seed in range(4)
]
_EASED_REST_S = 1.0
_START_TIMEOUT_S = 180  # for anything that may need a worker to start


@dataclass
class Load:
    """What `steady_load` has seen so far, and the control of its rate."""

    usages: list = field(default_factory=list)  # one for each finished request
    longest_pause_s: float = 0.0  # between two responses of a stream
    at_full_rate: threading.Event = field(default_factory=threading.Event)

    def wait_for_completions(self, is_wanted=lambda usage: True, count=2):
        """Waits until `count` more requests have finished with a usage that is wanted."""
        first = len(self.usages)
        wait_for(lambda: sum(map(is_wanted, self.usages[first:])) >= count, _START_TIMEOUT_S)

    def ease_off_until(self, condition):
        """Rests between requests until `condition` holds.

        The full rate takes all of a small machine, and so makes a worker's start much slower.
        """
        self.at_full_rate.clear()
        try:
            wait_for(condition, _START_TIMEOUT_S)
        finally:
            self.at_full_rate.set()


@contextmanager
def steady_load(client):
    """Repeats each of STREAMS on its own thread, and asserts that its tokens never change."""
    load = Load()
    load.at_full_rate.set()
    is_over = threading.Event()

    def repeat(request, expected):
        while not is_over.is_set():
            responses = []
            last = time.monotonic()
            for response in client.generate(request):
                load.longest_pause_s = max(load.longest_pause_s, time.monotonic() - last)
                last = time.monotonic()
                responses.append(response)
            assert tokens_of(responses) == expected
            load.usages.append(responses[-1].result.usage)
            load.at_full_rate.wait(_EASED_REST_S)

    references = [tokens_of(client.generate(request)) for request in STREAMS]
    with ThreadPoolExecutor(len(STREAMS)) as threads:
        running = [threads.submit(repeat, *pair) for pair in zip(STREAMS, references, strict=True)]
        try:
            yield load
        finally:
            is_over.set()
            for stream in running:
                stream.result()
