"""Measures how long cache-aware routing takes for an 8,000-token prompt among 64 workers.

Every worker's cache is full. It also measures the memory of the orchestrator's prefix index, per
block.
"""

import argparse
import random
import statistics
import time
import tracemalloc
from collections import deque
from collections.abc import Callable
from itertools import chain, product

from baton import Request, load_config
from baton.kv_events import KvEventKind
from baton.messages import (
    BlockHash,
    KvChange,
    KvFormat,
    RequestKey,
    TokenizedRequest,
    WorkerInfo,
    WorkerReport,
    WorkerStats,
)
from benchmarks.tables import print_header, print_row
from orchestrator.dispatch.link_manager import LinkManager
from orchestrator.dispatch.phase_coordinator import PhaseCoordinator
from orchestrator.dispatch.request_state import RequestState
from orchestrator.dispatch.routing.worker_record import WorkerRecord
from orchestrator.dispatch.timeline import Arrival, RequestTimeline
from orchestrator.outputs.factory import build_new_request
from orchestrator.utils.gc_tuning import reduce_gc_pauses

PROMPT_TOKENS = 8000
TOKENS_PER_BLOCK = 16
POOL_BLOCKS = 30_000
PROMPT_BLOCKS = PROMPT_TOKENS // TOKENS_PER_BLOCK
ROUNDS = 6
MAX_IN_FLIGHT = 128
LAYOUTS = {
    "32 + 32": {
        "context_servers": {"num_instances": 32},
        "generation_servers": {"num_instances": 32},
    },
    "64 mixed": {"mixed_servers": {"num_instances": 64}},
}
# Each function gives how many of a prompt's blocks are cached on the worker with that index.
CACHES: dict[str, Callable[[random.Random, int], int]] = {
    "Nowhere": lambda rng, index: 0,
    "A tenth everywhere, and all on two workers": lambda rng, index: (
        PROMPT_BLOCKS // (1 if index % 32 == 7 else 10)
    ),
    "A random part on each worker": lambda rng, index: rng.randrange(PROMPT_BLOCKS),
}


def _send_nothing(worker: WorkerRecord, command: object) -> None:
    pass


class RoutingRig:
    """A PhaseCoordinator with fake workers, which report nothing but their cached blocks."""

    def __init__(self, layout: dict[str, dict[str, int]]) -> None:
        self.rng = random.Random(0)
        config = load_config(layout)
        worker_info = WorkerInfo(max_seq_len=1 << 20, kv_format=KvFormat(TOKENS_PER_BLOCK))
        self.workers = [WorkerRecord(name, role, worker_info) for name, role, _ in config.workers()]
        links = LinkManager(config.max_links, _send_nothing, time.monotonic)
        self._coordinator = PhaseCoordinator(config, links, _send_nothing, time.monotonic)
        self._coordinator.set_workers(self.workers)
        self._req_states: deque[RequestState] = deque()

    def refill(self, worker: WorkerRecord, hashes: list[BlockHash]) -> None:
        """Reports that the worker replaced all its blocks with `hashes` and random others."""
        hashes = hashes + [self.rng.randbytes(16) for _ in range(POOL_BLOCKS - len(hashes))]
        prefix_index = worker.load_estimate.prefix_index
        changes = [
            KvChange(KvEventKind.REMOVED, list(prefix_index.blocks)),
            KvChange(KvEventKind.STORED, hashes),
        ]
        worker.stats = WorkerStats(num_kv_changes=worker.stats.num_kv_changes + len(changes))
        prefix_index.apply_report(WorkerReport([], worker.stats, changes), now=0)

    def time_decisions(
        self, count_cached_blocks: Callable[[random.Random, int], int]
    ) -> list[float]:
        """Returns the microseconds that routing took for each of many new prompts.

        Each round begins with other blocks in every pool.
        """
        times: list[float] = []
        for _ in range(ROUNDS):
            req_states = [self._new_req_state() for _ in range(POOL_BLOCKS // PROMPT_BLOCKS)]
            for index, worker in enumerate(self.workers):
                prefixes = (
                    state.prompt.hashes[TOKENS_PER_BLOCK][: count_cached_blocks(self.rng, index)]
                    for state in req_states
                )
                # The hashes are copied, as they would be if they came from a worker.
                self.refill(
                    worker, [bytes(bytearray(block_hash)) for block_hash in chain(*prefixes)]
                )
            times += map(self._time_start, req_states)
        return times

    def _new_req_state(self) -> RequestState:
        token_ids = self.rng.choices(range(30000), k=PROMPT_TOKENS)
        new = build_new_request(Request(), TokenizedRequest(token_ids, max_tokens=8))
        new.prompt.compute_hashes([TOKENS_PER_BLOCK])
        key = RequestKey(self.rng.getrandbits(48), 0)
        return RequestState.from_new(new, key, owner=None, timeline=RequestTimeline(Arrival(0, 0)))

    def _time_start(self, req_state: RequestState) -> float:
        """Routes one request, and returns the microseconds that it took."""
        began = time.perf_counter()
        self._coordinator.start(req_state)
        seconds = time.perf_counter() - began
        self._req_states.append(req_state)
        if len(self._req_states) > MAX_IN_FLIGHT:
            self._coordinator.withdraw(self._req_states.popleft())
        return 1e6 * seconds


def main() -> None:
    argparse.ArgumentParser(
        prog="python -m benchmarks.reuse.routing", description=__doc__
    ).parse_args()
    print_header("Workers", "The prompt is cached", "Median, µs", "p90, µs", "p99, µs")
    for (name, layout), (cached, count_cached_blocks) in product(LAYOUTS.items(), CACHES.items()):
        with reduce_gc_pauses():
            percentiles = statistics.quantiles(
                RoutingRig(layout).time_decisions(count_cached_blocks), n=100
            )
        print_row(name, cached, *(f"{percentiles[percent - 1]:.0f}" for percent in (50, 90, 99)))
    print_header("Times that a pool has turned over", "Index, bytes a block")
    rig = RoutingRig(LAYOUTS["64 mixed"])
    tracemalloc.start()
    for turnovers in range(1, 101):
        rig.refill(rig.workers[0], [])
        if turnovers in (1, 10, 100):
            print_row(str(turnovers), f"{tracemalloc.get_traced_memory()[0] / POOL_BLOCKS:.0f}")


if __name__ == "__main__":
    main()
