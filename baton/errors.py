"""The exceptions that Baton raises on purpose. Each message names the cause."""


class BatonError(Exception):
    """The base class of Baton's exceptions."""


class ConfigError(BatonError, ValueError):
    """A cluster cannot start as configured, or a client has an unusable key, CA file or proxy.

    Typical causes are a bad setting, an unknown model, a port in use and too little memory.
    """


class InvalidRequestError(BatonError, ValueError):
    """The request is wrong, and sending it again will not help."""


class AccessError(BatonError):
    """The API key is missing or wrong, or the server has none and so refuses administration."""


class OverloadedError(BatonError):
    """The queue is full, or this client has left too many responses unread. Try again later."""


class UnavailableError(BatonError):
    """The server cannot be reached, is draining, or has no worker that can finish the request.

    `should_retry` is false for a request that has used up `max_request_tries`, because that request
    may be what kills the workers.
    """

    def __init__(self, *arguments: object, should_retry: bool = True) -> None:
        super().__init__(*arguments)
        self.should_retry = should_retry
