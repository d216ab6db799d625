"""A random cluster: its layout, its limits and its speeds."""

import math
from collections.abc import Callable
from random import Random
from typing import get_args

from baton.config import (
    CapacitySchedulerPolicy,
    ChunkingPolicy,
    ClusterConfig,
    ConditionalDisaggConfig,
    DynamicBatchConfig,
    KvCacheConfig,
    Role,
    RouterConfig,
    SchedulerConfig,
    SectionConfig,
    WorkerConfig,
)
from baton.messages import KvFormat, KvPart, SlidingWindow
from benchmarks.simulation.toy_model import ToyDevice
from kv_transfer.transfer_table import Transfer
from model_engine.kv_cache.copies import BlockCopy
from model_engine.kv_cache.manager import KvCacheManager
from model_engine.kv_cache.sliding_window import build_window_policies
from model_engine.scheduler.scheduler import Scheduler
from model_engine.step_plan import StepPlan
from orchestrator.simulator.hardware import SimulatedEngine

_NEVER_S = 86400.0
_LAYER_GROUPS = ((0,), (1, 2))
_BLOCK_BYTES = 3  # as the host tier counts them
# How many context, generation and mixed workers.
_LAYOUTS = [
    (1, 1, 0),
    (1, 1, 0),
    (2, 2, 0),
    (2, 2, 0),
    (2, 1, 0),
    (1, 2, 0),
    (1, 1, 1),
    (1, 0, 1),
    (0, 1, 1),
]
_LAYOUTS += [(0, 0, 1), (0, 0, 2), (0, 0, 3), (1, 1, 2), (3, 3, 0)]


def random_config(rng: Random, has_deadlines: bool, fewest_tries: int) -> ClusterConfig:
    counts = dict(zip(Role, rng.choice(_LAYOUTS), strict=True))
    shared_block_size = rng.choice([2, 4, 4, 8])
    may_differ = rng.random() < 0.3

    def section(role: Role) -> SectionConfig:
        sizes = [
            rng.choice([2, 3, 4, 8]) if may_differ else shared_block_size
            for _ in range(counts[role])
        ]
        router = RouterConfig(
            type=rng.choice(["round_robin", "load_balancing", "kv_cache_aware", "kv_cache_aware"])
        )
        instances = [_random_worker(rng, role, size) for size in sizes]
        return SectionConfig(num_instances=len(instances), instances=instances, router=router)

    def deadline_s(chance: float, shortest_s: float, longest_s: float) -> float:
        return (
            rng.uniform(shortest_s, longest_s)
            if has_deadlines and rng.random() < chance
            else _NEVER_S
        )

    return ClusterConfig(
        context_servers=section(Role.CONTEXT),
        generation_servers=section(Role.GENERATION),
        mixed_servers=section(Role.MIXED),
        max_queue_size=rng.choice([3, 8, 4096, 4096]),
        max_queue_tokens=rng.choice([100, 4096, 4096, 4096]),
        max_request_tries=max(fewest_tries, rng.choice([1, 2, 3, 3, 3, 4])),
        max_idle_seconds=deadline_s(0.2, 0.3, 4),
        lease_seconds=deadline_s(0.5, 0.1, 2),
        transfer_timeout_seconds=deadline_s(0.5, 0.1, 2),
        drain_grace_seconds=rng.choice([0, 0.3, 2]),
        worker_timeout_seconds=2,
        max_links=2,
        conditional_disagg_config=ConditionalDisaggConfig(
            max_local_prefill_length=rng.choice([0, 0, 0, 3, 10])
        ),
    )


def _random_worker(rng: Random, role: Role, tokens_per_block: int) -> WorkerConfig:
    pool_tokens = rng.choice([24, 32, 48, 64, 128])
    is_short = role is Role.CONTEXT and rng.random() < 0.4
    reuses = rng.random() < 0.8
    host_blocks = rng.choice([0, 0, 1, 5, 40]) if reuses else 0
    return WorkerConfig(
        pipeline_parallel_size=rng.choice([1, 1, 1, 2, 4]),
        max_batch_size=rng.randint(1, 6),
        max_num_tokens=rng.choice([1, 3, 5, 8, 9, 17, 17, 64]),
        max_seq_len=rng.randint(12, 24)
        if is_short
        else min(pool_tokens - pool_tokens % tokens_per_block, 48),
        kv_cache_config=KvCacheConfig(
            tokens_per_block=tokens_per_block,
            max_tokens=pool_tokens,
            enable_block_reuse=reuses,
            host_cache_size=host_blocks * _BLOCK_BYTES,
        ),
        scheduler_config=SchedulerConfig(
            capacity_scheduler_policy=rng.choice(
                ["MAX_UTILIZATION", *get_args(CapacitySchedulerPolicy)]
            ),
            context_chunking_policy=rng.choice(get_args(ChunkingPolicy)),
            dynamic_batch_config=DynamicBatchConfig(
                enable_batch_size_tuning=rng.random() < 0.2,
                enable_max_num_tokens_tuning=rng.random() < 0.2,
                dynamic_batch_moving_average_window=3,
            ),
        ),
    )


class ToyHardware:
    """Delays vary so widely that messages, steps and pieces all overtake each other."""

    link_timeout_s = 3.0

    def __init__(self, rng: Random, config: ClusterConfig, clock: Callable[[], float]) -> None:
        self.lethal_draws: set[tuple[int, int]] = set()
        self._rng = rng
        self._random = rng.random
        self._clock = clock
        self._workers = {name: worker for name, _, worker in config.workers()}
        self._step_s = {name: rng.choice([0.003, 0.02, 0.06]) for name in self._workers}
        self._message_s = rng.choice([0.001, 0.01, 0.05])
        self._thread_s = rng.choice([0.0005, 0.01])
        self._piece_s = rng.choice([0.001, 0.01, 0.06])
        self._copy_s = rng.choice([0.001, 0.02, 0.2])
        self._piece_bytes = rng.choice([8, 16, 32, 256])
        self._steps_ahead = rng.randint(0, 1)
        self._overlap_scheduling = self._steps_ahead > 0 and rng.random() < 0.8
        sinks = rng.choice([0, 0, 1, 5])
        wide = SlidingWindow(rng.randint(9, 16), sinks)
        narrow = SlidingWindow(rng.randint(2, 8), sinks)
        self._windows = rng.choice([(None, None), (None, None), (None, narrow), (wide, narrow)])

    def new_engine(self, worker_name: str) -> SimulatedEngine:
        worker = self._workers[worker_name]
        kv = worker.kv_cache_config
        policy = worker.scheduler_config
        assert kv.max_tokens
        assert worker.max_num_tokens
        assert worker.max_seq_len
        num_blocks = kv.max_tokens // kv.tokens_per_block
        host_blocks = kv.host_cache_size // _BLOCK_BYTES
        limits = (worker.max_batch_size, worker.max_num_tokens)
        num_stages = worker.pipeline_parallel_size
        window_policies = build_window_policies(self._windows, kv.tokens_per_block, *limits)
        window_policies[1].max_in_use = (
            window_policies[1].prompt_blocks + window_policies[1].decode_blocks
        )  # so that it runs out
        cache = KvCacheManager(
            num_blocks,
            kv.tokens_per_block,
            kv.enable_block_reuse,
            window_policies,
            host_blocks,
            clock=self._clock,
        )
        return SimulatedEngine(
            scheduler=Scheduler(
                cache,
                *limits,
                self._overlap_scheduling and num_stages == 1,
                policy,
                num_stages=num_stages,
            ),
            kv_format=KvFormat(
                kv.tokens_per_block,
                (KvPart(0, 3, 0, 1),),
                _LAYER_GROUPS,
                1,
                self._piece_bytes,
                windows=self._windows,
            ),
            device=ToyDevice(
                num_blocks,
                kv.tokens_per_block,
                self._windows,
                max(self._steps_ahead, num_stages - 1),
                self.lethal_draws,
            ),
            max_seq_len=worker.max_seq_len,
        )

    def load_s(self) -> float:
        return self._rng.choice([0.01, 0.2, 1.5]) * self._random()

    def step_s(self, worker_name: str, plan: StepPlan) -> float:
        return self._step_s[worker_name] * self._random()

    def message_s(self) -> float:
        return self._message_s * self._random() ** 2

    def thread_s(self) -> float:
        return self._thread_s * self._random() ** 2

    def connect_s(self) -> float:
        return 0.3 * self._random() ** 3

    def piece_s(self, transfer: Transfer) -> float:
        return self._piece_s * self._random()

    def copy_s(self, copy: BlockCopy) -> float:
        return self._copy_s * self._random()

    def notice_s(self) -> float:
        return self.message_s() if self._random() < 0.5 else math.inf
