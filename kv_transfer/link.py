"""One rank's end of a link: a strand for each of its routes."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack

from baton.messages import KvPart
from kv_transfer.plan import Route, TransferPlanner
from kv_transfer.route_endpoint import BlockStore, RouteEndpoint
from kv_transfer.transfer_table import Transfer
from kv_transfer.transport import RECEIVER_RANK, SENDER_RANK, Transport

Addresses = dict[int, bytes]  # by the route's index


def open_routes(transport: Transport, planner: TransferPlanner, rank: int) -> Addresses:
    """At a rank of the sender."""
    return {
        index: transport.open()
        for index, route in enumerate(planner.routes)
        if route.sender == rank
    }


class Link:
    """Making it waits for the other end. All ranks go through the routes in one order, so none can wait in a circle."""

    def __init__(
        self,
        transport: Transport,
        planner: TransferPlanner,
        addresses: list[bytes],
        rank: int,
        sends: bool,
        store_of: Callable[[KvPart, int], BlockStore],
        timeout_s: float,
    ) -> None:
        """`store_of` gives a part of this rank's pool, for a grain."""
        self._planner = planner
        self._endpoints: dict[Route, RouteEndpoint] = {}
        side = SENDER_RANK if sends else RECEIVER_RANK
        own = {
            route: address
            for route, address in zip(planner.routes, addresses, strict=True)
            if route[side] == rank
        }
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            for address in own.values():
                on_failure.callback(transport.forget, address)
            for route, address in own.items():
                store = store_of(route.part, planner.grain)
                staging_bytes = planner.staging_bytes(route)
                self._endpoints[route] = RouteEndpoint(
                    transport, address, route, side, store, staging_bytes, timeout_s
                )
            on_failure.pop_all()

    def post(self, transfer: Transfer) -> list[Future[None]]:
        sizes = {
            endpoint: self._planner.bytes_on(route, transfer.piece)
            for route, endpoint in self._endpoints.items()
        }
        return [
            endpoint.post(transfer, num_bytes) for endpoint, num_bytes in sizes.items() if num_bytes
        ]

    def drop(self, sequence_number: int) -> None:
        for endpoint in self._endpoints.values():
            endpoint.drop(sequence_number)

    def close(self) -> None:
        for endpoint in self._endpoints.values():
            endpoint.close()
