"""A worker as the orchestrator drives it: load, link, size the pool, serve."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from ipaddress import ip_address

import psutil

from baton.config import Role
from baton.errors import ConfigError
from baton.messages import Command, LinkName, Started
from kv_transfer import nccl
from kv_transfer.gloo import GlooTransport
from kv_transfer.link import Link
from kv_transfer.plan import TransferPlanner
from kv_transfer.transport import Transport
from model_engine.engine import EngineSettings, LoadedModel
from model_engine.kv_cache.host_tensors import HostTensors
from worker_process.copier import Copier
from worker_process.core import WorkerCore
from worker_process.link_maker import LinkMaker
from worker_process.loop import Publish, WorkerLoop


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    name: str
    role: Role
    engine: EngineSettings
    max_seq_len: int
    shares_gpu: bool
    staging_bytes: int
    lease_s: float
    transfer_timeout_s: float
    step_timeout_s: float
    times_steps: bool = True


class Worker:
    """The methods before `submit` are start-up's, in the order that it calls them."""

    def __init__(
        self, settings: WorkerSettings, node: str, new_transport: Callable[[], Transport] | None = None
    ) -> None:
        self._settings, self._node = settings, node
        self._new_transport = new_transport or self._transport_for_device
        self._links: dict[LinkName, Link] = {}

    def load(self) -> None:
        self._model = LoadedModel(self._settings.engine)
        layout = self._model.layout
        piece_bytes = max(self._settings.staging_bytes, *layout.block_bytes)
        self._planner = TransferPlanner(layout.tokens_per_block, layout.block_bytes, piece_bytes)
        name, timeout_s = self._settings.name, self._settings.transfer_timeout_s
        self._link_maker = LinkMaker(name, self._new_transport(), piece_bytes, timeout_s)

    def open_link(self) -> bytes:
        return self._link_maker.transport.open()

    def connect_link(self, link: LinkName, address: bytes) -> None:
        self._links[link] = self._link_maker.connect(link, address)

    def free_memory(self) -> tuple[str, int]:
        """The device as node/name, which is equal for the workers that share it, and its free bytes."""
        device, free_bytes = self._model.free_memory()
        return f"{self._node}/{device}", free_bytes

    def free_host_memory(self) -> int:
        return psutil.virtual_memory().available

    def start(self, free_bytes: int) -> Started:
        settings = self._settings
        scheduler, runner = self._model.build_engine(free_bytes)
        timeouts = settings.lease_s, settings.transfer_timeout_s
        core = WorkerCore(settings.name, scheduler, self._planner, time.monotonic, *timeouts, settings.times_steps)
        num_host_blocks = scheduler.cache.pools[0].host.num_slots
        copier = Copier(HostTensors(runner.kv, num_host_blocks).copy) if num_host_blocks else None
        stats = core.stats()
        pool_tokens = scheduler.cache.pools[0].num_free * scheduler.cache.tokens_per_block
        links, self._links = self._links, {}  # so that a link's staging buffer goes when the link does
        self._loop = WorkerLoop(
            core, runner, runner.kv, self._link_maker, links, settings.step_timeout_s, copier, self._model.memory_in_use
        )
        if self._model.guides:
            self._model.guides.on_ready = self._loop.wake
        return Started(
            pid=os.getpid(),
            node=self._node,
            max_seq_len=min(settings.max_seq_len, pool_tokens),
            kv_format=f"{settings.engine.dtype} in blocks of {scheduler.cache.tokens_per_block}",
            memory_share=free_bytes,
            stats=stats,
            num_blocks=scheduler.cache.num_blocks,
            tokens_per_block=scheduler.cache.tokens_per_block,
            reuses_blocks=scheduler.cache.reuses_blocks,
        )

    def submit(self, commands: list[Command]) -> None:
        self._loop.submit(commands)

    def report_to(self, publish: Publish) -> None:
        self._loop.report_to(publish)

    def fail(self, error: Exception) -> None:
        self._loop.fail(error)

    def stop(self) -> None:
        self._loop.stop()

    def _transport_for_device(self) -> Transport:
        if self._model.device.type == "cpu":
            return GlooTransport(self._node)
        if self._settings.shares_gpu:
            nccl.share_gpu_with_peers(self._settings.name)
        if ip_address(self._node).is_loopback:  # a private cluster opens nothing to other machines
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        if reason := nccl.unavailable_reason():
            raise ConfigError(f"device cuda needs NCCL, but {reason}")
        return nccl.NcclTransport(self._model.device)
