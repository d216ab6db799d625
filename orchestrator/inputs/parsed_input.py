"""What a request's input has become, whatever kind of model reads it."""

import sys
from operator import attrgetter
from typing import NamedTuple

from baton.errors import InvalidRequestError
from baton.messages import MultiModalItem
from baton.request import Request

_BLANK = Request()


class ParsedInput(NamedTuple):
    prompt: list[int]
    media: tuple[MultiModalItem, ...] = ()
    num_encoded: int = 0
    # What the model itself asks of its answers:
    max_tokens: int = sys.maxsize
    allowed: tuple[bytes, ...] = ()  # as in Rules


def refuse_fields(request: Request, reason: str, *names: str) -> None:
    """A name may be dotted."""
    for name in names:
        if (get := attrgetter(name))(request) != get(_BLANK):
            raise InvalidRequestError(f"{name} cannot be used: {reason}")
