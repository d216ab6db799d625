"""Carries out the rebalancing policy's decisions, for as long as the cluster serves."""

import asyncio
import logging
import time

from baton.config import ClusterConfig
from orchestrator.rebalancing.policy import INTERVAL_S, Policy, obstacles_to_role_changes
from orchestrator.requests.workers import State
from orchestrator.service import Service
from orchestrator.supervision.scaler import Scaler

log = logging.getLogger("baton")


async def autoscale(config: ClusterConfig, service: Service, scaler: Scaler) -> None:
    if keys := obstacles_to_role_changes(config):
        log.warning("Rebalancing cannot change roles, because the two sides differ in %s", ", ".join(keys))
    policy = Policy(config)
    while True:
        await asyncio.sleep(INTERVAL_S)
        if (
            scaler.is_busy
            or service.is_draining
            or any(each.state is not State.READY for each in service.workers.values())
        ):
            policy.rest()
        elif decision := policy.decide(scaler.counts, service.demand(), time.monotonic()):
            log.info("Rebalancing: %s", decision)
            try:
                await scaler.scale(decision.applied_to(scaler.counts))
            except Exception as error:  # Ray's own too, which must not end rebalancing for good
                log.warning("Rebalancing failed, and waits for cooldown_seconds: %s", error)
                policy.on_failed(time.monotonic())
            else:
                policy.on_done(decision, time.monotonic())
