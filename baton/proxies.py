"""Decides which gRPC channels may go through an HTTP proxy. Internal."""

import ipaddress
import os
import re
from contextlib import suppress

from baton.errors import ConfigError

PROXY_VARIABLE = "BATON_PROXY"

_PROXY_URL = re.compile(r"http://([^\s/@]+@)?([\w.-]+|\[[0-9a-fA-F:.]+\])(:[0-9]{1,5})?/?")
_TARGET_SCHEME = re.compile(r"^(dns:(//[^/]*)?/?|ipv[46]:/*)")


def resolve_proxy(proxy: str | None) -> str | None:
    """Returns the checked URL of the proxy that the argument or BATON_PROXY asks for, if any."""
    url = proxy or os.environ.get(PROXY_VARIABLE)
    if not url:
        return None
    # Given any other form, gRPC would connect directly. The URL may hold a password, so the error
    # does not show it.
    if not _PROXY_URL.fullmatch(url):
        source = "proxy" if proxy else PROXY_VARIABLE
        raise ConfigError(f"{source} must be a URL such as http://proxy.example.com:3128")
    return url


def proxy_options(
    target: str, has_tls: bool, proxy: str | None = None
) -> list[tuple[str, int | str]]:
    """Returns the channel options that keep `target` away from a proxy that nobody chose for it.

    Left alone, gRPC sends every channel through `grpc_proxy`, `https_proxy` or `http_proxy`. Such a
    proxy cannot reach this machine's loopback, and it can read the key and the prompts of a channel
    that has no TLS.
    """
    if is_this_machine(_parse_host(target)) or not (has_tls or proxy):
        return [("grpc.enable_http_proxy", 0)]
    return [("grpc.http_proxy", proxy)] if proxy else []


def is_this_machine(host: str) -> bool:
    """Returns whether a name or an IP address always means the local machine. It uses no DNS."""
    name = host.lower().removesuffix(".")
    with suppress(ValueError):
        address = ipaddress.ip_address(name)
        address = getattr(address, "ipv4_mapped", None) or address
        return address.is_loopback or address.is_unspecified
    return name == "localhost" or name.endswith(".localhost")


def _parse_host(target: str) -> str:
    """Returns the host in a gRPC target, such as `host:50051`, `[::1]:50051` or `dns:///host`."""
    address = _TARGET_SCHEME.sub("", target).partition(",")[0]
    if address.startswith("["):
        return address[1:].partition("]")[0]
    return address.partition(":")[0] if address.count(":") == 1 else address
