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


@dataclass
class Load:
    usages: list = field(default_factory=list)  # of the answers so far
    longest_pause_s: float = 0.0

    def wait_for_answers(self, is_wanted=lambda usage: True, number=2):
        """From now on."""
        first = len(self.usages)
        wait_for(lambda: sum(map(is_wanted, self.usages[first:])) >= number, timeout_s=90)


@contextmanager
def steady_load(client):
    """Every answer must be the one that the request got before."""
    load = Load()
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

    references = [tokens_of(client.generate(request)) for request in STREAMS]
    with ThreadPoolExecutor(len(STREAMS)) as threads:
        running = [threads.submit(repeat, *each) for each in zip(STREAMS, references, strict=True)]
        try:
            yield load
        finally:
            is_over.set()
            for each in running:
                each.result()
