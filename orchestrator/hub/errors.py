"""Describes a failed call to the Hugging Face Hub, without the credentials that HF_ENDPOINT may hold."""

import logging
import re

_USER_INFO = re.compile(r"(?<=://)[^/\s]*@")
_MAX_CAUSE_CHARS = 400


def without_credentials(text: str) -> str:
    """Removes the user name and the password from each URL in a text."""
    return _USER_INFO.sub("", text)


def hub_failure(error: BaseException, machine: str) -> str:
    """Says what went wrong and what to do. `machine` is the one that made the call."""
    status = None
    while status is None:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if error.__cause__ is None:
            break
        error = error.__cause__
    if status is None:
        return (
            " ".join(without_credentials(str(error)).split())[:_MAX_CAUSE_CHARS]
            or type(error).__name__
        )
    if status not in (401, 403, 404):  # the Hub hides a private repository behind any of these
        return f"the Hub answered with status {status}; try again later"
    return (
        f"the Hub answered with status {status}. Check the name and the revision. If the repository is private or "
        f"gated, set HF_TOKEN to a token that may read it, or run `hf auth login`, on {machine}"
    )


def hide_credentials_in_logs() -> None:
    """huggingface_hub logs the URL of each call that it tries again. Call this once it has been imported."""
    for handler in logging.getLogger("huggingface_hub").handlers:
        handler.addFilter(_hide_credentials)


def _hide_credentials(record: logging.LogRecord) -> bool:
    record.msg = without_credentials(record.getMessage())
    record.args = None
    return True
