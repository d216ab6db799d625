"""`truncate_prompt_tokens`, as in vLLM: a prompt that is too long loses its beginning."""

from collections.abc import Sequence
from itertools import takewhile

from baton.errors import InvalidRequestError
from baton.request import Request
from orchestrator.inputs.limits import InputLimits
from orchestrator.inputs.parsed_input import refuse_fields

# it is all tokenised, which takes over 100 times its size in memory
MAX_UNTRUNCATED_CHARS = 2 << 20
_CHARS_PER_POSITION = 8  # a model with a very long context may be sent more


def tokens_to_keep(request: Request, limits: InputLimits) -> int:
    """Validates the request's `truncate_prompt_tokens`, and works out what -1 means for it."""
    refuse_fields(
        request,
        "truncate_prompt_tokens would misplace them",
        "images",
        "position_ids",
        "prompt_table",
    )
    num_chars = len(request.prompt or str(request.messages))
    max_chars = max(MAX_UNTRUNCATED_CHARS, _CHARS_PER_POSITION * limits.prompt_limit)
    if num_chars > max_chars:
        raise InvalidRequestError(
            f"truncate_prompt_tokens can shorten a prompt of up to {max_chars} characters, and this one has "
            f"{num_chars}: send less of it"
        )
    asked = request.truncate_prompt_tokens
    if asked == -1:
        room = limits.max_seq_len - (request.max_tokens or 1)
        if room < 1:
            raise InvalidRequestError(
                f"truncate_prompt_tokens is -1, but max_tokens leaves no room for a prompt in {limits.max_seq_len} "
                "tokens: lower max_tokens"
            )
        return min(room, limits.prompt_limit - 1)
    if asked is None or asked < 1:
        raise InvalidRequestError(
            f"truncate_prompt_tokens must be at least 1, or -1 for all that fit, not {asked}"
        )
    return asked


def truncated(token_ids: list[int], count: int, special_ids: Sequence[int]) -> list[int]:
    """The last `count` tokens, except that a BOS token stays in front.

    `special_ids` are those that the tokenizer adds to an empty text.
    """
    if len(token_ids) <= count:
        return token_ids
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(special_ids, token_ids, strict=False))
    leading = [token_id for token_id, _ in shared][: count - 1]
    return leading + token_ids[len(leading) - count :]
