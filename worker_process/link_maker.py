"""Makes a worker's ends of its links."""

from dataclasses import dataclass

from baton.messages import LinkName
from kv_transfer.link import Link
from kv_transfer.transport import RECEIVER_RANK, SENDER_RANK, Transport


@dataclass(frozen=True)
class LinkMaker:
    worker_name: str
    transport: Transport
    staging_bytes: int
    timeout_s: float

    def connect(self, link: LinkName, address: bytes) -> Link:
        """Waits for the other end. The sender got `address` from its transport."""
        rank = SENDER_RANK if link.sender == self.worker_name else RECEIVER_RANK
        return Link(self.transport, address, rank, link.epoch, self.staging_bytes, self.timeout_s)
