"""Logs a front end's unexpected errors without their messages, which may quote a prompt."""

import logging
import traceback

from aiohttp.http import HttpProcessingError
from aiohttp.web import RequestPayloadError

log = logging.getLogger("baton")


def report_bug(where: str, error: BaseException) -> str:
    """Gives what the client is told."""
    log.error("%s failed with %s", where, _without_message(error))
    return f"internal error ({type(error).__name__}); the server's log has the details"


def _without_message(error: BaseException) -> str:
    return (
        f"{type(error).__name__} at\n{''.join(traceback.format_tb(error.__traceback__)).rstrip()}"
    )


def _censor(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    # the client's mistake, with the bytes around it
    if isinstance(error, HttpProcessingError | RequestPayloadError):
        return False
    if error:
        record.msg = f"{record.getMessage()}: {_without_message(error)}"
        record.args = ()
        record.exc_info = None
    return True


aiohttp_log = logging.getLogger("baton.aiohttp")
aiohttp_log.addFilter(_censor)
