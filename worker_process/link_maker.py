"""Makes a worker's ends of its links, on all its ranks."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from queue import SimpleQueue

from baton.errors import BatonError
from baton.messages import KvFormat, LinkName
from kv_transfer.plan import TransferPlanner
from kv_transfer.transfer_table import Transfer
from kv_transfer.transport import TransportError
from worker_process.ranks.rank import Rank
from worker_process.ranks.rank_group import RankGroup
from worker_process.ranks.rpc import on_a_thread, results_of

log = logging.getLogger("baton")


@dataclass(frozen=True)
class LinkMaker:
    worker_name: str
    team: RankGroup
    kv_format: KvFormat

    def open(self, receiver: KvFormat) -> list[bytes]:
        """At the sender: an address for each route."""
        of_ranks = self.team.call(Rank.open_link, TransferPlanner(self.kv_format, receiver))
        return [
            address
            for _, address in sorted(each for addresses in of_ranks for each in addresses.items())
        ]

    def connect(self, link: LinkName, peer: KvFormat, addresses: list[bytes]) -> "RankGroupLink":
        """Waits for the other end."""
        formats = (
            (self.kv_format, peer) if link.sender == self.worker_name else (peer, self.kv_format)
        )
        planner = TransferPlanner(*formats)
        connecting = self.team.begin(Rank.connect_link, link, planner, addresses)
        try:
            results_of(connecting)
        except Exception:
            on_a_thread(wait, connecting).add_done_callback(
                lambda _: self.team.tell(Rank.close_link, link)
            )
            raise
        return RankGroupLink(self.team, link, planner)


class RankGroupLink:
    """A LinkEnd. A piece has moved once every rank's part of it has."""

    def __init__(self, team: RankGroup, name: LinkName, planner: TransferPlanner) -> None:
        self.epoch = name.epoch
        self.planner = planner
        self._rank_group = team
        self._name = name
        self._posted: SimpleQueue[tuple[Transfer, list[Future[None]]] | None] = SimpleQueue()
        self._closed = False

    def start(self, on_done: Callable[[Transfer], None], on_broken: Callable[[], None]) -> None:
        """The callbacks run on a thread of the link's."""
        threading.Thread(
            target=self._watch, args=(on_done, on_broken), name="link-watch", daemon=True
        ).start()

    def post_transfer(self, transfer: Transfer) -> None:
        self._posted.put((transfer, self._rank_group.post(Rank.post, self._name, transfer)))

    def drop(self, transfer: Transfer) -> None:
        self._rank_group.tell(Rank.drop, self._name, transfer.sequence_number)

    def close(self) -> None:
        self._closed = True
        self._posted.put(None)
        self._rank_group.tell(Rank.close_link, self._name)

    def _watch(self, on_done: Callable[[Transfer], None], on_broken: Callable[[], None]) -> None:
        try:
            while posted := self._posted.get():
                results_of(posted[1])
                on_done(posted[0])
        except Exception as error:
            if not self._closed:
                log.warning(
                    "A KV link broke: %s",
                    error,
                    exc_info=not isinstance(error, TransportError | BatonError),
                )
                on_broken()
