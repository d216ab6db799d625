"""A worker's part in `baton verify`. It uses the pool as it likes, so it must be done before any request comes."""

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
from worker_process.ranks.rpc import on_a_thread, results_of

P = ParamSpec("P")
T = TypeVar("T")

_CONNECT_POLL_S = 0.25
_NO_REQUEST = RequestKey(0, 0)


class Breakage(NamedTuple):
    """Why a link could not be made or used."""

    error: str
    ranks: tuple[int, int] | None  # the sending and the receiving one, if it was on one route


@dataclass
class _Trial:
    link: LinkName
    pattern: Pattern
    table: list[int]  # in another order at each end
    connecting: Future[RankGroupLink]


class LinkTester:
    """It tries one link at a time, by the methods from `open` on, in their order. Only the loss of a rank raises."""

    def __init__(self, link_maker: LinkMaker) -> None:
        self._link_maker = link_maker
        self._rank_group = link_maker.team
        self._name = link_maker.worker_name
        self._block_size = link_maker.kv_format.tokens_per_block

    def take_inventory(self) -> list[Inventory]:
        return self._rank_group.call(Rank.take_inventory)

    def open(self, receiver: KvFormat) -> list[bytes] | Breakage:
        """At the sender."""
        try:
            return self._link_maker.open(receiver)
        except Exception as error:
            return _breakage_of(error)

    def begin(
        self, link: LinkName, peer: KvFormat, addresses: list[bytes], pattern: Pattern
    ) -> None:
        num_blocks = -(-pattern.num_tokens // self._block_size)
        scattered = [*range(0, num_blocks, 2), *range(1, num_blocks, 2)]
        sends = link.sender == self._name
        table = scattered if sends else scattered[::-1]
        self._trial = _Trial(
            link, pattern, table, on_a_thread(self._link_maker.connect, link, peer, addresses)
        )

    def is_connected(self) -> bool | Breakage:
        """It waits only briefly, so that the caller can give up on an end whose peer has failed."""
        if not wait([self._trial.connecting], _CONNECT_POLL_S).done:
            return False
        error = self._trial.connecting.exception()
        return _breakage_of(error) if error else True

    def prepare_blocks(self) -> None:
        trial = self._trial
        self._rank_group.call(
            Rank.write_pattern,
            trial.table,
            trial.pattern if trial.link.sender == self._name else None,
        )

    def carry(self, pieces: list[KvChunk]) -> float | Breakage:
        """Gives the seconds from the end of the first piece, which warms up and brings the ends into step."""
        trial = self._trial
        ended_at = []
        try:
            posted = []
            for number, piece in enumerate(pieces):
                tables = [trial.table] * (piece.group + 1)
                transfer = Transfer.from_chunk(_NO_REQUEST, number, piece, tables, self._block_size)
                posted.append(self._rank_group.post(Rank.post, trial.link, transfer))
            for parts in posted:
                results_of(parts)
                ended_at.append(time.perf_counter())
        except Exception as error:
            return _breakage_of(error)
        return ended_at[-1] - ended_at[0]

    def compare(self) -> list[list[WrongHead]]:
        """At the receiver: for each rank."""
        return self._rank_group.call(Rank.compare_pattern, self._trial.table, self._trial.pattern)

    def close(self) -> None:
        """A link that is still being made is closed if it ever is."""
        self._trial.connecting.add_done_callback(
            lambda made: None if made.exception() else made.result().close()
        )


LinkTesterMethod = Callable[Concatenate[LinkTester, P], T]


def _breakage_of(error: BaseException) -> Breakage:
    if isinstance(error, BatonError):
        raise error
    return (
        Breakage(str(error), error.ranks)
        if isinstance(error, TransportError)
        else Breakage(repr(error), None)
    )
