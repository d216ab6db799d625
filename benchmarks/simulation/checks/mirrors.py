"""Once all is quiet, the orchestrator knows exactly which blocks each worker has, and expects no more."""

from benchmarks.simulation.checks.violation import require
from orchestrator.simulator.cluster import SimulatedCluster


def require_true_mirrors(cluster: SimulatedCluster) -> None:
    for name, worker in cluster.workers.items():
        load_estimate = cluster.dispatcher.workers[name].load_estimate
        known = {
            each: (change.on_host, change.priority)
            for change in load_estimate.prefix_index.snapshot()
            for each in change.hashes
        }
        cache = worker.engine.scheduler.cache
        for pool in cache.pools:
            true = {
                entry.hash: (entry.on_host, entry.priority) for entry in pool.index.by_hash.values()
            }
            is_mirrored = pool is cache.pools[0] or not cache.has_windows
            require(
                known == true or not is_mirrored,
                "the orchestrator is wrong about the blocks of {}",
                name,
            )
            num_cached = pool.counts().cached + pool.host.counts().cached
            require(len(true) == num_cached, "{} can hit blocks that it cannot evict", name)
        require(not load_estimate.queued_tokens, "{} is still expected to compute something", name)
