"""One process's part of a worker: a shard of the model, its KV, and its ends of the links. It decides nothing."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property
from typing import NamedTuple

import psutil
import safetensors.torch

from baton.messages import KvPart, LinkName, MemoryUsage, RankProcess
from kv_transfer.link import Link, RouteAddresses, open_routes
from kv_transfer.plan import TransferPlanner
from kv_transfer.transfer_table import Transfer
from kv_transfer.transport import Transport
from model_engine.distributed.communicator import Communicator, ProcessGroup
from model_engine.engine import LoadedModel
from model_engine.kv_cache.copies import BlockCopy
from model_engine.kv_cache.host_tensors import HostTensors
from model_engine.kv_cache.slices import KvSlice
from model_engine.loader.fingerprint import Checksums
from model_engine.pooling_engine import LoadedPoolingModel
from model_engine.step_plan import StepPlan
from worker_process.ranks import network
from worker_process.ranks.follower_runner import FollowerRunner
from worker_process.ranks.inventory import Inventory, take_inventory
from worker_process.ranks.kv_pattern import Pattern, PatternBlocks, WrongHead
from worker_process.ranks.table_deltas import TableDeltas
from worker_process.settings import WorkerSettings

Members = tuple[int, ...]  # the ranks of a group, in its own order


class FreeMemory(NamedTuple):
    """A rank's free memory."""

    node: str
    device: str  # equal for the ranks on a node that share it
    free_bytes: int
    free_host_bytes: int


class Rank:
    """The methods before `step` are start-up's, in the order that it calls them."""

    def __init__(
        self,
        settings: WorkerSettings,
        index: int,
        node: str,
        new_transport: Callable[[], Transport] | None = None,
    ) -> None:
        self._settings = settings
        self._shard = settings.shards[index]
        self._node = node
        self._new_transport = new_transport or (
            lambda: network.transport_for(settings, index, node)
        )
        self._links: dict[LinkName, Link] = {}
        self.is_serving = False

    def open_groups(self) -> dict[Members, bytes]:
        """An address for each group that it is the first member of."""
        self._transport = self._new_transport()
        return {
            each: self._transport.open()
            for each in self._groups()
            if each and each[0] == self._shard.rank
        }

    def load(self, addresses: dict[Members, bytes]) -> tuple[RankProcess, Checksums]:
        def join(members: Members) -> ProcessGroup | None:
            index = self._shard.rank
            return (
                self._transport.join_group(addresses[members], members.index(index), len(members))
                if members
                else None
            )

        engine = self._settings.engine
        if self._shard.rank:  # only the leader draws
            engine = engine.without_drawing_rules()
        tensor_group, previous_stage, next_stage = map(join, self._groups())
        sums_in_order = engine.deterministic or engine.device == "cpu"
        communicator = Communicator(
            self._shard, tensor_group, previous_stage, next_stage, sums_in_order
        )
        communicator.warm_up(self._transport.device)
        self.model = (LoadedPoolingModel if engine.spec.kind == "encoder" else LoadedModel)(
            engine, communicator
        )
        return RankProcess(
            os.getpid(), self._node, network.has_rdma(engine.device)
        ), self.model.checksums

    def room(self) -> FreeMemory:
        return FreeMemory(
            self._node, *self.model.measure_free_memory(), psutil.virtual_memory().available
        )

    def count_blocks(self, shares: tuple[int, ...]) -> int:
        return self.model.count_blocks(shares[self._shard.rank] - self._settings.link_bytes)

    def start(self, num_blocks: int, num_host_blocks: int) -> None:
        self.runner = self.model.build_runner(num_blocks)
        if num_host_blocks:
            self._host = HostTensors(self.runner.kv, num_host_blocks)
        self.is_serving = True

    def step(self, plan: StepPlan, tables: TableDeltas) -> list[Future[None]]:
        """On a follower. The leader's engine drives its own runner."""
        return [self._stepper.submit(plan, tables)]

    def copy(self, copy: BlockCopy) -> None:
        self._host.copy(copy)

    def memory_in_use(self) -> MemoryUsage:
        return self.model.memory_in_use()

    def debug_tensors(self) -> bytes:
        """The tensor ranks of a stage all have the same."""
        return safetensors.torch.save(
            {} if self._shard.tensor_rank else self.model.debug_tensors.kept()
        )

    def open_link(self, planner: TransferPlanner) -> RouteAddresses:
        return open_routes(self._transport, planner, self._shard.rank)

    def connect_link(
        self, link: LinkName, planner: TransferPlanner, addresses: list[bytes]
    ) -> None:
        sends = link.sender == self._settings.name
        timeout_s = self._settings.transfer_timeout_s
        self._links[link] = Link(
            self._transport, planner, addresses, self._shard.rank, sends, self._slice, timeout_s
        )

    def post(self, link: LinkName, transfer: Transfer) -> list[Future[None]]:
        return self._links[link].post_to_routes(transfer)

    def drop(self, link: LinkName, sequence_number: int) -> None:
        if link in self._links:
            self._links[link].drop(sequence_number)

    def close_link(self, link: LinkName) -> None:
        if link in self._links:
            self._links.pop(link).close()

    def take_inventory(self) -> Inventory:
        return take_inventory(self.model.device)

    def write_pattern(self, table: list[int], pattern: Pattern | None) -> None:
        self._pattern_blocks(table).write(pattern)

    def compare_pattern(self, table: list[int], pattern: Pattern) -> list[WrongHead]:
        return self._pattern_blocks(table).compare(pattern)

    @cached_property
    def _stepper(self) -> FollowerRunner:
        return FollowerRunner(self.runner)

    def _groups(self) -> tuple[Members, Members, Members]:
        """The tensor ranks, and the pairs with the previous and the next stage. One that is not needed is empty."""
        shard = self._shard
        index = self._shard.rank
        size = self._shard.tensor_size
        first = index - shard.tensor_rank
        return (
            tuple(range(first, first + size)) if size > 1 else (),
            (index + size, index) if shard.stage else (),
            () if shard.is_last_stage else (index, index - size),
        )

    def _slice(self, part: KvPart, grain: int) -> KvSlice:
        own = self.model.kv_format.parts[self._shard.rank]
        return KvSlice(self.runner.kv, part.relative_to(own), grain, self.model.kernels.slab_order)

    def _pattern_blocks(self, table: list[int]) -> PatternBlocks:
        own = self.model.kv_format.parts[self._shard.rank]
        return PatternBlocks(self.runner.kv, own, self.model.kernels.slab_order, table)
