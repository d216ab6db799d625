"""How a check fails: `require`, and the error that it raises."""


class ViolationError(Exception):
    """Baton has broken one of its promises."""


def require(condition: object, message: str, *details: object) -> None:
    """Raises ViolationError unless the condition holds. Only then is the message formatted."""
    if not condition:
        raise ViolationError(message.format(*details))
