"""Runs the checks on started workers: each link's bytes, each pair's outputs, and the versions."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from orchestrator.cli.verify.causes import LOST_WORKER
from orchestrator.cli.verify.driver import VerifyDriver
from orchestrator.cli.verify.findings import CheckOutcome, Fault
from orchestrator.cli.verify.link_check import LinkCheck
from orchestrator.cli.verify.output_check import OutputCheck, build_probe_requests
from orchestrator.cli.verify.versions import abbreviate_names, compare_versions
from orchestrator.cli.verify.workers import WorkerPair, WorkerUnderTest, group_into_rounds
from orchestrator.dispatch.routing.partners import choose_link_partners
from worker_process.link_tester import LinkTester
from worker_process.ranks.inventory import baton_build

log = logging.getLogger("baton")


class VerifyResult(NamedTuple):
    """All that `baton verify` found. report.py prints it."""

    workers: Sequence[WorkerUnderTest]
    outcomes: list[CheckOutcome]  # one for each pair
    faults: list[Fault]  # failures and warnings

    @property
    def failures(self) -> list[Fault]:
        return [fault for fault in self.faults if fault.is_failure]


async def verify(workers: Sequence[WorkerUnderTest], max_links: int) -> VerifyResult:
    """Tests the links that a serving cluster would make. The workers must not be serving yet."""
    probes = build_probe_requests(workers)
    inventories = await asyncio.gather(
        *(worker.call_link_tester(LinkTester.take_inventory) for worker in workers)
    )
    for worker, rank_inventories in zip(workers, inventories, strict=True):
        worker.inventories = rank_inventories
    roles = [(worker, worker.settings.role) for worker in workers]
    links = [
        WorkerPair(sender, receiver) for sender, receiver in choose_link_partners(roles, max_links)
    ]
    pairs = [*links, *_pair_unlinked_workers(workers, links)]
    outcomes = {pair: CheckOutcome(pair) for pair in pairs}

    await _check_in_rounds("Sending a pattern", links, lambda pair: LinkCheck(outcomes[pair]).run())
    async with VerifyDriver(workers) as driver:
        faultless_pairs = [pair for pair, outcome in outcomes.items() if not outcome.faults]
        await _check_in_rounds(
            "Comparing answers",
            faultless_pairs,
            lambda pair: OutputCheck(outcomes[pair], driver).run(probes),
        )

    faults = compare_versions(workers, links, baton_build())
    faults += _find_links_without_rdma(links)
    faults += [fault for outcome in outcomes.values() for fault in outcome.faults]
    faults += _find_unreported_losses(workers, faults)
    return VerifyResult(workers, list(outcomes.values()), faults)


async def _check_in_rounds(
    activity: str, pairs: Sequence[WorkerPair], check: Callable[[WorkerPair], Awaitable[None]]
) -> None:
    """Checks each pair that has lost no worker. Pairs that share no worker run at the same time."""
    rounds = group_into_rounds(pairs)
    for number, round_pairs in enumerate(rounds, 1):
        names = abbreviate_names([str(pair) for pair in round_pairs])
        log.info("%s (%d of %d): %s", activity, number, len(rounds), names)
        await asyncio.gather(*(check(pair) for pair in round_pairs if not pair.loss))


def _pair_unlinked_workers(
    workers: Sequence[WorkerUnderTest], links: Sequence[WorkerPair]
) -> list[WorkerPair]:
    """Pairs each worker that has no link with the next worker, or with itself if it is alone."""
    linked = {end for pair in links for end in pair.ends}
    next_workers = [*workers[1:], workers[0]]
    return [
        WorkerPair(worker, next_worker, is_link=False)
        for worker, next_worker in zip(workers, next_workers, strict=True)
        if worker not in linked
    ]


def _find_links_without_rdma(links: Sequence[WorkerPair]) -> list[Fault]:
    """Returns one warning for all the links between nodes that use plain sockets, if any do."""
    names = [str(pair) for pair in links if pair.crosses_nodes and not pair.has_rdma]
    if not names:
        return []
    symptom = f"none is in use between the nodes of {abbreviate_names(names)}"
    advice = "Those use plain sockets, which is correct but slow."
    return [Fault("RDMA", symptom, advice, is_failure=False)]


def _find_unreported_losses(
    workers: Sequence[WorkerUnderTest], faults: Sequence[Fault]
) -> list[Fault]:
    """Returns a failure for each worker that was lost while no check was using it."""
    reported = {fault.symptom for fault in faults}
    return [
        Fault(worker.name, worker.loss, f"Likely cause: {LOST_WORKER}")
        for worker in workers
        if worker.loss and worker.loss not in reported
    ]
