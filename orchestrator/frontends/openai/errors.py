"""Gives each failure its HTTP status and OpenAI's shape."""

from typing import Any

from baton.errors import AccessError, InvalidRequestError, OverloadedError, UnavailableError
from orchestrator.frontends.bug_log import report_bug

OUT_OF_TRIES_CODE = "out_of_tries"


class HttpError(Exception):
    """A failure as the client will see it."""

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
    kind = (
        "server_error"
        if status >= 500
        else "rate_limit_error"
        if status == 429
        else "invalid_request_error"
    )
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def as_http_error(route: str, error: Exception) -> HttpError:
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
            # Without this header, OpenAI's clients send a request again after any 5xx, and it kills more workers.
            return HttpError(503, str(error), OUT_OF_TRIES_CODE, {"x-should-retry": "false"})
        case UnavailableError():
            return HttpError(503, str(error))
    return HttpError(500, report_bug(route, error))
