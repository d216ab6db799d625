"""Takes started workers through all the checks."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from orchestrator.cli.verify.causes import LOST_WORKER
from orchestrator.cli.verify.driver import VerifyDriver
from orchestrator.cli.verify.findings import CheckOutcome, Fault
from orchestrator.cli.verify.link_check import LinkCheck
from orchestrator.cli.verify.output_check import OutputCheck, probe_tasks
from orchestrator.cli.verify.versions import differences, some_of
from orchestrator.cli.verify.workers import WorkerPair, WorkerUnderTest, in_rounds
from orchestrator.dispatch.routing.partners import choose_link_partners
from worker_process.link_tester import LinkTester
from worker_process.ranks.inventory import baton_build

log = logging.getLogger("baton")


class VerifyResult(NamedTuple):
    subjects: Sequence[WorkerUnderTest]
    outcomes: list[CheckOutcome]
    faults: list[Fault]

    @property
    def failures(self) -> list[Fault]:
        return [fault for fault in self.faults if fault.is_failure]


async def verify(subjects: Sequence[WorkerUnderTest], max_links: int) -> VerifyResult:
    tasks = probe_tasks(subjects)
    inventories = await asyncio.gather(
        *(each.examine(LinkTester.take_inventory) for each in subjects)
    )
    for subject, of_ranks in zip(subjects, inventories, strict=True):
        subject.inventories = of_ranks
    links = [
        WorkerPair(*ends)
        for ends in choose_link_partners(
            [(each, each.settings.role) for each in subjects], max_links
        )
    ]
    outcomes = {
        pair: CheckOutcome(pair) for pair in (*links, *_pairs_of_the_unlinked(subjects, links))
    }

    await _in_turns("Sending a pattern", links, lambda pair: LinkCheck(outcomes[pair]).run())
    async with VerifyDriver(subjects) as switchboard:
        sound = [pair for pair, outcome in outcomes.items() if not outcome.faults]
        await _in_turns(
            "Comparing answers",
            sound,
            lambda pair: OutputCheck(outcomes[pair], switchboard).run(tasks),
        )

    faults = differences(subjects, links, baton_build()) + _slow_paths(links)
    faults += [fault for outcome in outcomes.values() for fault in outcome.faults]
    return VerifyResult(
        subjects, list(outcomes.values()), faults + _unreported_losses(subjects, faults)
    )


async def _in_turns(
    activity: str, pairs: Sequence[WorkerPair], check: Callable[[WorkerPair], Awaitable[None]]
) -> None:
    rounds = in_rounds(pairs)
    for number, members in enumerate(rounds, 1):
        log.info(
            "%s (%d of %d): %s", activity, number, len(rounds), some_of(list(map(str, members)))
        )
        await asyncio.gather(*(check(pair) for pair in members if not pair.loss))


def _pairs_of_the_unlinked(
    subjects: Sequence[WorkerUnderTest], links: Sequence[WorkerPair]
) -> list[WorkerPair]:
    """Each is compared with the next worker, which for an only one is itself."""
    linked = {end for pair in links for end in pair.ends}
    neighbours = zip(subjects, [*subjects[1:], subjects[0]], strict=True)
    return [
        WorkerPair(subject, following, is_link=False)
        for subject, following in neighbours
        if subject not in linked
    ]


def _slow_paths(links: Sequence[WorkerPair]) -> list[Fault]:
    slow = [str(pair) for pair in links if pair.crosses_nodes and not pair.has_rdma]
    advice = "Those use plain sockets, which is correct but slow."
    return (
        [Fault("RDMA", f"none is in use between the nodes of {some_of(slow)}", advice, False)]
        if slow
        else []
    )


def _unreported_losses(subjects: Sequence[WorkerUnderTest], faults: Sequence[Fault]) -> list[Fault]:
    """Of workers that were lost between their turns."""
    reported = {fault.symptom for fault in faults}
    lost = [each for each in subjects if each.loss and each.loss not in reported]
    return [Fault(each.name, each.loss, f"Likely cause: {LOST_WORKER}") for each in lost]
