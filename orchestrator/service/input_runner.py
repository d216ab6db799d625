"""Runs the intake's work off the event loop."""

import sys
from collections.abc import Iterator, Sequence
from functools import partial

from baton.errors import InvalidRequestError
from baton.request import Request, RequestType
from orchestrator.dispatch.request_state import NewRequest
from orchestrator.inputs.call_limits import CallTotals, SharedWork, check_sequence_count
from orchestrator.inputs.input_processor import InputProcessor, check_salt
from orchestrator.inputs.memory_estimate import brought_bytes
from orchestrator.utils.thread_pools import (
    HUGE_BYTES,
    REQUEST_BYTES,
    SMALL_BYTES,
    in_adapter_lane,
    in_grammar_lane,
    in_lane,
    map_in_lane,
)

# What each costs, in bytes of text.
_MESSAGE_BYTES = 32
_TOKEN_BYTES = 4


class InputRunner:
    def __init__(
        self, input_processor: InputProcessor, max_prompt_tokens: int = sys.maxsize
    ) -> None:
        self._input_processor = input_processor
        self._max_prompt_tokens = max_prompt_tokens

    async def admit(self, requests: Sequence[Request]) -> list[NewRequest | Request]:
        """Validates all the requests of one call.

        It goes to the threads a slice at a time, so calls take turns, and a cancelled one costs nothing more.
        """
        check_sequence_count(requests)
        if len(requests) > 1:
            self._check_token_ids(requests)
        shared = SharedWork()
        totals = CallTotals(self._max_prompt_tokens)
        in_ebnf = [
            each for each in requests if each.guided_decoding and each.guided_decoding.grammar
        ]
        for request in {id(each.guided_decoding): each for each in in_ebnf}.values():
            await in_grammar_lane(partial(self._input_processor.prepare_grammar, request, shared))

        def admit_one(index: int) -> NewRequest | Request:
            try:
                return self._input_processor.admit(requests[index], shared, totals)
            except InvalidRequestError as error:
                if len(requests) > 1:
                    error.args = (
                        f"{error} (at index {index} of the call's {len(requests)} inputs)",
                    )
                raise

        entries = await map_in_lane(_size_of(requests), admit_one, range(len(requests)))
        guided = {
            new.grammar: new for new in entries if isinstance(new, NewRequest) and new.grammar
        }
        for new in guided.values():
            await in_grammar_lane(partial(self._input_processor.check_grammar, new))
        return entries

    def _check_token_ids(self, requests: Sequence[Request]) -> None:
        """Refuses a call whose token IDs alone pass the limit, before any of them is looked at."""
        totals = CallTotals(self._max_prompt_tokens)
        for request in requests:
            is_whole = (
                request.truncate_prompt_tokens is None
                and request.type is not RequestType.GENERATION_ONLY
            )
            totals.add(
                len(request.input_token_ids or ()) if is_whole else 0, log_probs=0, bulk_bytes={}
            )

    async def load_adapter(
        self, key: str | int, config: bytes, parts: list[bytes], cache_salt: str
    ) -> None:
        check_salt(cache_salt)
        await in_adapter_lane(
            lambda: self._input_processor.adapters.load(key, config, b"".join(parts), cache_salt)
        )

    async def tokenize(self, request: Request, add_special_tokens: bool) -> list[int]:
        return await in_lane(
            _size_of([request]),
            lambda: self._input_processor.shown_tokens(request, add_special_tokens),
        )

    async def detokenize(self, token_ids: list[int]) -> str:
        return await in_lane(
            _TOKEN_BYTES * len(token_ids), lambda: self._input_processor.detokenize(token_ids)
        )


def _size_of(requests: Sequence[Request]) -> int:
    """Counts only as far as the choice of a lane needs, because this runs on the event loop."""
    total = 0
    for size in (size for request in requests for size in _sizes_of_parts(request)):
        if (total := total + size) > HUGE_BYTES:
            break
    return total


def _sizes_of_parts(request: Request) -> Iterator[int]:
    yield (
        REQUEST_BYTES
        + len(request.prompt or "")
        + _TOKEN_BYTES * len(request.input_token_ids or ())
    )
    # a small file can be a large picture
    yield len(request.text_pair or "") + (SMALL_BYTES if request.images else 0)
    for message in request.messages or ():
        yield _MESSAGE_BYTES + sum(
            len(value) for value in message.values() if isinstance(value, str)
        )
        yield (
            SMALL_BYTES
            if "tool_calls" in message or isinstance(message.get("content"), list)
            else 0
        )
    for value in request.chat_template_kwargs.values():
        yield SMALL_BYTES if isinstance(value, list | dict) else _MESSAGE_BYTES + len(str(value))
    yield from map(len, request.bad_strings)
    yield _TOKEN_BYTES * (
        len(request.logit_bias) + len(request.bad_words) + len(request.embedding_bias or ())
    )
    yield from brought_bytes(request).values()
    yield SMALL_BYTES if request.tools or request.guided_decoding else 0
