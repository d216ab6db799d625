"""The key-value store through which gloo's ranks exchange their addresses as they connect.

It replaces torch's TCPStore, which would look every address up in the DNS.
"""

import json
import socket
import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any

from torch.distributed import Store


class SocketStore(Store):
    """A torch.distributed Store over connected sockets, of which every rank keeps a full copy.

    Rank 0 has a socket to each of the other ranks, and forwards what one sets to the rest.
    """

    def __init__(self, peers: list[socket.socket], timeout_s: float) -> None:
        super().__init__()
        self._peers = peers
        self._values: dict[str, bytes] = {}
        self._changed = threading.Condition()
        self._has_lost_a_peer = False
        self._readers = [
            threading.Thread(target=self._read_from_peer, args=(peer,), daemon=True)
            for peer in peers
        ]
        for peer in peers:
            peer.settimeout(timeout_s)
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        for reader in self._readers:
            reader.start()

    def set(self, key: str, value: Any) -> None:
        self._store_and_forward(key, bytes(value), source=None)

    def get(self, key: str) -> bytes:
        """Waits for a key's value. Raises ConnectionError if a peer is lost or times out first."""
        with self._changed:
            self._changed.wait_for(lambda: key in self._values or self._has_lost_a_peer)
            if key not in self._values:
                raise ConnectionError("a rank left, or said nothing")
            return self._values[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def finish(self, rank: int, size: int) -> None:
        """Waits until every rank is done with the store, and then ends the reader threads.

        Without this barrier, a rank could close its socket while another still needs it.
        """
        if rank == 0:
            self.wait([f"done/{other}" for other in range(1, size)])
        self.set(f"done/{rank}", b"")
        self.get("done/0")
        for peer in self._peers:
            with suppress(OSError):
                peer.shutdown(socket.SHUT_WR)
        for reader in self._readers:
            reader.join()

    def _store_and_forward(self, key: str, value: bytes, source: socket.socket | None) -> None:
        """Stores a value, and sends it as a line of JSON to every peer but its `source`."""
        with self._changed:
            self._values[key] = value
            self._changed.notify_all()
            for peer in self._peers:
                if peer is not source:
                    peer.sendall(json.dumps([key, value.hex()]).encode() + b"\n")

    def _read_from_peer(self, peer: socket.socket) -> None:
        with suppress(OSError, ValueError), peer.makefile("rb") as lines:
            for key, value in map(json.loads, lines):
                self._store_and_forward(key, bytes.fromhex(value), peer)
        with self._changed:
            self._has_lost_a_peer = True
            self._changed.notify_all()
