"""Converts exceptions to HTTP statuses and OpenAI's error bodies."""

from typing import Any

from baton.errors import AccessError, InvalidRequestError, OverloadedError, UnavailableError
from orchestrator.frontends.bug_log import report_bug

# This is the error code of a request that has failed all of its `max_request_tries` attempts.
OUT_OF_TRIES_CODE = "out_of_tries"


class HttpError(Exception):
    """An error as the client will see it: a status, a JSON body and any extra headers."""

    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.body = error_body(status, message, code)
        self.headers = headers


def error_body(status: int, message: str, code: str | None = None) -> dict[str, Any]:
    """Returns OpenAI's JSON for an error. Its `type` follows from the status."""
    if status >= 500:
        error_type = "server_error"
    elif status == 429:
        error_type = "rate_limit_error"
    else:
        error_type = "invalid_request_error"
    return {"error": {"message": message, "type": error_type, "param": None, "code": code}}


def as_http_error(route: str, error: Exception) -> HttpError:
    """Converts any exception. An unexpected one is logged as a bug of `route`, and gives a 500."""
    match error:
        case HttpError():
            return error
        case InvalidRequestError():
            is_too_long = "maximum context length" in str(error)
            return HttpError(400, str(error), "context_length_exceeded" if is_too_long else None)
        case AccessError():
            return HttpError(401, str(error), "invalid_api_key", {"WWW-Authenticate": "Bearer"})
        case OverloadedError():
            return HttpError(429, str(error), headers={"Retry-After": "1"})
        case UnavailableError(should_retry=False):
            # Without this header, OpenAI's clients retry after any 5xx, and a request that crashes
            # workers would crash more of them.
            return HttpError(503, str(error), OUT_OF_TRIES_CODE, {"x-should-retry": "false"})
        case UnavailableError():
            return HttpError(503, str(error))
    return HttpError(500, report_bug(route, error))
