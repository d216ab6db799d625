"""Internal: the API key and TLS settings, as a caller shows them."""

import os
import re
import ssl
from pathlib import Path

import grpc

from baton.errors import ConfigError

API_KEY_VARIABLE = "BATON_API_KEY"

# A wish for no key, or what stands in a file where a key was to be filled in.
_NO_KEY = re.compile(r"true|false|yes|no|on|off|none|null|0|1", re.IGNORECASE)
_PLACEHOLDER = re.compile(
    r"\$\{\w+\}|\$\(.*\)|\{\{.*\}\}|%\w+%|\$env:\w+|os\.environ/\w+|<.*>|change[-_]?me",
    re.IGNORECASE,
)


def refuse_placeholder_key(key: str, source: str) -> None:
    """Refuses a server's key that anyone could guess, because its writer meant something else."""
    if _NO_KEY.fullmatch(key):
        raise ConfigError(f"{source} takes the key itself; leave it out for a server with no key")
    if _PLACEHOLDER.fullmatch(key):
        raise ConfigError(
            f"{source} has a placeholder that nothing filled in: "
            "give the key, or in a cluster file write ${NAME}"
        )


def require_usable_key(key: str, source: str) -> None:
    if not re.fullmatch(r"[!-~]{1,1024}", key):
        raise ConfigError(
            f"{source} must be 1 to 1024 printable ASCII characters, with no space or line end"
        )


def build_auth_metadata(api_key: str | None) -> list[tuple[str, str]]:
    key = api_key or os.environ.get(API_KEY_VARIABLE)
    if not key:
        return []
    require_usable_key(key, "the API key" if api_key else API_KEY_VARIABLE)
    return [("authorization", f"Bearer {key}")]


def without_key(text: str, key: str | None) -> str:
    """The text with the key hidden, for a message that quotes what someone else wrote."""
    if not key:
        return text
    # Not inside a word, or a placeholder such as "x" would make the message unreadable.
    return re.sub(rf"(?<![A-Za-z]){re.escape(key)}(?![A-Za-z])", "(hidden)", text)


def load_tls_credentials(ca_file: str | os.PathLike[str] | None) -> grpc.ChannelCredentials:
    """With no file, they trust the public authorities."""
    if ca_file is None:
        return grpc.ssl_channel_credentials()
    ca_file = Path(ca_file).expanduser()
    try:
        authorities = ca_file.read_text("utf-8-sig", errors="replace").encode()
        # gRPC would only fail to connect
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(ca_file)
    except ssl.SSLError as error:
        raise ConfigError(
            f"the CA file {ca_file} holds no PEM certificate, or a damaged one"
        ) from error
    except OSError as error:
        raise ConfigError(f"cannot read the CA file {ca_file}: {error.strerror}") from error
    return grpc.ssl_channel_credentials(authorities)
