"""Who may call, who may administer, and the certificate of both ports."""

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
# The keys that gRPC can serve, by the DER object identifier that a certificate has only beside such a key.
_KEY_KINDS = {
    "RSA": "06092a864886f70d010101",
    "P-256": "06082a8648ce3d030107",
    "P-384": "06052b81040022",
}


@dataclass(frozen=True)
class Tls:
    context: ssl.SSLContext
    certificate_chain: bytes
    private_key: bytes = field(repr=False)

    @classmethod
    def load(cls, certfile: Path, keyfile: Path) -> Self:
        chain = _read("ssl_certfile", certfile)
        key = _read("ssl_keyfile", keyfile)
        if not (certificate := _CERTIFICATE.search(chain)):
            raise ConfigError(
                f"ssl_certfile {certfile} holds no PEM certificate (-----BEGIN CERTIFICATE-----)"
            )
        if b"PRIVATE KEY-----" not in key:
            raise ConfigError(
                f"ssl_keyfile {keyfile} holds no PEM key (-----BEGIN PRIVATE KEY-----)"
            )

        def refuse_password() -> NoReturn:  # or OpenSSL would ask on the terminal
            raise ConfigError(
                f"ssl_keyfile {keyfile} is encrypted; Baton needs it without a password"
            )

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(certfile, keyfile, refuse_password)
        except ssl.SSLError as error:
            raise ConfigError(
                f"ssl_certfile {certfile} and ssl_keyfile {keyfile} are not a PEM certificate and its key: {error}"
            ) from error
        if not any(
            bytes.fromhex(kind) in base64.b64decode(certificate[1]) for kind in _KEY_KINDS.values()
        ):
            raise ConfigError(
                f"ssl_certfile {certfile} has a kind of key that gRPC cannot serve: use one of {', '.join(_KEY_KINDS)}"
            )
        return cls(context, chain, key)


@dataclass(frozen=True)
class Access:
    api_key: str | None = field(default=None, repr=False)
    tls: Tls | None = None
    is_exposed: bool = False  # bound beyond loopback
    browsers: BrowserPolicy = field(default_factory=BrowserPolicy)

    @classmethod
    def from_config(cls, config: ClusterConfig) -> Self:
        """Raises ConfigError for an unusable setting, and for a server that nobody meant to open to a network."""
        key = config.api_key or os.environ.get(API_KEY_VARIABLE)
        # an empty variable is more likely a secret that went missing than a wish for no key
        if key is not None:
            source = "api_key" if config.api_key else API_KEY_VARIABLE
            require_usable_key(key, source)
            refuse_placeholder_key(key, source)
        is_exposed = not is_loopback(config.hostname)
        if is_exposed and key is None and not config.allow_anonymous:
            raise ConfigError(
                f"listening on {config.hostname} with no API key would let anyone who can reach this machine use the "
                f"model: set {API_KEY_VARIABLE} or api_key, or ask for that with --allow-anonymous "
                "(allow_anonymous: true)"
            )
        pems = [
            Path(each).expanduser() for each in (config.ssl_certfile, config.ssl_keyfile) if each
        ]
        tls = Tls.load(*pems) if pems else None
        return cls(key, tls, is_exposed, BrowserPolicy.from_config(config))

    def warn_of_exposure(self) -> None:
        if self.is_exposed and self.api_key is None:
            log.warning(
                "Anyone who can reach the ports can use the model, and `baton drain` and `baton scale` are refused: "
                "set %s to change both",
                API_KEY_VARIABLE,
            )
        elif self.is_exposed and self.tls is None:
            log.warning(
                "The API key and the prompts travel in the clear: set ssl_certfile and ssl_keyfile for TLS"
            )

    def require_key(self, authorization: str | None) -> None:
        if self.api_key is None:
            return
        scheme, _, shown = (authorization or "").partition(" ")
        if scheme.lower() != "bearer":
            raise AccessError(
                "this server needs an API key: send `Authorization: Bearer KEY`, "
                f"or set {API_KEY_VARIABLE} for Baton's own clients"
            )
        if not hmac.compare_digest(_digest(shown.strip()), _digest(self.api_key)):
            raise AccessError("the API key is wrong")

    def require_grpc_caller(self, metadata: Mapping[str, str]) -> None:
        """Checks the key or, with none, that no browser sent the call.

        Under TLS a browser speaks HTTP/2, and gRPC takes its POST for a call whatever the content type.
        """
        self.require_key(metadata.get("authorization"))
        if self.api_key is None and "origin" in metadata:
            raise AccessError(
                "this server has no API key, so a web page may not call its gRPC port: use the HTTP port"
            )

    def require_administration(self) -> None:
        """For a caller that has passed `require_key`."""
        if self.is_exposed and self.api_key is None:
            raise AccessError(
                "this server listens beyond loopback with no API key, so it takes no administration: start it with "
                f"{API_KEY_VARIABLE} or api_key set, and send that key. SIGTERM still drains it."
            )


def check_access_settings(config: ClusterConfig) -> None:
    """Checks what a cluster file alone decides. Its key and its certificate may exist only where it will be served."""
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
    """Of one length, so that the comparison does not give the key's away."""
    return hashlib.sha256(key.encode(errors="backslashreplace")).digest()


def _read(setting: str, path: Path) -> bytes:
    try:
        return path.read_text("utf-8-sig", errors="replace").encode()
    except OSError as error:
        raise ConfigError(f"cannot read {setting} {path}: {error.strerror}") from None
