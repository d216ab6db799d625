"""Makes a worker's end of a KV link on all of its ranks, and lets the roles use it as one.

WorkerLoop calls `open` and `connect` when the orchestrator asks for a link. Each rank's own part
is a kv_transfer.link.RankLink.
"""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from queue import SimpleQueue

from baton.errors import BatonError
from baton.messages import KvFormat, LinkName
from kv_transfer.link import RouteAddresses
from kv_transfer.plan import TransferPlanner
from kv_transfer.transfer_table import Transfer
from kv_transfer.transport import TransportError
from worker_process.ranks.rank import Rank
from worker_process.ranks.rank_group import RankGroup
from worker_process.ranks.rpc import run_on_thread, wait_for_results

log = logging.getLogger("baton")


@dataclass(frozen=True)
class LinkMaker:
    """A factory of one worker's link ends. The sender calls `open`, then both ends `connect`."""

    worker_name: str
    rank_group: RankGroup
    kv_format: KvFormat

    def open(self, receiver: KvFormat) -> list[bytes]:
        """Opens a rendezvous address for each route, and returns them in the routes' order."""
        planner = TransferPlanner(self.kv_format, receiver)
        addresses: RouteAddresses = {}
        for rank_addresses in self.rank_group.call(Rank.open_link, planner):
            addresses |= rank_addresses
        return [addresses[route_index] for route_index in sorted(addresses)]

    def connect(self, link: LinkName, peer: KvFormat, addresses: list[bytes]) -> "RankGroupLink":
        """Connects every rank to its peers at the other worker. It blocks until they answer."""
        if link.sender == self.worker_name:
            planner = TransferPlanner(self.kv_format, peer)
        else:
            planner = TransferPlanner(peer, self.kv_format)
        connecting = self.rank_group.call_async(Rank.connect_link, link, planner, addresses)
        try:
            wait_for_results(connecting)
        except Exception:
            # Other ranks may still be connecting, so the link is closed once all have finished.
            run_on_thread(wait, connecting).add_done_callback(
                lambda _: self.rank_group.call_without_reply(Rank.close_link, link)
            )
            raise
        return RankGroupLink(self.rank_group, link, planner)


class RankGroupLink:
    """A whole worker's end of a link. It implements kv_transfer's `LinkEnd`.

    A KV chunk has moved once every rank's part of it has.
    """

    def __init__(self, rank_group: RankGroup, name: LinkName, planner: TransferPlanner) -> None:
        self.epoch = name.epoch
        self.planner = planner
        self._rank_group = rank_group
        self._name = name
        # Each transfer is queued with the futures of its parts. None stops the watching thread.
        self._posted: SimpleQueue[tuple[Transfer, list[Future[None]]] | None] = SimpleQueue()
        self._is_closed = False

    def start(self, on_done: Callable[[Transfer], None], on_broken: Callable[[], None]) -> None:
        """Starts the thread that waits for each transfer in turn, and that runs the callbacks."""
        threading.Thread(
            target=self._watch, args=(on_done, on_broken), name="link-watch", daemon=True
        ).start()

    def post_transfer(self, transfer: Transfer) -> None:
        parts = self._rank_group.enqueue(Rank.enqueue_transfer, self._name, transfer)
        self._posted.put((transfer, parts))

    def drop(self, transfer: Transfer) -> None:
        self._rank_group.call_without_reply(
            Rank.drop_transfer, self._name, transfer.sequence_number
        )

    def close(self) -> None:
        self._is_closed = True
        self._posted.put(None)
        self._rank_group.call_without_reply(Rank.close_link, self._name)

    def _watch(self, on_done: Callable[[Transfer], None], on_broken: Callable[[], None]) -> None:
        try:
            while posted := self._posted.get():
                transfer, parts = posted
                wait_for_results(parts)
                on_done(transfer)
        except Exception as error:
            if not self._is_closed:
                is_expected = isinstance(error, TransportError | BatonError)
                log.warning("A KV link broke: %s", error, exc_info=not is_expected)
                on_broken()
