"""One rank's end of a KV link, which fans each KV chunk out to the rank's routes.

No bytes move here: they do in `_send_kv` and `_recv_kv` of route_endpoint.py.
"""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack

from baton.messages import KvPart
from kv_transfer.plan import Route, TransferPlanner
from kv_transfer.route_endpoint import BlockStore, RouteEndpoint
from kv_transfer.transfer_table import Transfer
from kv_transfer.transport import RECEIVER_RANK, SENDER_RANK, Transport

RouteAddresses = dict[int, bytes]  # by the route's index in `TransferPlanner.routes`


def open_routes(transport: Transport, planner: TransferPlanner, rank: int) -> RouteAddresses:
    """Opens a rendezvous address for each route that starts at this rank of the sending worker."""
    return {
        index: transport.open()
        for index, route in enumerate(planner.routes)
        if route.sender == rank
    }


class RankLink:
    """One rank's end of a link: a RouteEndpoint for each route that the rank is on."""

    def __init__(
        self,
        transport: Transport,
        planner: TransferPlanner,
        addresses: list[bytes],
        rank: int,
        sends: bool,
        make_store: Callable[[KvPart, int], BlockStore],
        timeout_s: float,
    ) -> None:
        """Connects the rank's routes, and so waits for the other worker.

        All ranks connect in the order of `planner.routes`, so they cannot deadlock. `addresses` has
        an entry for every route of the link. `make_store(part, grain)` gives access to some layers
        and heads of this rank's KV cache.
        """
        self._planner = planner
        self._endpoints: dict[Route, RouteEndpoint] = {}
        own_addresses = {
            route: address
            for route, address in zip(planner.routes, addresses, strict=True)
            if rank == (route.sender if sends else route.receiver)
        }
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            for address in own_addresses.values():
                on_failure.callback(transport.forget, address)
            for route, address in own_addresses.items():
                self._endpoints[route] = RouteEndpoint(
                    transport,
                    address,
                    route,
                    channel_rank=SENDER_RANK if sends else RECEIVER_RANK,
                    store=make_store(route.part, planner.grain),
                    staging_bytes=planner.staging_bytes(route),
                    timeout_s=timeout_s,
                )
            on_failure.pop_all()

    def post_to_routes(self, transfer: Transfer) -> list[Future[None]]:
        """Queues a KV chunk on each route that carries some of it. Returns a future for each."""
        futures = []
        for route, endpoint in self._endpoints.items():
            if num_bytes := self._planner.bytes_on_route(route, transfer.kv_chunk):
                futures.append(endpoint.enqueue(transfer, num_bytes))
        return futures

    def drop(self, sequence_number: int) -> None:
        """Keeps a posted KV chunk from being written to its blocks. The chunk still arrives."""
        for endpoint in self._endpoints.values():
            endpoint.drop(sequence_number)

    def close(self) -> None:
        """Aborts every route. Once this returns, the link reads and writes no block."""
        for endpoint in self._endpoints.values():
            endpoint.close()
