"""Checks the router's view of each worker's prefix cache, once the cluster is quiet."""

from benchmarks.simulation.checks.violation import require
from orchestrator.simulator.cluster import SimulatedCluster


def require_true_prefix_indexes(cluster: SimulatedCluster) -> None:
    """Requires the orchestrator to know exactly which blocks each worker has cached.

    It must also expect no worker to compute any more.
    """
    for name, worker in cluster.workers.items():
        load_estimate = cluster.dispatcher.workers[name].load_estimate
        known = {
            block_hash: (change.on_host, change.priority)
            for change in load_estimate.prefix_index.snapshot()
            for block_hash in change.hashes
        }
        cache = worker.engine.scheduler.cache
        for pool in cache.pools:
            actual = {
                cached.hash: (cached.on_host, cached.priority)
                for cached in pool.index.by_hash.values()
            }
            is_reported = pool is cache.pools[0] or not cache.has_windows
            require(
                known == actual or not is_reported,
                "the orchestrator is wrong about the blocks of {}",
                name,
            )
            num_cached = pool.counts().cached + pool.host.counts().cached
            require(len(actual) == num_cached, "{} can hit blocks that it cannot evict", name)
        require(not load_estimate.queued_tokens, "{} is still expected to compute something", name)
