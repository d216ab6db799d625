"""The address that a cluster tells other machines."""

import socket

import pytest

from orchestrator.utils.addresses import advertised_address


@pytest.mark.parametrize(
    ("host", "node", "expected"),
    [
        ("0.0.0.0", "192.0.2.7", "192.0.2.7:80"),
        ("::", "2001:db8::7", "[2001:db8::7]:80"),
        ("::", "192.0.2.7", f"{socket.gethostname()}:80"),
        ("0.0.0.0", None, "127.0.0.1:80"),
        ("127.0.0.1", "192.0.2.7", "127.0.0.1:80"),
        ("front.example", "192.0.2.7", "front.example:80"),
    ],
)
def test_only_a_wildcard_becomes_the_nodes_address(host, node, expected):
    assert advertised_address(host, 80, node) == expected
