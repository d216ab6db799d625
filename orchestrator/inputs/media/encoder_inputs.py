"""Lays out the prompt of an encoder-decoder model: a place for each row that the decoder sees, then its own tokens."""

import hashlib
from array import array
from collections.abc import Callable
from typing import Literal, Protocol

from baton.errors import InvalidRequestError
from baton.inputs import EncoderInput
from baton.messages import ENCODED_ID, MultiModalItem
from baton.request import Request
from orchestrator.inputs.limits import InputLimits, require_range
from orchestrator.inputs.parsed_input import ParsedInput, refuse_fields

Tokenize = Callable[[Request, bool], list[int]]  # with special tokens, or without

_NOT_TAKEN = (
    "position_ids",
    "prompt_table",
    "adapter",
    "output.prompt_log_probs",
    "output.context_logits",
)


class EncoderInputProcessor(Protocol):
    def read(self, request: Request, tokenize: Tokenize, limits: InputLimits) -> ParsedInput: ...


class TextEncoderInputProcessor:
    def __init__(self, start_id: int) -> None:
        self._start_id = start_id

    def read(self, request: Request, tokenize: Tokenize, limits: InputLimits) -> ParsedInput:
        refuse_fields(request, "the model has no language adapters", "language")
        given = request.encoder_input or EncoderInput()
        if given.features is not None:
            raise InvalidRequestError(
                "encoder_input.features cannot be used: the model's encoder reads tokens"
            )
        source = given.token_ids
        own = [self._start_id]
        if source is None and not given.skip_cross_attention:
            source = tokenize(request, True)
        elif request.input_token_ids:
            own = tokenize(request, False)
        elif request.prompt or request.messages:
            own += tokenize(request, False)
        if not (source or given.skip_cross_attention):
            raise InvalidRequestError("the encoder's input is empty")
        # even if few rows are seen, the encoder reads them all
        if len(source := source or []) >= limits.prompt_limit:
            raise InvalidRequestError(
                f"This model's maximum context length is {limits.prompt_limit} tokens, "
                f"and the encoder's input has {len(source)}"
            )
        limits.check_vocabulary("the encoder's input", source)
        return lay_out(request, "tokens", array("i", source).tobytes(), len(source), own)


def lay_out(
    request: Request,
    kind: Literal["tokens", "features"],
    data: bytes,
    num_rows: int,
    own: list[int],
) -> ParsedInput:
    """Cross-attention knows no positions, so a row that is masked is simply given no place."""
    refuse_fields(request, "the model has an encoder and a decoder", *_NOT_TAKEN)
    kept = _kept_rows(request.encoder_input or EncoderInput(), num_rows)
    if not (length := sum(kept)):
        refuse_fields(
            request, "the decoder is to see nothing of the encoder", "output.encoder_output"
        )
        return ParsedInput(own)
    digest = hashlib.blake2b(digest_size=16, person=kind.encode())
    for part in (request.cache_salt.encode(), kept, data):
        digest.update(len(part).to_bytes(8) + part)
    mm_item = MultiModalItem(
        kind, data, digest.digest(), ((0, length),), None if length == num_rows else kept
    )
    return ParsedInput([ENCODED_ID] * length + own, (mm_item,), length)


def _kept_rows(given: EncoderInput, num_rows: int) -> bytes:
    mask = given.cross_attention_mask
    if given.skip_cross_attention:
        if (mask, given.output_length, given.token_ids) != (None, None, None):
            raise InvalidRequestError(
                "skip_cross_attention cannot be combined with token_ids, output_length or a mask"
            )
        return b""
    require_range("encoder_input.output_length", given.output_length, 1, num_rows)
    length = given.output_length or num_rows
    if mask is None:
        return (b"\1" * length).ljust(num_rows, b"\0")
    if len(mask) != length:
        raise InvalidRequestError(
            f"cross_attention_mask has {len(mask)} entries for the encoder's {length} rows"
        )
    if not any(mask):
        raise InvalidRequestError("cross_attention_mask hides every row")
    return bytes(map(bool, mask)).ljust(num_rows, b"\0")
