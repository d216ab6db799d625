"""Formats and checks the addresses that a cluster listens on."""

import ipaddress
import socket

from baton.config import ClusterConfig
from baton.errors import ConfigError

_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def join_address(host: str, port: int) -> str:
    """Returns HOST:PORT, with an IPv6 host in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def local_address(host: str, port: int) -> str:
    """Returns where a client on this machine finds a server that listens on `host`."""
    return join_address(_LOOPBACK_OF_WILDCARD.get(host, host), port)


def advertised_address(host: str, port: int, node: str | None) -> str:
    """Returns where other machines find a server that listens on `host`.

    `node` is this node's address on a Ray cluster, if any. It stands in for a wildcard host.
    """
    if node is None or host not in _LOOPBACK_OF_WILDCARD:
        return local_address(host, port)
    is_same_family = (":" in node) == (":" in host)  # HTTP listens in the wildcard's family alone
    return join_address(node if is_same_family else socket.gethostname(), port)


def is_loopback(host: str) -> bool:
    """Says whether `host` resolves to loopback addresses only. False if it does not resolve."""
    try:
        addresses = [sockaddr[0] for *_, sockaddr in socket.getaddrinfo(host, None)]
        return all(ipaddress.ip_address(address).is_loopback for address in addresses)
    except (OSError, ValueError):
        return False


def require_free_ports(config: ClusterConfig) -> None:
    """Raises ConfigError unless both the HTTP and the gRPC port can be bound now."""
    host = config.hostname
    for setting, port in (("port", config.port), ("grpc_port", config.grpc_port)):
        try:
            family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
            socket.create_server((host, port), family=family).close()
        except (OSError, UnicodeError) as error:
            raise ConfigError(
                f"cannot listen on {join_address(host, port)} ({setting}): {error}"
            ) from error
