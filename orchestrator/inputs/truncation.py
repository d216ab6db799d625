"""`truncate_prompt_tokens`, as in vLLM: a prompt that is too long loses its beginning.

Encoder-only models truncate differently, in pooling.py.
"""

from collections.abc import Sequence

from baton.errors import InvalidRequestError
from baton.request import Request
from orchestrator.inputs.limits import InputLimits
from orchestrator.inputs.parsed_input import refuse_fields

# The whole text is tokenised before it is cut, which takes over 100 times its size in memory.
MAX_UNTRUNCATED_CHARS = 2 << 20
_CHARS_PER_POSITION = 8  # raises that limit for a model with a very long context
_POSITIONAL_FIELDS = ("images", "position_ids", "prompt_table")


def count_tokens_to_keep(request: Request, limits: InputLimits) -> int:
    """Validates `truncate_prompt_tokens`, and returns the most tokens that the prompt may keep.

    -1 means as many as fit in the context together with `max_tokens`.
    """
    refuse_fields(request, "truncate_prompt_tokens would misplace them", *_POSITIONAL_FIELDS)
    num_chars = len(request.prompt or str(request.messages))
    max_chars = max(MAX_UNTRUNCATED_CHARS, _CHARS_PER_POSITION * limits.prompt_limit)
    if num_chars > max_chars:
        raise InvalidRequestError(
            f"truncate_prompt_tokens can shorten a prompt of up to {max_chars} characters, "
            f"and this one has {num_chars}: send less of it"
        )
    requested = request.truncate_prompt_tokens
    if requested == -1:
        max_prompt_tokens = limits.max_seq_len - (request.max_tokens or 1)
        if max_prompt_tokens < 1:
            raise InvalidRequestError(
                "truncate_prompt_tokens is -1, but max_tokens leaves no room for a prompt in "
                f"{limits.max_seq_len} tokens: lower max_tokens"
            )
        return min(max_prompt_tokens, limits.prompt_limit - 1)
    if requested is None or requested < 1:
        raise InvalidRequestError(
            f"truncate_prompt_tokens must be at least 1, or -1 for all that fit, not {requested}"
        )
    return requested


def truncate_prompt(token_ids: list[int], count: int, special_ids: Sequence[int]) -> list[int]:
    """Cuts a prompt to `count` tokens: its leading special tokens, such as BOS, and then its end.

    `special_ids` are those that the tokenizer adds to an empty text. At least one token of the end
    is kept.
    """
    if len(token_ids) <= count:
        return token_ids
    leading = []
    for special_id, token_id in zip(special_ids, token_ids[: count - 1], strict=False):
        if token_id != special_id:
            break
        leading.append(token_id)
    return leading + token_ids[len(leading) - count :]
