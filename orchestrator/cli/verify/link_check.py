"""Makes one link, sends a pattern from pool to pool over all its routes, and has the receiver compare every byte."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Iterable
from contextlib import suppress
from typing import ParamSpec, TypeVar

from baton.errors import BatonError
from baton.messages import KvChunk, KvPart, LinkName
from kv_transfer.plan import TransferPlanner
from kv_transfer.route_endpoint import CONNECT_TIMEOUT_S
from orchestrator.cli.verify.causes import LOST_WORKER, Trouble, likely_cause
from orchestrator.cli.verify.findings import CheckOutcome
from orchestrator.cli.verify.workers import WorkerPair, WorkerUnderTest
from worker_process.link_tester import Breakage, LinkTester, LinkTesterMethod
from worker_process.ranks.kv_pattern import Pattern, WrongHead

P = ParamSpec("P")
T = TypeVar("T")

PATTERN_EPOCH = 0
# so that a route's own deadline comes first, and names the route
MAKING_LIMIT_S = 2 * CONNECT_TIMEOUT_S
_NUM_PIECES = 5  # of each cache group
_TOO_LATE = Breakage(f"its ends were still connecting after {MAKING_LIMIT_S:g} s", None)


class LinkCheck:
    def __init__(self, outcome: CheckOutcome) -> None:
        self._outcome = outcome
        self._pair = outcome.pair
        self._planner = TransferPlanner(*(end.process.kv_format for end in self._pair.ends))
        self._pieces = _pieces_for(self._pair, self._planner)
        self._begun: list[WorkerUnderTest] = []
        outcome.num_routes = len(self._planner.routes)

    async def run(self) -> None:
        try:
            if await self._connect() and await self._carry():
                self._judge(await self._pair.second.examine(LinkTester.compare))
        except BatonError as error:
            self._outcome.pattern = "WORKER LOST"
            self._outcome.fail(str(error), LOST_WORKER)
        for end in self._begun:
            with suppress(BatonError):  # the subject remembers its loss
                await end.examine(LinkTester.close)

    async def _connect(self) -> bool:
        sender, receiver = self._pair.ends
        addresses = await sender.examine(LinkTester.open, receiver.process.kv_format)
        if isinstance(addresses, Breakage):
            self._has_broken(Trouble.UNMADE, [addresses])
            return False
        link = LinkName(sender.name, receiver.name, PATTERN_EPOCH)
        # fresh, so that no stale buffer can pass
        pattern = Pattern(secrets.randbits(32), self._pieces[-1].end)
        for end, peer in ((sender, receiver), (receiver, sender)):
            await end.examine(LinkTester.begin, link, peer.process.kv_format, addresses, pattern)
            self._begun.append(end)
        deadline = time.monotonic() + MAKING_LIMIT_S
        states: list[bool | Breakage] = [False]
        while not all(states) and not any(isinstance(each, Breakage) for each in states):
            is_late = time.monotonic() > deadline
            states = [_TOO_LATE] if is_late else await self._at_both_ends(LinkTester.is_connected)
        return not self._has_broken(Trouble.UNMADE, states)

    async def _carry(self) -> bool:
        await self._at_both_ends(LinkTester.prepare_blocks)
        seconds = await self._at_both_ends(LinkTester.carry, self._pieces)
        if self._has_broken(Trouble.STALLED, seconds):
            return False
        if timed_bytes := sum(piece.num_bytes for piece in self._pieces[1:]):
            self._outcome.bytes_per_s = timed_bytes / max(
                s for s in seconds if not isinstance(s, Breakage)
            )
        return True

    def _judge(self, wrong_by_rank: list[list[WrongHead]]) -> None:
        symptoms = []
        for route in self._planner.routes:
            if wrong := [
                each for each in wrong_by_rank[route.receiver] if _holds(route.part, each)
            ]:
                first = wrong[0]
                num_sent = sum(self._planner.bytes_on_route(route, piece) for piece in self._pieces)
                symptoms.append(
                    f"{self._place((route.sender, route.receiver))}, {sum(each.num_bytes for each in wrong):,} of "
                    f"{num_sent:,} bytes arrived wrong, the first in layer {first.layer}, head {first.head}, "
                    f"token {first.first_token}"
                )
        self._outcome.pattern = "CORRUPT" if symptoms else "intact"
        if symptoms:
            self._outcome.fail("\n".join(symptoms), likely_cause(self._pair, Trouble.CORRUPT))

    def _has_broken(self, trouble: Trouble, results: Iterable[object]) -> bool:
        """Only the first breakage is recorded, since it brings on the other end's."""
        if breakage := next((each for each in results if isinstance(each, Breakage)), None):
            is_unmade = trouble is Trouble.UNMADE
            self._outcome.pattern = "NO LINK" if is_unmade else "BROKE"
            what = "the link could not be made" if is_unmade else "the link hung or broke"
            symptom = f"{self._place(breakage.ranks)}, {what}: {' '.join(breakage.error.split())}"
            self._outcome.fail(symptom, likely_cause(self._pair, trouble, breakage.error))
        return breakage is not None

    def _place(self, ranks: tuple[int, int] | None) -> str:
        if ranks is None:
            return f"on {self._pair.nodes}"
        ends = zip(self._pair.ends, ranks, strict=True)
        return "from " + " to ".join(
            f"rank {rank} on {end.process.ranks[rank].node}" for end, rank in ends
        )

    async def _at_both_ends(
        self, step: LinkTesterMethod[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[T]:
        return await _in_order_of_ending(
            end.examine(step, *args, **kwargs) for end in self._pair.ends
        )


def _pieces_for(pair: WorkerPair, planner: TransferPlanner) -> list[KvChunk]:
    """As large as a long prompt's, unless a pool is too small for that."""
    processes = [end.process for end in pair.ends]
    groups = range(planner.num_groups)
    room = min(
        num_blocks * process.tokens_per_block
        for process in processes
        for num_blocks in (
            process.num_blocks,
            *(pool.num_blocks for pool in process.sliding_window_pools),
        )
    )
    share = planner.round_down(room // _NUM_PIECES) or planner.grain
    size = min(planner.first_chunk(group, 0, share).end for group in groups)
    starts = range(0, min(room, _NUM_PIECES * size), size)
    return [planner.first_chunk(group, start, start + size) for start in starts for group in groups]


def _holds(part: KvPart, wrong: WrongHead) -> bool:
    return (
        part.first_layer <= wrong.layer < part.end_layer
        and part.first_head <= wrong.head < part.end_head
    )


async def _in_order_of_ending(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """It waits for all even if one raises, so that no worker is still busy when its next link's turn comes."""
    ended: list[asyncio.Future[T]] = []
    tasks = [asyncio.ensure_future(job) for job in jobs]
    for task in tasks:
        task.add_done_callback(ended.append)
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in ended]
