"""A worker's part in `baton verify`: it sends or receives a known pattern over one link at a time.

orchestrator/cli/verify/link_check.py drives both ends. The test overwrites blocks of the KV pool
without allocating them, so it must be over before any request comes.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

from baton.errors import BatonError
from baton.messages import KvChunk, KvFormat, LinkName, RequestKey
from kv_transfer.transfer_table import Transfer
from kv_transfer.transport import TransportError
from worker_process.link_maker import LinkMaker, RankGroupLink
from worker_process.ranks.inventory import Inventory
from worker_process.ranks.kv_pattern import Pattern, WrongHead
from worker_process.ranks.rank import Rank
from worker_process.ranks.rpc import run_on_thread, wait_for_results

P = ParamSpec("P")
T = TypeVar("T")

_CONNECT_POLL_S = 0.25
_NO_REQUEST = RequestKey(0, 0)


class LinkFailure(NamedTuple):
    """Why a link could not be made or used."""

    error: str
    ranks: tuple[int, int] | None  # the sending and the receiving rank, if one route failed


@dataclass
class _LinkUnderTest:
    """The link that is being tested, and what this end sends or expects on it."""

    name: LinkName
    pattern: Pattern
    block_tables: list[list[int]]  # for each cache group; they differ between the ends
    connecting: Future[RankGroupLink]


class LinkTester:
    """One worker's end of a link test.

    Its steps are the methods from `open` to `close`, in order. A step returns a LinkFailure if the
    link fails. Only the loss of a rank raises.
    """

    def __init__(self, link_maker: LinkMaker) -> None:
        self._link_maker = link_maker
        self._rank_group = link_maker.rank_group
        self._worker_name = link_maker.worker_name
        self._kv_format = link_maker.kv_format
        self._tokens_per_block = link_maker.kv_format.tokens_per_block

    def take_inventory(self) -> list[Inventory]:
        """Returns each rank's device and versions."""
        return self._rank_group.call(Rank.take_inventory)

    def open(self, receiver: KvFormat) -> list[bytes] | LinkFailure:
        """Opens an address for each route. Only the sender takes this step."""
        try:
            return self._link_maker.open(receiver)
        except Exception as error:
            return _to_link_failure(error)

    def start_connecting(
        self, link: LinkName, peer: KvFormat, addresses: list[bytes], pattern: Pattern
    ) -> None:
        """Starts to make the link on a thread, and chooses the blocks for the pattern."""
        num_blocks = -(-pattern.num_tokens // self._tokens_per_block)
        block_table = [*range(0, num_blocks, 2), *range(1, num_blocks, 2)]
        is_receiver = link.sender != self._worker_name
        if is_receiver:
            block_table.reverse()
        block_tables = [block_table] * len(self._kv_format.layer_groups)
        if self._kv_format.state_group is not None:  # the pattern has one state
            block_tables[self._kv_format.state_group] = [int(is_receiver)]
        connecting = run_on_thread(self._link_maker.connect, link, peer, addresses)
        self._link = _LinkUnderTest(link, pattern, block_tables, connecting)

    def is_connected(self) -> bool | LinkFailure:
        """Returns whether the link has been made.

        It waits only briefly, so that the caller can give up on an end whose peer has failed.
        """
        if not wait([self._link.connecting], _CONNECT_POLL_S).done:
            return False
        error = self._link.connecting.exception()
        return _to_link_failure(error) if error else True

    def prepare_blocks(self) -> None:
        """Writes the pattern into the sender's blocks, or clears the receiver's."""
        link = self._link
        pattern = link.pattern if link.name.sender == self._worker_name else None
        self._rank_group.call(Rank.write_pattern, link.block_tables, pattern)

    def transfer(self, kv_chunks: list[KvChunk]) -> float | LinkFailure:
        """Sends or receives the KV chunks, and returns the seconds that all but the first took.

        The first chunk warms the link up, and brings the two ends into step.
        """
        link = self._link
        ended_at = []
        try:
            posted = []
            for number, kv_chunk in enumerate(kv_chunks):
                transfer = Transfer.from_chunk(
                    _NO_REQUEST, number, kv_chunk, link.block_tables, self._tokens_per_block
                )
                posted.append(self._rank_group.enqueue(Rank.enqueue_transfer, link.name, transfer))
            for parts in posted:
                wait_for_results(parts)
                ended_at.append(time.perf_counter())
        except Exception as error:
            return _to_link_failure(error)
        return ended_at[-1] - ended_at[0]

    def compare(self) -> list[list[WrongHead]]:
        """Returns each rank's heads that differ from the pattern. Only the receiver is asked."""
        link = self._link
        return self._rank_group.call(Rank.compare_pattern, link.block_tables, link.pattern)

    def close(self) -> None:
        """Closes the link now or, if it is still being made, as soon as it has been."""

        def close_if_made(connecting: Future[RankGroupLink]) -> None:
            if not connecting.exception():
                connecting.result().close()

        self._link.connecting.add_done_callback(close_if_made)


LinkTesterMethod = Callable[Concatenate[LinkTester, P], T]  # such as `LinkTester.open`


def _to_link_failure(error: BaseException) -> LinkFailure:
    """Describes a link's error. A BatonError means that a rank is lost, and is raised again."""
    if isinstance(error, BatonError):
        raise error
    if isinstance(error, TransportError):
        return LinkFailure(str(error), error.ranks)
    return LinkFailure(repr(error), ranks=None)
