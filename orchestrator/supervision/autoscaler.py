"""The autoscaling loop: it asks AutoscalePolicy what to change, and has the Scaler do it."""

import asyncio
import logging
import time

from baton.config import ClusterConfig
from baton.errors import BatonError
from orchestrator.dispatch.routing.worker_record import WorkerState
from orchestrator.service.service import Service
from orchestrator.supervision.autoscale_policy import (
    INTERVAL_S,
    AutoscalePolicy,
    obstacles_to_role_changes,
)
from orchestrator.supervision.scaler import Scaler

log = logging.getLogger("baton")


async def autoscale(config: ClusterConfig, service: Service, scaler: Scaler) -> None:
    """Rebalances the cluster until it is cancelled."""
    if keys := obstacles_to_role_changes(config):
        log.warning(
            "Rebalancing cannot change roles, because the two sides differ in %s", ", ".join(keys)
        )
    policy = AutoscalePolicy(config)
    while True:
        await asyncio.sleep(INTERVAL_S)
        try:
            await _rebalance_once(policy, service, scaler)
        except Exception as error:  # Ray's own too, which must not end rebalancing for good
            cause = None if isinstance(error, BatonError) else error
            log.warning(
                "Rebalancing failed, and waits for cooldown_seconds: %s", error, exc_info=cause
            )
            policy.on_failed(time.monotonic())


async def _rebalance_once(policy: AutoscalePolicy, service: Service, scaler: Scaler) -> None:
    are_all_ready = all(worker.state is WorkerState.READY for worker in service.workers.values())
    if scaler.is_busy or service.is_draining or not are_all_ready:
        policy.reset_proposal()
        return
    decision = policy.decide(scaler.counts, service.demand(), time.monotonic())
    if decision:
        log.info("Rebalancing: %s", decision)
        await scaler.scale(decision.applied_to(scaler.counts))
        policy.on_done(decision, time.monotonic())
