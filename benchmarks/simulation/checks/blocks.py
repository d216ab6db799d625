"""Checks every use of a KV block.

No block is owned twice or freed twice, used by a step or a link after its request has released it,
or written while others can read it.
"""

from collections import defaultdict, deque
from collections.abc import Sequence

from baton.messages import Failed, WorkerReport
from baton.request import Request
from benchmarks.simulation.checks.violation import require
from benchmarks.simulation.toy_model import NOT_FINITE, ToyDevice
from kv_transfer.transfer_table import Transfer
from model_engine.kv_cache.block_pool import BlockPool
from model_engine.kv_cache.sliding_window import NO_BLOCK
from model_engine.step_plan import Chunk, StepPlan
from orchestrator.dispatch.request_state import NewRequest
from orchestrator.simulator.cluster import ClusterHooks
from orchestrator.simulator.links import LinkOwner, SimulatedLinkEnd
from orchestrator.simulator.worker import SimulatedWorker


class AuditedPool(BlockPool):
    """A BlockPool that keeps a second count of each block's owners.

    A block's *version* goes up whenever its last owner releases it. That exposes a use after
    free, even if the block has been taken again since.
    """

    def __init__(self, unused: BlockPool, name: str) -> None:
        """Takes over the state of a pool that has not been used yet."""
        vars(self).update(vars(unused))
        self.name = name
        self.ref_counts = [0] * unused.num_free
        self.versions = [0] * unused.num_free

    def take(self) -> int:
        block = super().take()
        require(not self.ref_counts[block], "block {} of {} is owned twice", block, self.name)
        self.ref_counts[block] = 1
        return block

    def share(self, blocks: Sequence[int]) -> None:
        super().share(blocks)
        for block in blocks:
            self.ref_counts[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            require(self.ref_counts[block], "block {} of {} is freed twice", block, self.name)
            self.ref_counts[block] -= 1
            self.versions[block] += not self.ref_counts[block]
        super().release(blocks)
        require(
            self.num_free == self.ref_counts.count(0), "{} miscounts its free blocks", self.name
        )

    def get_versions(self, blocks: Sequence[int]) -> list[int]:
        return [self.versions[block] for block in blocks]

    def require_kept(self, blocks: Sequence[int], versions: list[int], user: str) -> None:
        """Requires that the blocks are owned, and not freed since they had these versions."""
        is_kept = NO_BLOCK not in blocks and self.get_versions(blocks) == versions
        is_kept = is_kept and all(map(self.ref_counts.__getitem__, blocks))
        require(
            is_kept, "{} uses the blocks {} of {} after they were freed", user, blocks, self.name
        )

    def require_writable(self, blocks: Sequence[int], user: str) -> None:
        """Requires that each block has one owner, and is not in the prefix cache."""
        for block in blocks:
            is_private = self.ref_counts[block] == 1 and block not in self.index
            require(
                is_private,
                "{} writes to block {} of {}, which others can read",
                user,
                block,
                self.name,
            )


# This is a chunk's use of one pool: the blocks that it reads, those that it writes, and the
# versions of those that it reads, all as they were at launch.
_LaunchedTable = tuple[AuditedPool, list[int], list[int], list[int]]


class BlockCheck:
    """A check that gives each worker audited pools, and audits its steps and KV transfers."""

    def __init__(self, hooks: ClusterHooks) -> None:
        self._pools: dict[LinkOwner, list[AuditedPool]] = {}
        self._launched: dict[SimulatedWorker, deque[list[_LaunchedTable]]] = defaultdict(deque)
        self._transfer_versions: dict[Transfer, list[int]] = {}
        self._last_plans: dict[SimulatedWorker, StepPlan] = {}
        self._seeds: dict[int, int] = {}  # by global ID
        hooks.started.add(self._on_started)
        hooks.submitted.add(self._on_submitted)
        hooks.launched.add(self._on_launch)
        hooks.computing.add(self._on_computing)
        hooks.published.add(self._on_published)
        hooks.posted.add(self._on_posted)
        hooks.copying.add(self._on_copying)

    def _on_started(self, worker: SimulatedWorker) -> None:
        pools = worker.engine.scheduler.cache.pools
        self._pools[worker] = [AuditedPool(pool, worker.name) for pool in pools]
        pools[:] = self._pools[worker]

    def _on_submitted(self, entry: NewRequest | Request, global_id: int) -> None:
        if isinstance(entry, NewRequest):
            self._seeds[global_id] = entry.tokenized.sampling.seed

    def _find_blocks_used(
        self, worker: SimulatedWorker, plan: StepPlan
    ) -> list[tuple[AuditedPool, list[int], list[int]]]:
        """Returns the pool, blocks read and blocks written, for each chunk and cache group."""
        kv_format = worker.engine.kv_format
        found = []
        for chunk in plan.chunks:
            size = kv_format.tokens_per_block
            end = chunk.start + len(chunk.token_ids)
            for group, (pool, table) in enumerate(
                zip(self._pools[worker], chunk.block_tables, strict=True)
            ):
                window = kv_format.windows[group]
                hidden = window.hidden_from(chunk.start) if window else ()
                read = table
                if hidden:
                    visible = (position for position in range(end) if position not in hidden)
                    read = list({table[position // size] for position in visible})
                if group == kv_format.state_group:
                    read = table[max(chunk.start - 1, 0) // size : (end - 1) // size + 1]
                written = table[chunk.start // size : (end - 1) // size + 1]
                found.append((pool, read, written))
        return found

    def _on_launch(self, worker: SimulatedWorker, plan: StepPlan) -> None:
        """Records the blocks that a step will use.

        The tables are copied, because a runner uploads them now, and they may grow before the step
        is computed.
        """
        tables = self._find_blocks_used(worker, plan)
        launched = [
            (pool, list(read), written, pool.get_versions(read)) for pool, read, written in tables
        ]
        self._launched[worker].append(launched)

    def _on_computing(self, worker: SimulatedWorker, plan: StepPlan) -> None:
        self._last_plans[worker] = plan
        for pool, read, written, versions in self._launched[worker].popleft():
            pool.require_kept(read, versions, "a step")
            pool.require_writable(written, "a step")

    def _on_published(self, worker: SimulatedWorker, report: WorkerReport) -> None:
        for event in report.events:
            if isinstance(event, Failed):
                self._require_purged(worker, self._seeds[event.key.global_id])

    def _require_purged(self, worker: SimulatedWorker, seed: int) -> None:
        """Requires that the non-finite blocks of a failed request have left the prefix cache."""
        device = worker.engine.device
        assert isinstance(device, ToyDevice)
        chunks = [
            chunk
            for chunk in self._last_plans[worker].chunks
            if chunk.sampling_metadata and chunk.sampling_metadata.sampling.seed == seed
        ]

        def is_purged(chunk: Chunk) -> bool:
            groups = zip(
                self._find_blocks_used(worker, StepPlan([chunk])), device.blocks, strict=True
            )
            return not any(
                block in pool.index and NOT_FINITE in kv[block]
                for (pool, read, _), kv in groups
                for block in read
            )

        require(
            any(map(is_purged, chunks)),
            "{} keeps a block in its cache that gave non-finite logits",
            worker.name,
        )

    def _on_posted(self, end: SimulatedLinkEnd, transfer: Transfer) -> None:
        pool = self._pools[end.worker][transfer.kv_chunk.group]
        self._transfer_versions[transfer] = pool.get_versions(transfer.blocks)

    def _on_copying(self, end: SimulatedLinkEnd, transfer: Transfer) -> None:
        pool = self._pools[end.worker][transfer.kv_chunk.group]
        pool.require_kept(transfer.blocks, self._transfer_versions.pop(transfer), "a link")
        if not end.is_sender:
            pool.require_writable(transfer.blocks, "a link")
