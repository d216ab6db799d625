"""Which host names and which web pages may reach the HTTP port, and the CORS headers of the pages that may.

A browser lets any page post to loopback or to a private network. The page can also read the answers if it points its
own domain at the server's address (DNS rebinding). `Origin` shows the first, and `Host` the second.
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
# Nobody can register a name under these, and Kubernetes, Docker and the clouds name their machines there.
_PRIVATE_NAMES = frozenset({"*.local", "*.internal", "*.svc", "*.home.arpa", "*.localdomain"})

_EXPOSED_HEADERS = "X-Request-Id, Retry-After, x-should-retry, WWW-Authenticate, Allow"
_HEADER_NAMES = re.compile(r"[\w!#$%&'*+.^`|~, -]+", re.ASCII)
_PREFLIGHT_MAX_AGE_S = 600


@dataclass(frozen=True)
class BrowserPolicy:
    """With its defaults, it admits only localhost and IP addresses, and no page but the server's own."""

    hosts: frozenset[str] = _LOCAL_NAMES  # each is a name, `*.domain` or `*`
    origins: frozenset[str] = frozenset()  # each is as a browser sends it, or `*`
    allows_dotless_names: bool = False

    @classmethod
    def from_config(cls, config: ClusterConfig) -> Self:
        """Raises ConfigError for an entry of `allowed_hosts` or `allowed_origins` that no request could match."""
        hosts = {
            *_LOCAL_NAMES,
            _canonical(config.hostname),
            *map(_host_setting, config.allowed_hosts),
        }
        # the local network is trusted then, so the names that only it can resolve are too
        if config.allow_anonymous:
            hosts |= {*_PRIVATE_NAMES, _canonical(socket.gethostname())}
        origins = map(_origin_setting, config.allowed_origins)
        return cls(
            frozenset(hosts), frozenset(origins), allows_dotless_names=config.allow_anonymous
        )

    def require_allowed(self, method: str, headers: Mapping[str, str]) -> None:
        """Refuses a request that a foreign web page may have sent. A server that has a key needs no such check."""
        host = headers.get("Host")
        if host and not self._allows_host(host):  # a browser always sends one
            raise HttpError(
                403,
                f"this server has no API key, so it does not answer to the name {quoted(host)} in the Host header: "
                "use localhost or an IP address, or add the name to the server's allowed_hosts",
                "host_not_allowed",
            )
        if _is_from_another_page(method, headers):
            self._require_allowed_origin(headers)

    def preflight_headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        """What a CORS preflight is answered with, beside `cors_headers`. Refuses an origin that is not allowed."""
        self._require_allowed_origin(headers)
        answer = {
            "Access-Control-Allow-Methods": "GET, POST",
            "Access-Control-Max-Age": str(_PREFLIGHT_MAX_AGE_S),
        }
        asked_for = headers.get("Access-Control-Request-Headers", "")
        if _HEADER_NAMES.fullmatch(asked_for):  # by name, since `*` would not cover Authorization
            answer["Access-Control-Allow-Headers"] = asked_for
        if "Access-Control-Request-Private-Network" in headers:
            answer["Access-Control-Allow-Private-Network"] = "true"
        return answer

    def cors_headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        """What lets an allowed page read the response to a request that has these headers."""
        if not self.origins:
            return {}
        answer = {"Vary": "Origin"}
        if self._allows_origin(headers.get("Origin")):
            answer["Access-Control-Allow-Origin"] = (
                _ANY if _ANY in self.origins else headers["Origin"]
            )
            answer["Access-Control-Expose-Headers"] = _EXPOSED_HEADERS
        return answer

    def _allows_host(self, host: str) -> bool:
        if _ANY in self.hosts:
            return True
        parts = _HOST_AND_PORT.fullmatch(host.lower())
        if parts is None:
            return False
        name = parts["name"]
        if name in self.hosts or _IP_ADDRESS.fullmatch(name):
            return True
        if "." not in name:
            return self.allows_dotless_names
        return any(
            name.endswith(each.removeprefix("*")) for each in self.hosts if each.startswith("*.")
        )

    def _allows_origin(self, origin: str | None) -> bool:
        return origin is not None and (_ANY in self.origins or origin.lower() in self.origins)

    def _require_allowed_origin(self, headers: Mapping[str, str]) -> None:
        origin = headers.get("Origin")
        if self._allows_origin(origin):
            return
        if origin is None:
            message = "another web page sent this request with no Origin header: use fetch() from an allowed origin"
        elif origin == "null":
            message = "a local file or a sandboxed page sent this request: serve it from one of the allowed_origins"
        else:
            message = f"the web page at {quoted(origin)} may not call this server: add it to its allowed_origins"
        raise HttpError(403, message, "origin_not_allowed")


def is_preflight(method: str, headers: Mapping[str, str]) -> bool:
    return (
        method == "OPTIONS" and "Origin" in headers and "Access-Control-Request-Method" in headers
    )


def _is_from_another_page(method: str, headers: Mapping[str, str]) -> bool:
    """Whether a browser sent the request for a page that this server did not serve.

    No script can set these headers. Browsers send `Sec-Fetch-Site` only to HTTPS and to loopback, and `Origin` with
    every POST. The first is still right behind a proxy that rewrites `Host`.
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
    # a proxy may have ended the TLS
    own_origins = {_origin(scheme, host) for scheme in _DEFAULT_PORTS}
    return origin.lower() not in own_origins


def _origin(scheme: str, host: str) -> str | None:
    """The origin as a browser writes it, in lower case and with no default port. None if `host` is malformed."""
    parts = _HOST_AND_PORT.fullmatch(host.lower())
    if parts is None:
        return None
    if parts["port"] in (None, _DEFAULT_PORTS.get(scheme)):
        return f"{scheme}://{parts['name']}"
    return f"{scheme}://{parts['name']}:{parts['port']}"


def _canonical(name: str) -> str:
    return name.lower().removesuffix(".")


def _host_setting(entry: str) -> str:
    name = _canonical(entry)
    if not _HOST_SETTING.fullmatch(name):
        raise ConfigError(
            f"allowed_hosts has {entry!r}, which is not a host's name: write it in ASCII with no scheme, port or path, "
            "as in llm.example.com or '*.example.com', or write '*' for every name"
        )
    return name


def _origin_setting(entry: str) -> str:
    if entry == _ANY:
        return entry
    parts = re.fullmatch(r"([a-z][a-z0-9+.-]*)://([^/]+)/?", entry.lower())
    origin = _origin(parts[1], parts[2]) if parts else None
    if origin is None:
        raise ConfigError(
            f"allowed_origins has {entry!r}, which is not an origin: write a scheme, an ASCII host and perhaps a port, "
            "with no path or wildcard, as in http://localhost:3000, or write '*' for every page"
        )
    return origin
