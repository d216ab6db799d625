"""Every error that Baton raises on purpose. The message names the cause."""


class BatonError(Exception):
    """The base of the errors below."""


class ConfigError(BatonError, ValueError):
    """The cluster cannot start as configured: a bad key, an unknown model, a port in use, too little memory."""


class InvalidRequestError(BatonError, ValueError):
    """The request is wrong, and sending it again will not help."""


class OverloadedError(BatonError):
    """The cluster already holds `max_queue_size` requests. Try again later."""


class UnavailableError(BatonError):
    """The server cannot be reached, or a worker that the request needs has failed."""
