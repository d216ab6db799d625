"""A random cluster for one run: its layout, its limits and its speeds."""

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
from model_engine.kv_cache.state_policy import StatePolicy
from model_engine.scheduler.scheduler import Scheduler
from model_engine.step_plan import StepPlan
from orchestrator.simulator.hardware import SimulatedEngine

_NEVER_S = 86400.0
_LAYER_GROUPS = ((0,), (1, 2))
_BLOCK_BYTES = 3  # as the host tier counts them
# Each layout is the number of context, generation and mixed workers.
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
    (0, 0, 1),
    (0, 0, 2),
    (0, 0, 3),
    (1, 1, 2),
    (3, 3, 0),
]


def build_random_config(rng: Random, has_deadlines: bool, min_request_tries: int) -> ClusterConfig:
    """Returns a small cluster whose limits are tight enough for a few requests to reach them.

    Without `has_deadlines`, no lease, transfer or idle request times out within a run.
    """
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
        if has_deadlines and rng.random() < chance:
            return rng.uniform(shortest_s, longest_s)
        return _NEVER_S

    return ClusterConfig(
        context_servers=section(Role.CONTEXT),
        generation_servers=section(Role.GENERATION),
        mixed_servers=section(Role.MIXED),
        max_queue_size=rng.choice([3, 8, 4096, 4096]),
        max_queue_tokens=rng.choice([100, 4096, 4096, 4096]),
        max_request_tries=max(min_request_tries, rng.choice([1, 2, 3, 3, 3, 4])),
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
    enable_block_reuse = rng.random() < 0.8
    num_host_blocks = rng.choice([0, 0, 1, 5, 40]) if enable_block_reuse else 0
    max_seq_len = min(pool_tokens - pool_tokens % tokens_per_block, 48)
    return WorkerConfig(
        pipeline_parallel_size=rng.choice([1, 1, 1, 2, 4]),
        max_batch_size=rng.randint(1, 6),
        max_num_tokens=rng.choice([1, 3, 5, 8, 9, 17, 17, 64]),
        max_seq_len=rng.randint(12, 24) if is_short else max_seq_len,
        kv_cache_config=KvCacheConfig(
            tokens_per_block=tokens_per_block,
            max_tokens=pool_tokens,
            enable_block_reuse=enable_block_reuse,
            host_cache_size=num_host_blocks * _BLOCK_BYTES,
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
    """A `SimulatedHardware` with toy models and random delays.

    The delays vary so widely that messages, steps and KV chunks all overtake each other.
    """

    link_timeout_s = 3.0

    def __init__(self, rng: Random, config: ClusterConfig, clock: Callable[[], float]) -> None:
        self.lethal_samples: set[tuple[int, int]] = set()  # shared with every ToyDevice
        self._rng = rng
        self._random = rng.random
        self._clock = clock
        self._workers = {name: worker for name, _, worker in config.workers()}
        self._step_s = {name: rng.choice([0.003, 0.02, 0.06]) for name in self._workers}
        self._message_s = rng.choice([0.001, 0.01, 0.05])
        self._thread_s = rng.choice([0.0005, 0.01])
        self._kv_chunk_s = rng.choice([0.001, 0.01, 0.06])
        self._copy_s = rng.choice([0.001, 0.02, 0.2])
        self._staging_bytes = rng.choice([8, 16, 32, 256])
        self._steps_ahead = rng.randint(0, 1)
        self._overlap_scheduling = self._steps_ahead > 0 and rng.random() < 0.8
        sinks = rng.choice([0, 0, 1, 5])
        wide = SlidingWindow(rng.randint(9, 16), sinks)
        narrow = SlidingWindow(rng.randint(2, 8), sinks)
        self._windows, self._state_group = rng.choice(
            [
                ((None, None), None),
                ((None, None), 1),
                ((None, narrow), None),
                ((wide, narrow), None),
            ]
        )

    def new_engine(self, worker_name: str) -> SimulatedEngine:
        worker = self._workers[worker_name]
        kv = worker.kv_cache_config
        assert kv.max_tokens
        assert kv.tokens_per_block
        assert worker.max_num_tokens
        assert worker.max_seq_len
        num_blocks = kv.max_tokens // kv.tokens_per_block
        num_host_blocks = kv.host_cache_size // _BLOCK_BYTES
        num_stages = worker.pipeline_parallel_size
        window_policies = build_window_policies(
            self._windows, kv.tokens_per_block, worker.max_batch_size, worker.max_num_tokens
        )
        # The second cache group gets so few blocks that it runs out.
        narrow = window_policies[1]
        narrow.max_in_use = narrow.prompt_blocks + narrow.decode_blocks
        pool_sizes = [policy.pool_size(num_blocks) for policy in window_policies]
        if self._state_group is not None:
            window_policies[-1] = StatePolicy(kv.tokens_per_block, worker.max_batch_size)
            pool_sizes[-1] = 2 + num_blocks // 4
        cache = KvCacheManager(
            pool_sizes,
            kv.tokens_per_block,
            enable_block_reuse=kv.enable_block_reuse,
            window_policies=window_policies,
            num_host_blocks=num_host_blocks,
            clock=self._clock,
        )
        scheduler = Scheduler(
            cache,
            worker.max_batch_size,
            worker.max_num_tokens,
            overlap_scheduling=self._overlap_scheduling and num_stages == 1,
            config=worker.scheduler_config,
            num_stages=num_stages,
        )
        kv_format = KvFormat(
            kv.tokens_per_block,
            parts=(KvPart(((0, 1),) * 3),),
            layer_groups=_LAYER_GROUPS,
            head_bytes=(1, 1, 1),
            staging_bytes=self._staging_bytes,
            windows=self._windows,
            state_group=self._state_group,
        )
        device = ToyDevice(
            pool_sizes,
            kv.tokens_per_block,
            windows=self._windows,
            steps_ahead=max(self._steps_ahead, num_stages - 1),
            lethal_samples=self.lethal_samples,
            state_group=self._state_group,
        )
        return SimulatedEngine(scheduler, kv_format, device, worker.max_seq_len)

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

    def kv_chunk_s(self, transfer: Transfer) -> float:
        return self._kv_chunk_s * self._random()

    def copy_s(self, copy: BlockCopy) -> float:
        return self._copy_s * self._random()

    def notice_s(self) -> float:
        return self.message_s() if self._random() < 0.5 else math.inf
