"""Error messages for failed calls to the Hugging Face Hub.

HF_ENDPOINT may hold a user name and a password, so they are removed from messages and from logs.
"""

import logging
import re

_USER_INFO = re.compile(r"(?<=://)[^/\s]*@")
_MAX_CAUSE_CHARS = 400
_ACCESS_STATUSES = (401, 403, 404)  # the Hub hides a private repository behind any of these


def strip_credentials(text: str) -> str:
    """Removes the user name and the password from each URL in a text."""
    return _USER_INFO.sub("", text)


def describe_hub_error(error: BaseException, machine: str) -> str:
    """Says what went wrong and what to do about it. `machine` is the one that made the call."""
    status = _http_status(error)
    while status is None and error.__cause__ is not None:
        error = error.__cause__
        status = _http_status(error)
    if status is None:
        one_line = " ".join(strip_credentials(str(error)).split())
        return one_line[:_MAX_CAUSE_CHARS] or type(error).__name__
    if status not in _ACCESS_STATUSES:
        return f"the Hub answered with status {status}; try again later"
    return (
        f"the Hub answered with status {status}. Check the name and the revision. "
        "If the repository is private or gated, set HF_TOKEN to a token that may read it, "
        f"or run `hf auth login`, on {machine}"
    )


def hide_credentials_in_logs() -> None:
    """Removes credentials from the log of huggingface_hub, which has the URL of each retried call.

    Call this after huggingface_hub has been imported, because the import adds its log handler.
    """
    for handler in logging.getLogger("huggingface_hub").handlers:
        handler.addFilter(_hide_credentials)


def _hide_credentials(record: logging.LogRecord) -> bool:
    record.msg = strip_credentials(record.getMessage())
    record.args = None
    return True


def _http_status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    return getattr(response, "status_code", None)
