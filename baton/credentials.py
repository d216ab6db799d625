"""API keys and TLS credentials: checking a key, sending it, and hiding it. Internal."""

import os
import re
import ssl
from pathlib import Path

import grpc

from baton.errors import ConfigError

API_KEY_VARIABLE = "BATON_API_KEY"

# The writer of one of these words wanted to switch the key on or off.
_NO_KEY = re.compile(r"true|false|yes|no|on|off|none|null|0|1", re.IGNORECASE)
# One of these stands in a file where a key was to be filled in.
_PLACEHOLDER = re.compile(
    r"\$\{\w+\}|\$\(.*\)|\{\{.*\}\}|%\w+%|\$env:\w+|os\.environ/\w+|<.*>|change[-_]?me",
    re.IGNORECASE,
)


def refuse_placeholder_key(key: str, source: str) -> None:
    """Raises ConfigError if a server's key is a placeholder, such as `none` or `<YOUR_KEY>`.

    Anyone could guess such a key, and its writer meant something else. `source` names the setting.
    """
    if _NO_KEY.fullmatch(key):
        raise ConfigError(f"{source} takes the key itself; leave it out for a server with no key")
    if _PLACEHOLDER.fullmatch(key):
        raise ConfigError(
            f"{source} has a placeholder that nothing filled in: "
            "give the key, or in a cluster file write ${NAME}"
        )


def require_usable_key(key: str, source: str) -> None:
    """Raises ConfigError unless the key can be sent in a header. `source` names the setting."""
    if not re.fullmatch(r"[!-~]{1,1024}", key):
        raise ConfigError(
            f"{source} must be 1 to 1024 printable ASCII characters, with no space or line end"
        )


def build_auth_metadata(api_key: str | None) -> list[tuple[str, str]]:
    """Returns the gRPC metadata that sends `api_key`, or else BATON_API_KEY, if either is set."""
    key = api_key or os.environ.get(API_KEY_VARIABLE)
    if not key:
        return []
    require_usable_key(key, "the API key" if api_key else API_KEY_VARIABLE)
    return [("authorization", f"Bearer {key}")]


def redact_key(text: str, key: str | None) -> str:
    """Returns the text with the key hidden, for a message that quotes what someone else wrote."""
    if not key:
        return text
    # A match inside a word is left alone, or a key such as "x" would make the message unreadable.
    return re.sub(rf"(?<![A-Za-z]){re.escape(key)}(?![A-Za-z])", "(hidden)", text)


def load_tls_credentials(ca_file: str | os.PathLike[str] | None) -> grpc.ChannelCredentials:
    """Returns credentials that trust the authorities in `ca_file`, or else the public ones."""
    if ca_file is None:
        return grpc.ssl_channel_credentials()
    ca_file = Path(ca_file).expanduser()
    try:
        authorities = ca_file.read_text("utf-8-sig", errors="replace").encode()
        # This checks the file. Given a bad one, gRPC would only fail to connect.
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(ca_file)
    except ssl.SSLError as error:
        raise ConfigError(
            f"the CA file {ca_file} holds no PEM certificate, or a damaged one"
        ) from error
    except OSError as error:
        raise ConfigError(f"cannot read the CA file {ca_file}: {error.strerror}") from error
    return grpc.ssl_channel_credentials(authorities)
