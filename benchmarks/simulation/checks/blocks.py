"""No block is owned twice or freed twice, or touched by a step or a link once its request has let it go."""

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
    """Keeps a second count of owners. A block's tenure changes whenever its last owner lets go."""

    def __init__(self, unused: BlockPool, name: str) -> None:
        vars(self).update(vars(unused))
        self.name = name
        self.owners = [0] * unused.num_free
        self.tenures = [0] * unused.num_free

    def take(self) -> int:
        block = super().take()
        require(not self.owners[block], "block {} of {} is owned twice", block, self.name)
        self.owners[block] = 1
        return block

    def share(self, blocks: Sequence[int]) -> None:
        super().share(blocks)
        for block in blocks:
            self.owners[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            require(self.owners[block], "block {} of {} is freed twice", block, self.name)
            self.owners[block] -= 1
            self.tenures[block] += not self.owners[block]
        super().release(blocks)
        require(self.num_free == self.owners.count(0), "{} miscounts its free blocks", self.name)

    def tenures_of(self, blocks: Sequence[int]) -> list[int]:
        return [self.tenures[block] for block in blocks]

    def require_kept(self, blocks: Sequence[int], tenures: list[int], user: str) -> None:
        is_kept = NO_BLOCK not in blocks and self.tenures_of(blocks) == tenures
        is_kept = is_kept and all(map(self.owners.__getitem__, blocks))
        require(
            is_kept, "{} uses the blocks {} of {} after they were freed", user, blocks, self.name
        )

    def require_writable(self, blocks: Sequence[int], user: str) -> None:
        for block in blocks:
            is_private = self.owners[block] == 1 and block not in self.index
            require(
                is_private,
                "{} writes to block {} of {}, which others can read",
                user,
                block,
                self.name,
            )


# blocks read and written, and tenures
_LaunchedTable = tuple[AuditedPool, list[int], list[int], list[int]]


class BlockCheck:
    def __init__(self, hooks: ClusterHooks) -> None:
        self._pools: dict[LinkOwner, list[AuditedPool]] = {}
        self._launched: dict[SimulatedWorker, deque[list[_LaunchedTable]]] = defaultdict(deque)
        self._piece_tenures: dict[Transfer, list[int]] = {}
        self._last_plans: dict[SimulatedWorker, StepPlan] = {}
        self._seeds: dict[int, int] = {}  # by global ID
        hooks.started.add(self._on_started)
        hooks.submitted.add(self._on_submitted)
        hooks.launched.add(self._on_launch)
        hooks.computing.add(self._on_computing)
        hooks.published.add(self._on_news)
        hooks.posted.add(self._on_posted)
        hooks.copying.add(self._on_copying)

    def _on_started(self, worker: SimulatedWorker) -> None:
        pools = worker.engine.scheduler.cache.pools
        pools[:] = self._pools[worker] = [AuditedPool(pool, worker.name) for pool in pools]

    def _on_submitted(self, entry: NewRequest | Request, global_id: int) -> None:
        if isinstance(entry, NewRequest):
            self._seeds[global_id] = entry.tokenized.sampling.seed

    def _tables(
        self, worker: SimulatedWorker, plan: StepPlan
    ) -> list[tuple[AuditedPool, list[int], list[int]]]:
        """For each chunk and group: the pool, the blocks that are read, and those that are written."""
        kv_format = worker.engine.kv_format
        found = []
        for chunk in plan.chunks:
            size = kv_format.tokens_per_block
            end = chunk.start + len(chunk.token_ids)
            for pool, window, table in zip(
                self._pools[worker], kv_format.windows, chunk.block_tables, strict=True
            ):
                hidden = window.hidden_from(chunk.start) if window else ()
                read = (
                    list({table[at // size] for at in range(end) if at not in hidden})
                    if hidden
                    else table
                )
                found.append((pool, read, table[chunk.start // size : (end - 1) // size + 1]))
        return found

    def _on_launch(self, worker: SimulatedWorker, plan: StepPlan) -> None:
        """The tables are copied, as a runner uploads them now and they may grow before the step is computed."""
        tables = self._tables(worker, plan)
        launched = [
            (pool, list(read), written, pool.tenures_of(read)) for pool, read, written in tables
        ]
        self._launched[worker].append(launched)

    def _on_computing(self, worker: SimulatedWorker, plan: StepPlan) -> None:
        self._last_plans[worker] = plan
        for pool, read, written, tenures in self._launched[worker].popleft():
            pool.require_kept(read, tenures, "a step")
            pool.require_writable(written, "a step")

    def _on_news(self, worker: SimulatedWorker, report: WorkerReport) -> None:
        for event in report.events:
            if isinstance(event, Failed):
                self._require_purged(worker, self._seeds[event.key.global_id])

    def _require_purged(self, worker: SimulatedWorker, seed: int) -> None:
        device = worker.engine.device
        assert isinstance(device, ToyDevice)
        chunks = [
            each
            for each in self._last_plans[worker].chunks
            if each.sampling_metadata and each.sampling_metadata.sampling.seed == seed
        ]

        def is_purged(chunk: Chunk) -> bool:
            groups = zip(self._tables(worker, StepPlan([chunk])), device.blocks, strict=True)
            return not any(
                at in pool.index and NOT_FINITE in kv[at]
                for (pool, read, _), kv in groups
                for at in read
            )

        require(
            any(map(is_purged, chunks)),
            "{} keeps a block in its cache that gave non-finite logits",
            worker.name,
        )

    def _on_posted(self, end: SimulatedLinkEnd, transfer: Transfer) -> None:
        self._piece_tenures[transfer] = self._pools[end.worker][transfer.kv_chunk.group].tenures_of(
            transfer.blocks
        )

    def _on_copying(self, end: SimulatedLinkEnd, transfer: Transfer) -> None:
        pool = self._pools[end.worker][transfer.kv_chunk.group]
        pool.require_kept(transfer.blocks, self._piece_tenures.pop(transfer), "a link")
        if not end.sends:
            pool.require_writable(transfer.blocks, "a link")
