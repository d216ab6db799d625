"""Simulated workers that compute nothing, and take as long over it as a profile says."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from random import Random

from baton.config import ClusterConfig
from baton.messages import KvFormat
from kv_transfer.transfer_table import Transfer
from model_engine.kv_cache.copies import BlockCopy
from model_engine.kv_cache.manager import KvCacheManager
from model_engine.scheduler.scheduler import Scheduler
from model_engine.step_plan import Outcome, StepPlan
from orchestrator.cli.plan.profile import Profile, WorkerCosts
from orchestrator.simulator.hardware import SimulatedEngine

_CONNECT_S = 0.05
_MESSAGE_SHARE = 1 / 16  # of a request's overhead, most of which is the front end's


class _EmptyDevice:
    steps_ahead = 0

    def __init__(self) -> None:
        self._plans: deque[StepPlan] = deque()
        self.launch = self._plans.append

    def collect(self) -> list[Outcome]:
        return [0 for chunk in self._plans.popleft().chunks if chunk.draw]

    def gather(self, transfer: Transfer) -> None:
        pass

    def scatter(self, transfer: Transfer, data: None) -> None:
        pass

    def copy(self, copy: BlockCopy) -> None:
        pass


class TimedHardware:
    link_timeout_s = 3600.0

    def __init__(
        self,
        profile: Profile,
        config: ClusterConfig,
        costs: Mapping[str, WorkerCosts],
        clock: Callable[[], float],
    ) -> None:
        """`costs` has each worker's, by name."""
        self._profile = profile
        self._costs = costs
        self._clock = clock
        self._workers = {name: worker for name, _, worker in config.workers()}
        ranks = 1 if profile.device == "cpu" else min(each.devices for each in costs.values())
        self._link_bytes_per_s = ranks * profile.link_bytes_per_s
        self._busy_until = dict.fromkeys(costs, -math.inf)
        self._rng = Random(0)

    def new_engine(self, worker_name: str) -> SimulatedEngine:
        worker = self._workers[worker_name]
        size = self._workers[worker_name].kv_cache_config.tokens_per_block
        num_blocks = self._costs[worker_name].pool_tokens // size
        cache = KvCacheManager(
            num_blocks, size, worker.kv_cache_config.enable_block_reuse, clock=self._clock
        )
        assert worker.max_num_tokens
        scheduler = Scheduler(cache, worker.max_batch_size, worker.max_num_tokens)
        kv_format = KvFormat(size, head_bytes=self._profile.shape.kv_bytes_per_token)
        return SimulatedEngine(scheduler, kv_format, _EmptyDevice(), max_seq_len=num_blocks * size)

    def step_s(self, worker_name: str, plan: StepPlan) -> float:
        costs = self._costs[worker_name]
        rows = draws = reads = pairs = 0
        for chunk in plan.chunks:
            rows += (length := len(chunk.token_ids))
            draws += chunk.draw is not None
            if length == 1:
                reads += chunk.start
            else:
                pairs += length * (chunk.start + length // 2)
        seconds = costs.step_s(rows, draws, reads, pairs) * self._rng.lognormvariate(
            0, costs.jitter
        )
        return seconds if costs.crowding == 1 else self._crowded(worker_name, seconds)

    def piece_s(self, transfer: Transfer) -> float:
        return transfer.piece.num_bytes / self._link_bytes_per_s

    def message_s(self) -> float:
        return _MESSAGE_SHARE * self._profile.request_s

    notice_s = message_s

    def front_end_s(self) -> float:
        """A request's overhead, less its message to a worker and the first token's back."""
        return self._profile.request_s - 2 * self.message_s()

    def connect_s(self) -> float:
        return _CONNECT_S

    load_s = connect_s

    def thread_s(self) -> float:
        return 0.0

    def copy_s(self, copy: BlockCopy) -> float:
        return 0.0

    def _crowded(self, worker_name: str, seconds: float) -> float:
        now = self._clock()
        if others := [
            until > now for name, until in self._busy_until.items() if name != worker_name
        ]:
            seconds *= 1 + (self._costs[worker_name].crowding - 1) * sum(others) / len(others)
        self._busy_until[worker_name] = now + seconds
        return seconds
