"""Every error that Baton raises on purpose. The message names the cause."""


class BatonError(Exception):
    """The base of the errors below."""


class ConfigError(BatonError, ValueError):
    """The cluster cannot start as configured: a bad key, an unknown model, a port in use, too little memory."""


class InvalidRequestError(BatonError, ValueError):
    """The request is wrong, and sending it again will not help."""


class AccessError(BatonError):
    """The API key is missing or wrong, or the server has none and so takes no administration."""


class OverloadedError(BatonError):
    """The cluster already holds as much as it may. Try again later."""


class UnavailableError(BatonError):
    """The server cannot be reached, is draining, or has no worker that can finish the request.

    `should_retry` is false for a request that has used up `max_request_tries`. It may be what kills the workers.
    """

    def __init__(self, *arguments: object, should_retry: bool = True) -> None:
        super().__init__(*arguments)
        self.should_retry = should_retry
