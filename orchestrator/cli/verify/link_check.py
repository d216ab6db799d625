"""Checks one link: sends a known pattern from pool to pool, and compares every byte that arrives.

The pattern crosses all of the link's routes. Each worker's part is its LinkTester.
"""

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
from orchestrator.cli.verify.causes import LOST_WORKER, LinkFault, likely_cause
from orchestrator.cli.verify.findings import CheckOutcome
from orchestrator.cli.verify.workers import WorkerPair, WorkerUnderTest
from worker_process.link_tester import LinkFailure, LinkTester, LinkTesterMethod
from worker_process.ranks.kv_pattern import Pattern, WrongHead

P = ParamSpec("P")
T = TypeVar("T")

PATTERN_EPOCH = 0  # the epoch of the link that carries the pattern
# This is longer than a route's own deadline, whose error names the route.
LINK_TIMEOUT_S = 2 * CONNECT_TIMEOUT_S
_NUM_KV_CHUNKS = 5  # for each cache group
_TIMED_OUT = LinkFailure(f"its ends were still connecting after {LINK_TIMEOUT_S:g} s", ranks=None)


class LinkCheck:
    """The test of one pair's link, which writes what it finds into the pair's outcome."""

    def __init__(self, outcome: CheckOutcome) -> None:
        self._outcome = outcome
        self._pair = outcome.pair
        sender, receiver = self._pair.ends
        self._planner = TransferPlanner(sender.info.kv_format, receiver.info.kv_format)
        self._kv_chunks = _plan_kv_chunks(self._pair, self._planner)
        self._ends_to_close: list[WorkerUnderTest] = []
        outcome.num_routes = len(self._planner.routes)

    async def run(self) -> None:
        try:
            if await self._connect() and await self._transfer():
                wrong_by_rank = await self._pair.second.call_link_tester(LinkTester.compare)
                self._record_comparison(wrong_by_rank)
        except BatonError as error:
            self._outcome.pattern = "WORKER LOST"
            self._outcome.fail(str(error), LOST_WORKER)
        for end in self._ends_to_close:
            with suppress(BatonError):  # a WorkerUnderTest remembers its own loss
                await end.call_link_tester(LinkTester.close)

    async def _connect(self) -> bool:
        """Makes the link. Returns False, with the failure recorded, if that cannot be done."""
        sender, receiver = self._pair.ends
        addresses = await sender.call_link_tester(LinkTester.open, receiver.info.kv_format)
        if isinstance(addresses, LinkFailure):
            self._record_failure(LinkFault.NOT_MADE, addresses)
            return False
        link = LinkName(sender.name, receiver.name, PATTERN_EPOCH)
        # The seed is fresh, so that no stale buffer can pass.
        num_tokens = max(kv_chunk.end for kv_chunk in self._kv_chunks)
        pattern = Pattern(seed=secrets.randbits(32), num_tokens=num_tokens)
        for end, peer in ((sender, receiver), (receiver, sender)):
            await end.call_link_tester(
                LinkTester.start_connecting, link, peer.info.kv_format, addresses, pattern
            )
            self._ends_to_close.append(end)
        failure = await self._wait_until_connected()
        if failure:
            self._record_failure(LinkFault.NOT_MADE, failure)
        return failure is None

    async def _wait_until_connected(self) -> LinkFailure | None:
        """Polls both ends until they are connected, or returns the first failure."""
        deadline = time.monotonic() + LINK_TIMEOUT_S
        while time.monotonic() <= deadline:
            states = await self._call_both_ends(LinkTester.is_connected)
            if failure := _first_failure(states):
                return failure
            if all(states):
                return None
        return _TIMED_OUT

    async def _transfer(self) -> bool:
        """Sends the pattern and records the speed. Returns False if the link failed."""
        await self._call_both_ends(LinkTester.prepare_blocks)
        results = await self._call_both_ends(LinkTester.transfer, self._kv_chunks)
        if failure := _first_failure(results):
            self._record_failure(LinkFault.STALLED, failure)
            return False
        timed_bytes = sum(kv_chunk.num_bytes for kv_chunk in self._kv_chunks[1:])
        if timed_bytes:
            seconds = max(result for result in results if not isinstance(result, LinkFailure))
            self._outcome.bytes_per_s = timed_bytes / seconds
        return True

    def _record_comparison(self, wrong_by_rank: list[list[WrongHead]]) -> None:
        """Records whether the pattern arrived intact, with a line for each route that spoilt it."""
        symptoms = []
        for route in self._planner.routes:
            wrong = [head for head in wrong_by_rank[route.receiver] if _contains(route.part, head)]
            if not wrong:
                continue
            first = wrong[0]
            where = self._describe_route((route.sender, route.receiver))
            wrong_bytes = sum(head.num_bytes for head in wrong)
            sent_bytes = sum(
                self._planner.bytes_on_route(route, kv_chunk) for kv_chunk in self._kv_chunks
            )
            symptoms.append(
                f"{where}, {wrong_bytes:,} of {sent_bytes:,} bytes arrived wrong, "
                f"the first in layer {first.layer}, head {first.head}, token {first.first_token}"
            )
        self._outcome.pattern = "CORRUPT" if symptoms else "intact"
        if symptoms:
            self._outcome.fail("\n".join(symptoms), likely_cause(self._pair, LinkFault.CORRUPT))

    def _record_failure(self, fault: LinkFault, failure: LinkFailure) -> None:
        if fault is LinkFault.NOT_MADE:
            self._outcome.pattern = "NO LINK"
            what = "the link could not be made"
        else:
            self._outcome.pattern = "BROKE"
            what = "the link hung or broke"
        one_line_error = " ".join(failure.error.split())
        symptom = f"{self._describe_route(failure.ranks)}, {what}: {one_line_error}"
        self._outcome.fail(symptom, likely_cause(self._pair, fault, failure.error))

    def _describe_route(self, ranks: tuple[int, int] | None) -> str:
        """Names the sending and the receiving rank with their nodes, or only the nodes."""
        if ranks is None:
            return f"on {self._pair.nodes}"
        source, destination = (
            f"rank {rank} on {end.info.ranks[rank].node}"
            for end, rank in zip(self._pair.ends, ranks, strict=True)
        )
        return f"from {source} to {destination}"

    async def _call_both_ends(
        self, step: LinkTesterMethod[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[T]:
        """Runs a step on both workers at once. The result of the one that ends first is first."""
        calls = (end.call_link_tester(step, *args, **kwargs) for end in self._pair.ends)
        return await _gather_in_order_of_ending(calls)


def _plan_kv_chunks(pair: WorkerPair, planner: TransferPlanner) -> list[KvChunk]:
    """Returns the KV chunks to send: as large as a long prompt's, unless a pool is too small."""
    pool_tokens = []
    for end in pair.ends:
        info = end.info
        pool_blocks = [info.num_blocks, *(pool.num_blocks for pool in info.sliding_window_pools)]
        pool_tokens.append(min(pool_blocks) * info.tokens_per_block)
    max_tokens = min(pool_tokens)

    groups = [group for group in range(planner.num_groups) if group != planner.state_group]
    max_chunk_tokens = planner.round_down(max_tokens // _NUM_KV_CHUNKS) or planner.grain
    chunk_tokens = min(planner.first_chunk(group, 0, max_chunk_tokens).end for group in groups)
    starts = range(0, min(max_tokens, _NUM_KV_CHUNKS * chunk_tokens), chunk_tokens)
    kv_chunks = [
        planner.first_chunk(group, start, start + chunk_tokens)
        for start in starts
        for group in groups
    ]
    if planner.state_group is not None:
        kv_chunks.append(planner.first_chunk(planner.state_group, 0, planner.grain))
    return kv_chunks


def _contains(part: KvPart, wrong: WrongHead) -> bool:
    return wrong.head in range(*part.heads[wrong.layer])


def _first_failure(results: Iterable[object]) -> LinkFailure | None:
    """Returns the earlier of the ends' failures, since that one brings on the other."""
    return next((result for result in results if isinstance(result, LinkFailure)), None)


async def _gather_in_order_of_ending(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Returns the results in the order that they came.

    It waits for all even if one raises, so that no worker is still busy at its next link's turn.
    """
    ended: list[asyncio.Future[T]] = []
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    for task in tasks:
        task.add_done_callback(ended.append)
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in ended]
