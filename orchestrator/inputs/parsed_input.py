"""`ParsedInput`, and the check by which each kind of model refuses fields that it cannot use."""

import sys
from operator import attrgetter
from typing import NamedTuple

from baton.errors import InvalidRequestError
from baton.messages import MultiModalItem
from baton.request import Request

_DEFAULT_REQUEST = Request()


class ParsedInput(NamedTuple):
    """A request's input as token IDs and multimodal items, for any kind of model that generates."""

    prompt_token_ids: list[int]
    mm_items: tuple[MultiModalItem, ...] = ()
    num_encoder_tokens: int = 0  # how many leading positions stand for an encoder's output
    # The model itself may limit the output, as Whisper does.
    max_tokens: int = sys.maxsize
    allowed_token_masks: tuple[
        bytes, ...
    ] = ()  # token bitmasks by output position, as in LogitsRules


def refuse_fields(request: Request, reason: str, *names: str) -> None:
    """Refuses a request that sets any of these fields. A name may be dotted: `output.log_probs`."""
    for name in names:
        get_field = attrgetter(name)
        if get_field(request) != get_field(_DEFAULT_REQUEST):
            raise InvalidRequestError(f"{name} cannot be used: {reason}")
