"""Carries gloo's rendezvous. torch's TCPStore would look every address up in the DNS."""

import json
import socket
import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any

from torch.distributed import Store


class SocketStore(Store):
    """Rank 0 has a socket to each of the others, and passes on what they set."""

    def __init__(self, peers: list[socket.socket], timeout_s: float) -> None:
        super().__init__()
        self._peers = peers
        self._values: dict[str, bytes] = {}
        self._changed = threading.Condition()
        self._has_lost_a_peer = False
        self._listeners = [
            threading.Thread(target=self._listen, args=(peer,), daemon=True) for peer in peers
        ]
        for peer in peers:
            peer.settimeout(timeout_s)
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        for listener in self._listeners:
            listener.start()

    def set(self, key: str, value: Any) -> None:
        self._spread(key, bytes(value), source=None)

    def get(self, key: str) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: key in self._values or self._has_lost_a_peer)
            if key not in self._values:
                raise ConnectionError("a rank left, or said nothing")
            return self._values[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def meet(self, rank: int, size: int) -> None:
        """No rank may close its socket while another could still need it."""
        if rank == 0:
            self.wait([f"done/{other}" for other in range(1, size)])
        self.set(f"done/{rank}", b"")
        self.get("done/0")
        for peer in self._peers:
            with suppress(OSError):
                peer.shutdown(socket.SHUT_WR)
        for listener in self._listeners:
            listener.join()

    def _spread(self, key: str, value: bytes, source: socket.socket | None) -> None:
        with self._changed:
            self._values[key] = value
            self._changed.notify_all()
            for peer in self._peers:
                if peer is not source:
                    peer.sendall(json.dumps([key, value.hex()]).encode() + b"\n")

    def _listen(self, peer: socket.socket) -> None:
        with suppress(OSError, ValueError), peer.makefile("rb") as lines:
            for key, value in map(json.loads, lines):
                self._spread(key, bytes.fromhex(value), peer)
        with self._changed:
            self._has_lost_a_peer = True
            self._changed.notify_all()
