"""The HTTP port's policy for browsers: allowed hosts, allowed origins and CORS headers.

A browser lets any page post to loopback or to a private network. The page can also read the
responses if it points its own domain at the server's address (DNS rebinding). The `Origin` header
reveals the first attack, and the `Host` header the second.
"""

import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from baton.config import ClusterConfig
from baton.errors import ConfigError
from orchestrator.frontends.openai.errors import HttpError
from orchestrator.frontends.openai.json_errors import quoted

_ANY = "*"
_NAME = r"[a-z0-9_-]+(?:\.[a-z0-9_-]+)*"
_IP_ADDRESS = re.compile(r"[0-9.]+|\[[0-9a-f:.]+\]")
_HOST_AND_PORT = re.compile(rf"(?P<name>{_NAME}|\[[0-9a-f:.]+\])\.?(?::(?P<port>[0-9]{{1,5}}))?")
_HOST_SETTING = re.compile(rf"\*|(?:\*\.)?{_NAME}|\[[0-9a-f:.]+\]|[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*")
_DEFAULT_PORTS = {"http": "80", "https": "443"}
_LOCAL_NAMES = frozenset({"localhost", "*.localhost"})
# Nobody can register a name under these domains. Kubernetes, Docker and the clouds use them.
_PRIVATE_NAMES = frozenset({"*.local", "*.internal", "*.svc", "*.home.arpa", "*.localdomain"})

_EXPOSED_HEADERS = "X-Request-Id, Retry-After, x-should-retry, WWW-Authenticate, Allow"
_HEADER_NAMES = re.compile(r"[\w!#$%&'*+.^`|~, -]+", re.ASCII)
_PREFLIGHT_MAX_AGE_S = 600


@dataclass(frozen=True)
class BrowserPolicy:
    """The host names that the server answers to, and the web origins that may call it.

    The defaults allow only localhost and IP addresses, and no page but the server's own.
    """

    allowed_hosts: frozenset[str] = _LOCAL_NAMES  # each is a name, `*.domain` or `*`
    allowed_origins: frozenset[str] = frozenset()  # each is as a browser sends it, or `*`
    allows_dotless_names: bool = False

    @classmethod
    def from_config(cls, config: ClusterConfig) -> Self:
        """Builds the policy. Raises ConfigError for an entry that no request could match."""
        hosts = {
            *_LOCAL_NAMES,
            _canonical_host(config.hostname),
            *map(_parse_allowed_host, config.allowed_hosts),
        }
        # `allow_anonymous` trusts the local network, and so the names that only it can resolve.
        if config.allow_anonymous:
            hosts |= {*_PRIVATE_NAMES, _canonical_host(socket.gethostname())}
        return cls(
            allowed_hosts=frozenset(hosts),
            allowed_origins=frozenset(map(_parse_allowed_origin, config.allowed_origins)),
            allows_dotless_names=config.allow_anonymous,
        )

    def require_allowed(self, method: str, headers: Mapping[str, str]) -> None:
        """Raises a 403 for a request that a foreign web page may have sent.

        A server that has an API key does not need this check.
        """
        host = headers.get("Host")
        if host and not self._allows_host(host):  # a browser always sends one
            raise HttpError(
                403,
                f"this server has no API key, so it does not answer to the name {quoted(host)} in "
                "the Host header: use localhost or an IP address, or add the name to the server's "
                "allowed_hosts",
                "host_not_allowed",
            )
        if _is_from_another_page(method, headers):
            self._require_allowed_origin(headers)

    def preflight_headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        """Returns the headers that a CORS preflight gets in addition to `cors_headers`.

        Raises a 403 for an origin that is not allowed.
        """
        self._require_allowed_origin(headers)
        response_headers = {
            "Access-Control-Allow-Methods": "GET, POST",
            "Access-Control-Max-Age": str(_PREFLIGHT_MAX_AGE_S),
        }
        requested_headers = headers.get("Access-Control-Request-Headers", "")
        # The headers are allowed by name, since `*` would not cover Authorization.
        if _HEADER_NAMES.fullmatch(requested_headers):
            response_headers["Access-Control-Allow-Headers"] = requested_headers
        if "Access-Control-Request-Private-Network" in headers:
            response_headers["Access-Control-Allow-Private-Network"] = "true"
        return response_headers

    def cors_headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        """Returns the response headers that let an allowed page read the response."""
        if not self.allowed_origins:
            return {}
        response_headers = {"Vary": "Origin"}
        if self._allows_origin(headers.get("Origin")):
            origin = _ANY if _ANY in self.allowed_origins else headers["Origin"]
            response_headers["Access-Control-Allow-Origin"] = origin
            response_headers["Access-Control-Expose-Headers"] = _EXPOSED_HEADERS
        return response_headers

    def _allows_host(self, host: str) -> bool:
        if _ANY in self.allowed_hosts:
            return True
        parts = _HOST_AND_PORT.fullmatch(host.lower())
        if parts is None:
            return False
        name = parts["name"]
        if name in self.allowed_hosts or _IP_ADDRESS.fullmatch(name):
            return True
        if "." not in name:
            return self.allows_dotless_names
        wildcards = (entry for entry in self.allowed_hosts if entry.startswith("*."))
        return any(name.endswith(wildcard.removeprefix("*")) for wildcard in wildcards)

    def _allows_origin(self, origin: str | None) -> bool:
        if origin is None:
            return False
        return _ANY in self.allowed_origins or origin.lower() in self.allowed_origins

    def _require_allowed_origin(self, headers: Mapping[str, str]) -> None:
        origin = headers.get("Origin")
        if self._allows_origin(origin):
            return
        if origin is None:
            message = (
                "another web page sent this request with no Origin header: "
                "use fetch() from an allowed origin"
            )
        elif origin == "null":
            message = (
                "a local file or a sandboxed page sent this request: "
                "serve it from one of the allowed_origins"
            )
        else:
            message = (
                f"the web page at {quoted(origin)} may not call this server: "
                "add it to its allowed_origins"
            )
        raise HttpError(403, message, "origin_not_allowed")


def is_preflight(method: str, headers: Mapping[str, str]) -> bool:
    return (
        method == "OPTIONS" and "Origin" in headers and "Access-Control-Request-Method" in headers
    )


def _is_from_another_page(method: str, headers: Mapping[str, str]) -> bool:
    """Returns whether a browser sent the request for a page that this server did not serve.

    No script can set the headers that this reads. Browsers send `Sec-Fetch-Site` only to HTTPS and
    to loopback, and `Origin` with every POST. `Sec-Fetch-Site` is checked first, because it stays
    right behind a proxy that rewrites `Host`.
    """
    site = headers.get("Sec-Fetch-Site")
    origin = headers.get("Origin")
    if site == "same-origin":
        return False
    if site in ("cross-site", "same-site"):
        is_followed_link = (
            method == "GET" and origin is None and headers.get("Sec-Fetch-Dest") == "document"
        )
        return not is_followed_link
    if origin is None:
        return False
    host = headers.get("Host", "")
    # Either scheme counts as the server's own, since a proxy may have terminated TLS.
    own_origins = {_canonical_origin(scheme, host) for scheme in _DEFAULT_PORTS}
    return origin.lower() not in own_origins


def _canonical_origin(scheme: str, host: str) -> str | None:
    """Returns the origin as a browser writes it, or None if `host` is malformed.

    A browser uses lower case, and leaves out the scheme's default port.
    """
    parts = _HOST_AND_PORT.fullmatch(host.lower())
    if parts is None:
        return None
    if parts["port"] in (None, _DEFAULT_PORTS.get(scheme)):
        return f"{scheme}://{parts['name']}"
    return f"{scheme}://{parts['name']}:{parts['port']}"


def _canonical_host(name: str) -> str:
    return name.lower().removesuffix(".")


def _parse_allowed_host(entry: str) -> str:
    name = _canonical_host(entry)
    if not _HOST_SETTING.fullmatch(name):
        raise ConfigError(
            f"allowed_hosts has {entry!r}, which is not a host's name: write it in ASCII with no "
            "scheme, port or path, as in llm.example.com or '*.example.com', or write '*' for "
            "every name"
        )
    return name


def _parse_allowed_origin(entry: str) -> str:
    if entry == _ANY:
        return entry
    parts = re.fullmatch(r"([a-z][a-z0-9+.-]*)://([^/]+)/?", entry.lower())
    origin = _canonical_origin(parts[1], parts[2]) if parts else None
    if origin is None:
        raise ConfigError(
            f"allowed_origins has {entry!r}, which is not an origin: write a scheme, an ASCII host "
            "and perhaps a port, with no path or wildcard, as in http://localhost:3000, or write "
            "'*' for every page"
        )
    return origin
