"""Runs the input processor on thread pools, so that tokenising never blocks the event loop."""

import sys
from collections.abc import Iterator, Sequence
from functools import partial

from baton.errors import InvalidRequestError
from baton.request import Request, RequestType
from orchestrator.dispatch.request_state import NewRequest
from orchestrator.inputs.call_limits import CallTotals, SharedWork, check_sequence_count
from orchestrator.inputs.input_processor import InputProcessor, check_salt
from orchestrator.inputs.memory_estimate import count_attached_bytes
from orchestrator.utils.thread_pools import (
    HUGE_BYTES,
    REQUEST_OVERHEAD_BYTES,
    SMALL_BYTES,
    map_in_pool,
    run_in_adapter_pool,
    run_in_grammar_pool,
    run_in_pool,
)

# Work is measured in bytes of text. A message and a token ID each cost as much as this many.
_MESSAGE_BYTES = 32
_TOKEN_BYTES = 4


class InputRunner:
    """The InputProcessor's methods as coroutines.

    A call's size decides its thread pool, so that small calls never wait for large ones.
    """

    def __init__(
        self, input_processor: InputProcessor, max_prompt_tokens: int = sys.maxsize
    ) -> None:
        self._input_processor = input_processor
        self._max_prompt_tokens = max_prompt_tokens

    async def process_call(self, requests: Sequence[Request]) -> list[NewRequest | Request]:
        """Validates and tokenises all the requests of one call, or raises InvalidRequestError.

        The work goes to the threads a slice at a time, so calls take turns, and a cancelled one
        costs nothing more. Each distinct grammar is handled once, on the grammars' own pool.
        """
        check_sequence_count(requests)
        if len(requests) > 1:
            self._check_token_ids(requests)
        shared = SharedWork()
        totals = CallTotals(self._max_prompt_tokens)
        by_ebnf = {
            id(request.guided_decoding): request
            for request in requests
            if request.guided_decoding and request.guided_decoding.grammar
        }
        for request in by_ebnf.values():
            await run_in_grammar_pool(
                partial(self._input_processor.prepare_grammar, request, shared)
            )

        def process_one(index: int) -> NewRequest | Request:
            try:
                return self._input_processor.process_request(requests[index], shared, totals)
            except InvalidRequestError as error:
                if len(requests) > 1:
                    message = f"{error} (at index {index} of the call's {len(requests)} inputs)"
                    error.args = (message,)
                raise

        entries = await map_in_pool(_estimate_work(requests), process_one, range(len(requests)))
        by_grammar = {
            new.grammar: new for new in entries if isinstance(new, NewRequest) and new.grammar
        }
        for new in by_grammar.values():
            await run_in_grammar_pool(partial(self._input_processor.check_grammar, new))
        return entries

    async def load_adapter(
        self, key: str | int, config: bytes, parts: list[bytes], cache_salt: str
    ) -> None:
        """Registers an adapter that a client has uploaded. `parts` are its weights, in order."""
        check_salt(cache_salt)
        await run_in_adapter_pool(
            lambda: self._input_processor.adapters.load(key, config, b"".join(parts), cache_salt)
        )

    async def tokenize(self, request: Request, add_special_tokens: bool) -> list[int]:
        return await run_in_pool(
            _estimate_work([request]),
            lambda: self._input_processor.tokenize_with_images(request, add_special_tokens),
        )

    async def detokenize(self, token_ids: list[int]) -> str:
        return await run_in_pool(
            _TOKEN_BYTES * len(token_ids), lambda: self._input_processor.detokenize(token_ids)
        )

    def _check_token_ids(self, requests: Sequence[Request]) -> None:
        """Refuses a call whose token IDs alone pass the limit, before any of them is looked at."""
        totals = CallTotals(self._max_prompt_tokens)
        for request in requests:
            counts_in_full = (
                request.truncate_prompt_tokens is None
                and request.type is not RequestType.GENERATION_ONLY
            )
            num_tokens = len(request.input_token_ids or ()) if counts_in_full else 0
            totals.add(num_tokens, num_log_probs=0, bulk_bytes={})


def _estimate_work(requests: Sequence[Request]) -> int:
    """Estimates the work of processing a call, in bytes of text.

    This runs on the event loop, so it stops counting once the choice of a thread pool is clear.
    """
    total = 0
    for request in requests:
        for size in _estimate_parts(request):
            total += size
            if total > HUGE_BYTES:
                return total
    return total


def _estimate_parts(request: Request) -> Iterator[int]:
    """Yields the work on each part of a request.

    A part whose cost is hard to tell counts as SMALL_BYTES, which keeps it off the small calls'
    pool. A small file can be a large image, for example.
    """
    yield REQUEST_OVERHEAD_BYTES + len(request.prompt or "") + len(request.text_pair or "")
    yield _TOKEN_BYTES * len(request.input_token_ids or ())
    if request.images:
        yield SMALL_BYTES
    for message in request.messages or ():
        text_length = sum(len(value) for value in message.values() if isinstance(value, str))
        yield _MESSAGE_BYTES + text_length
        if "tool_calls" in message or isinstance(message.get("content"), list):
            yield SMALL_BYTES
    for value in request.chat_template_kwargs.values():
        yield SMALL_BYTES if isinstance(value, list | dict) else _MESSAGE_BYTES + len(str(value))
    yield from map(len, request.bad_strings)
    num_biases = len(request.logit_bias) + len(request.embedding_bias or ())
    yield _TOKEN_BYTES * (num_biases + len(request.bad_words))
    yield from count_attached_bytes(request).values()
    if request.tools or request.guided_decoding:
        yield SMALL_BYTES
