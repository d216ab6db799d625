"""Logs a front end's unexpected exceptions without their messages, which may quote a prompt."""

import logging
import traceback

from aiohttp.http import HttpProcessingError
from aiohttp.web import RequestPayloadError

log = logging.getLogger("baton")


def report_bug(where: str, error: BaseException) -> str:
    """Logs the exception's type and traceback, and returns the message for the client."""
    log.error("%s failed with %s", where, _format_without_message(error))
    return f"internal error ({type(error).__name__}); the server's log has the details"


def _format_without_message(error: BaseException) -> str:
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    return f"{type(error).__name__} at\n{frames}"


def _redact_record(record: logging.LogRecord) -> bool:
    """Strips the exception's message from a log record. Returns False to drop the record."""
    error = record.exc_info[1] if record.exc_info else None
    # A malformed request is the client's mistake, and these errors quote the bytes around it.
    if isinstance(error, HttpProcessingError | RequestPayloadError):
        return False
    if error:
        record.msg = f"{record.getMessage()}: {_format_without_message(error)}"
        record.args = ()
        record.exc_info = None
    return True


# The HTTP server gives aiohttp this logger in place of aiohttp's own.
aiohttp_log = logging.getLogger("baton.aiohttp")
aiohttp_log.addFilter(_redact_record)
