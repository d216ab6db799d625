"""Carries out the rebalancing policy's decisions, for as long as the cluster serves."""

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
    if keys := obstacles_to_role_changes(config):
        log.warning(
            "Rebalancing cannot change roles, because the two sides differ in %s", ", ".join(keys)
        )
    policy = AutoscalePolicy(config)
    while True:
        await asyncio.sleep(INTERVAL_S)
        try:
            await _look(policy, service, scaler)
        except Exception as error:  # Ray's own too, which must not end rebalancing for good
            cause = None if isinstance(error, BatonError) else error
            log.warning(
                "Rebalancing failed, and waits for cooldown_seconds: %s", error, exc_info=cause
            )
            policy.on_failed(time.monotonic())


async def _look(policy: AutoscalePolicy, service: Service, scaler: Scaler) -> None:
    if (
        scaler.is_busy
        or service.is_draining
        or any(each.state is not WorkerState.READY for each in service.workers.values())
    ):
        policy.rest()
    elif decision := policy.decide(scaler.counts, service.demand(), time.monotonic()):
        log.info("Rebalancing: %s", decision)
        await scaler.scale(decision.applied_to(scaler.counts))
        policy.on_done(decision, time.monotonic())
