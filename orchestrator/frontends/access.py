"""Access control for both ports: the API key, who may administer the cluster, and TLS."""

import base64
import hashlib
import hmac
import logging
import os
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn, Self

from baton.config import ClusterConfig
from baton.credentials import API_KEY_VARIABLE, refuse_placeholder_key, require_usable_key
from baton.errors import AccessError, ConfigError
from orchestrator.frontends.browser_policy import BrowserPolicy
from orchestrator.utils.addresses import is_loopback

log = logging.getLogger("baton")

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----\s([A-Za-z0-9+/=\s]+)-----END")
# The kinds of key that gRPC can serve. Each has its DER object identifier, which appears in a
# certificate only if the certificate has such a key.
_KEY_KIND_OIDS = {
    "RSA": "06092a864886f70d010101",
    "P-256": "06082a8648ce3d030107",
    "P-384": "06052b81040022",
}


@dataclass(frozen=True)
class TlsCredentials:
    """The server's certificate and key: an SSL context for HTTP, and PEM bytes for gRPC."""

    context: ssl.SSLContext
    certificate_chain: bytes
    private_key: bytes = field(repr=False)

    @classmethod
    def load(cls, certfile: Path, keyfile: Path) -> Self:
        """Reads the two PEM files. Raises ConfigError unless both ports can serve them."""
        chain = _read_pem("ssl_certfile", certfile)
        key = _read_pem("ssl_keyfile", keyfile)
        certificate = _CERTIFICATE.search(chain)
        if not certificate:
            raise ConfigError(
                f"ssl_certfile {certfile} holds no PEM certificate (-----BEGIN CERTIFICATE-----)"
            )
        if b"PRIVATE KEY-----" not in key:
            raise ConfigError(
                f"ssl_keyfile {keyfile} holds no PEM key (-----BEGIN PRIVATE KEY-----)"
            )

        # Without this callback, OpenSSL would ask for the password on the terminal.
        def refuse_password() -> NoReturn:
            raise ConfigError(
                f"ssl_keyfile {keyfile} is encrypted; Baton needs it without a password"
            )

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(certfile, keyfile, refuse_password)
        except ssl.SSLError as error:
            raise ConfigError(
                f"ssl_certfile {certfile} and ssl_keyfile {keyfile} are not a PEM certificate and "
                f"its key: {error}"
            ) from error
        der = base64.b64decode(certificate[1])
        if not any(bytes.fromhex(oid) in der for oid in _KEY_KIND_OIDS.values()):
            raise ConfigError(
                f"ssl_certfile {certfile} has a kind of key that gRPC cannot serve: "
                f"use one of {', '.join(_KEY_KIND_OIDS)}"
            )
        return cls(context, chain, key)


@dataclass(frozen=True)
class AccessPolicy:
    """The server's access settings, and the checks that both front ends make on a caller."""

    api_key: str | None = field(default=None, repr=False)
    tls: TlsCredentials | None = None
    is_exposed: bool = False  # bound beyond loopback
    browser_policy: BrowserPolicy = field(default_factory=BrowserPolicy)

    @classmethod
    def from_config(cls, config: ClusterConfig) -> Self:
        """Builds the policy from the config and the environment.

        Raises ConfigError for an unusable setting, and for a server that would listen beyond
        loopback with neither an API key nor `allow_anonymous`.
        """
        key = config.api_key or os.environ.get(API_KEY_VARIABLE)
        # An empty variable is refused: it is more likely a missing secret than a wish for no key.
        if key is not None:
            source = "api_key" if config.api_key else API_KEY_VARIABLE
            require_usable_key(key, source)
            refuse_placeholder_key(key, source)
        is_exposed = not is_loopback(config.hostname)
        if is_exposed and key is None and not config.allow_anonymous:
            raise ConfigError(
                f"listening on {config.hostname} with no API key would let anyone who can reach "
                f"this machine use the model: set {API_KEY_VARIABLE} or api_key, or ask for that "
                "with --allow-anonymous (allow_anonymous: true)"
            )
        pem_files = [
            Path(path).expanduser() for path in (config.ssl_certfile, config.ssl_keyfile) if path
        ]
        return cls(
            api_key=key,
            tls=TlsCredentials.load(*pem_files) if pem_files else None,
            is_exposed=is_exposed,
            browser_policy=BrowserPolicy.from_config(config),
        )

    def warn_if_exposed(self) -> None:
        """Logs a warning if the server listens beyond loopback with no API key, or with no TLS."""
        if self.is_exposed and self.api_key is None:
            log.warning(
                "Anyone who can reach the ports can use the model, and `baton drain` and "
                "`baton scale` are refused: set %s to change both",
                API_KEY_VARIABLE,
            )
        elif self.is_exposed and self.tls is None:
            log.warning(
                "The API key and the prompts travel in the clear: "
                "set ssl_certfile and ssl_keyfile for TLS"
            )

    def require_key(self, authorization: str | None) -> None:
        """Raises AccessError if the server has a key and this Authorization header lacks it."""
        if self.api_key is None:
            return
        scheme, _, sent_key = (authorization or "").partition(" ")
        if scheme.lower() != "bearer":
            raise AccessError(
                "this server needs an API key: send `Authorization: Bearer KEY`, "
                f"or set {API_KEY_VARIABLE} for Baton's own clients"
            )
        if not hmac.compare_digest(_digest(sent_key.strip()), _digest(self.api_key)):
            raise AccessError("the API key is wrong")

    def require_grpc_caller(self, metadata: Mapping[str, str]) -> None:
        """Checks a gRPC call's API key or, if the server has none, that no browser sent the call.

        Under TLS a browser speaks HTTP/2, and gRPC treats its POST as a call whatever the content
        type.
        """
        self.require_key(metadata.get("authorization"))
        if self.api_key is None and "origin" in metadata:
            raise AccessError(
                "this server has no API key, so a web page may not call its gRPC port: "
                "use the HTTP port"
            )

    def require_administration(self) -> None:
        """Raises AccessError if administrative calls, such as drain and scale, are disabled.

        This does not check the key: the caller must already have passed `require_key`.
        """
        if self.is_exposed and self.api_key is None:
            raise AccessError(
                "this server listens beyond loopback with no API key, so it takes no "
                f"administration: start it with {API_KEY_VARIABLE} or api_key set, and send that "
                "key. SIGTERM still drains it."
            )


def check_access_settings(config: ClusterConfig) -> None:
    """Checks the access settings as far as the cluster file alone decides them.

    The API key and the certificate may exist only on the machine that will serve the file, so a
    missing key is only a warning, and the certificate is not read.
    """
    if config.api_key:
        require_usable_key(config.api_key, "api_key")
    BrowserPolicy.from_config(config)
    has_key = config.api_key or os.environ.get(API_KEY_VARIABLE)
    if not (has_key or config.allow_anonymous or is_loopback(config.hostname)):
        log.warning(
            "hostname is %s, so `baton serve` will need %s or allow_anonymous",
            config.hostname,
            API_KEY_VARIABLE,
        )


def _digest(key: str) -> bytes:
    """Hashes a key to a fixed length, so that comparing keys does not reveal the real length."""
    return hashlib.sha256(key.encode(errors="backslashreplace")).digest()


def _read_pem(setting: str, path: Path) -> bytes:
    try:
        return path.read_text("utf-8-sig", errors="replace").encode()
    except OSError as error:
        raise ConfigError(f"cannot read {setting} {path}: {error.strerror}") from None
