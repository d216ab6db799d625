"""How a check fails."""


class ViolationError(Exception):
    """Baton has broken one of its promises."""


def require(condition: object, message: str, *details: object) -> None:
    """The details are formatted only if it fails."""
    if not condition:
        raise ViolationError(message.format(*details))
