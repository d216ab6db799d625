"""A worker as the orchestrator drives it, through its leader: load, size the pool, serve."""

import time
from collections import ChainMap
from collections.abc import Callable
from concurrent.futures import Future
from socket import socket
from typing import Concatenate, ParamSpec, TypeVar

import safetensors.torch

from baton.errors import UnavailableError
from baton.messages import WorkerCommand, WorkerInfo
from kv_transfer.transport import Transport
from model_engine.kv_cache.host_tensors import count_host_blocks
from model_engine.loader.fingerprint import fingerprint
from worker_process.authenticated_listener import AuthenticatedListener, ListenerAddress
from worker_process.core import WorkerCore
from worker_process.host_copier import HostCopier
from worker_process.link_maker import LinkMaker
from worker_process.link_tester import LinkTester, LinkTesterMethod
from worker_process.loop import Publish, WorkerLoop
from worker_process.ranks.rank import FreeMemory, Rank
from worker_process.ranks.rank_group import RankGroup
from worker_process.ranks.rank_group_runner import RankGroupRunner
from worker_process.ranks.rpc import on_a_thread
from worker_process.settings import WorkerSettings

P = ParamSpec("P")
T = TypeVar("T")


class Worker:
    """The methods before `submit` are start-up's, in the order that it calls them."""

    def __init__(
        self,
        settings: WorkerSettings,
        node: str,
        new_transport: Callable[[], Transport] | None = None,
    ) -> None:
        self._settings = settings
        self._node = node
        self._leader = Rank(settings, 0, node, new_transport)
        self._arrivals: Future[list[socket]] | None = None

    def invite_followers(self) -> ListenerAddress:
        """Only if it has other ranks. Each must then `follow`."""
        doorway = AuthenticatedListener(self._node)
        self._arrivals = on_a_thread(doorway.admit, len(self._settings.shards) - 1)
        return doorway.invitation

    def load(self) -> str:
        """Gives the fingerprint of its weights."""
        try:
            self._rank_group = RankGroup(
                self._leader, self._arrivals.result() if self._arrivals else []
            )
        except TimeoutError:
            raise UnavailableError(f"its other ranks could not reach {self._node}") from None
        addresses = dict(ChainMap(*self._rank_group.call(Rank.open_groups)))
        self._processes, checksums = zip(*self._rank_group.call(Rank.load, addresses), strict=True)
        weights = fingerprint(checksums)
        staging_bytes = self._settings.staging_bytes
        self._kv_format = self._leader.model.kv_format._replace(
            weights_fingerprint=weights, staging_bytes=staging_bytes
        )
        return weights

    def rooms(self) -> list[FreeMemory]:
        return self._rank_group.call(Rank.room)

    def start(self, memory_shares: tuple[int, ...]) -> WorkerInfo:
        """It is told each rank's part of the free memory."""
        settings = self._settings
        team = self._rank_group
        model = self._leader.model
        num_blocks = min(team.call(Rank.count_blocks, memory_shares))
        num_host_blocks = self._count_host_blocks()
        team.call(Rank.start, num_blocks, num_host_blocks)
        scheduler = model.build_scheduler(num_blocks, num_host_blocks)
        timeouts = settings.lease_s, settings.transfer_timeout_s
        core = WorkerCore(settings.name, scheduler, time.monotonic, *timeouts, settings.times_steps)
        stats = core.stats()
        link_maker = LinkMaker(settings.name, team, self._kv_format)
        self._link_tester = LinkTester(link_maker)
        runner = (
            RankGroupRunner(team, settings.num_stages) if self._arrivals else self._leader.runner
        )
        self._loop = WorkerLoop(
            core,
            model.build_leader_runner(runner, self._leader.runner.kv),
            link_maker,
            settings.step_timeout_s,
            HostCopier(lambda copy: team.call(Rank.copy, copy)) if num_host_blocks else None,
            team.memory_in_use,
            self._debug_tensors,
        )
        team.watch(settings.silence_timeout_s, self._loop.fail)
        model.on_progress = self._loop.renew_step
        if model.grammar_manager:
            model.grammar_manager.on_ready = self._loop.wake
        return WorkerInfo(
            ranks=self._processes,
            max_seq_len=min(settings.max_seq_len, num_blocks * scheduler.cache.tokens_per_block),
            kv_format=self._kv_format,
            memory_shares=memory_shares,
            stats=stats,
            num_blocks=num_blocks,
            sliding_window_pools=scheduler.cache.narrower_pools(),
            reuses_blocks=scheduler.cache.reuses_blocks,
            max_batch_size=settings.engine.max_batch_size,
            is_gpu=settings.engine.device != "cpu",
        )

    def examine(self, step: LinkTesterMethod[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Only for `baton verify`."""
        return step(self._link_tester, *args, **kwargs)

    def submit(self, commands: list[WorkerCommand]) -> None:
        self._loop.submit(commands)

    def report_to(self, publish: Publish) -> None:
        self._loop.report_to(publish)

    def fail(self, error: Exception) -> None:
        self._loop.fail(error)

    def stop(self) -> None:
        self._loop.stop()
        self._rank_group.dismiss()

    def _debug_tensors(self) -> bytes:
        return safetensors.torch.save(
            dict(ChainMap(*map(safetensors.torch.load, self._rank_group.call(Rank.debug_tensors))))
        )

    def _count_host_blocks(self) -> int:
        kv = self._kv_format
        token_bytes = sum(
            kv.token_bytes(part, group)
            for part in kv.parts
            for group in range(len(kv.layer_groups))
        )
        return count_host_blocks(
            self._settings.engine.kv_cache.host_cache_size, token_bytes * kv.tokens_per_block
        )


WorkerMethod = Callable[Concatenate[Worker, P], T]
