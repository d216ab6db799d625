"""Input processing for encoder-decoder models, such as T5 and Whisper.

Cross-attention's KV is kept in the sequence's own KV blocks. So the prompt begins with one
placeholder (ENCODER_PLACEHOLDER_ID) for each row of encoder output that the decoder attends to,
and the decoder's own tokens follow. The encoder's input travels as a multimodal item.
"""

import hashlib
from array import array
from typing import Literal, Protocol

from baton.errors import InvalidRequestError
from baton.inputs import EncoderInput
from baton.messages import ENCODER_PLACEHOLDER_ID, MultiModalItem
from baton.request import Request
from orchestrator.inputs.limits import InputLimits, require_range
from orchestrator.inputs.parsed_input import ParsedInput, refuse_fields

_UNSUPPORTED_FIELDS = (
    "position_ids",
    "prompt_table",
    "adapter",
    "output.prompt_log_probs",
    "output.context_logits",
)


class Tokenize(Protocol):
    """A function that returns the token IDs of a request's prompt: `InputProcessor.tokenize`."""

    def __call__(self, request: Request, add_special_tokens: bool) -> list[int]: ...


class EncoderInputProcessor(Protocol):
    """The part of input processing that differs between kinds of encoder-decoder model."""

    def parse(self, request: Request, tokenize: Tokenize, limits: InputLimits) -> ParsedInput:
        """Validates the encoder's and the decoder's input, and returns them as one prompt."""


class TextEncoderInputProcessor:
    """The `EncoderInputProcessor` of a text-to-text model, such as T5.

    The request's prompt is the encoder's input. If `encoder_input` gives tokens or skips
    cross-attention, the prompt is the decoder's instead.
    """

    def __init__(self, decoder_start_id: int) -> None:
        self._decoder_start_id = decoder_start_id

    def parse(self, request: Request, tokenize: Tokenize, limits: InputLimits) -> ParsedInput:
        refuse_fields(request, "the model has no language adapters", "language")
        encoder_input = request.encoder_input or EncoderInput()
        if encoder_input.features is not None:
            raise InvalidRequestError(
                "encoder_input.features cannot be used: the model's encoder reads tokens"
            )
        encoder_ids = encoder_input.token_ids or []
        decoder_ids = [self._decoder_start_id]
        if encoder_input.token_ids is None and not encoder_input.skip_cross_attention:
            encoder_ids = tokenize(request, add_special_tokens=True)
        elif request.input_token_ids:
            decoder_ids = tokenize(request, add_special_tokens=False)
        elif request.prompt or request.messages:
            decoder_ids += tokenize(request, add_special_tokens=False)
        if not (encoder_ids or encoder_input.skip_cross_attention):
            raise InvalidRequestError("the encoder's input is empty")
        # The encoder reads all of its input, even if the decoder attends to few of its rows.
        if len(encoder_ids) >= limits.prompt_limit:
            raise InvalidRequestError(
                f"This model's maximum context length is {limits.prompt_limit} tokens, "
                f"and the encoder's input has {len(encoder_ids)}"
            )
        limits.check_vocabulary("the encoder's input", encoder_ids)
        return build_encoder_decoder_input(
            request,
            kind="tokens",
            data=array("i", encoder_ids).tobytes(),
            num_rows=len(encoder_ids),
            decoder_ids=decoder_ids,
        )


def build_encoder_decoder_input(
    request: Request,
    kind: Literal["tokens", "features"],
    data: bytes,
    num_rows: int,
    decoder_ids: list[int],
) -> ParsedInput:
    """Builds the prompt for an encoder input `data` whose output will have `num_rows` rows.

    Cross-attention does not depend on positions, so a masked row simply gets no placeholder.
    """
    refuse_fields(request, "the model has an encoder and a decoder", *_UNSUPPORTED_FIELDS)
    row_mask = _build_row_mask(request.encoder_input or EncoderInput(), num_rows)
    num_encoded = sum(row_mask)
    if not num_encoded:
        refuse_fields(
            request, "the decoder is to see nothing of the encoder", "output.encoder_output"
        )
        return ParsedInput(decoder_ids)
    digest = hashlib.blake2b(digest_size=16, person=kind.encode())
    for part in (request.cache_salt.encode(), row_mask, data):
        digest.update(len(part).to_bytes(8) + part)
    mm_item = MultiModalItem(
        kind=kind,
        data=data,
        digest=digest.digest(),
        prompt_ranges=((0, num_encoded),),
        row_mask=None if num_encoded == num_rows else row_mask,
    )
    prompt = [ENCODER_PLACEHOLDER_ID] * num_encoded + decoder_ids
    return ParsedInput(prompt, (mm_item,), num_encoded)


def _build_row_mask(encoder_input: EncoderInput, num_rows: int) -> bytes:
    """Returns a byte for each row of encoder output, which is 1 if the decoder attends to the row.

    With `skip_cross_attention` the mask is empty.
    """
    mask = encoder_input.cross_attention_mask
    if encoder_input.skip_cross_attention:
        if (mask, encoder_input.output_length, encoder_input.token_ids) != (None, None, None):
            raise InvalidRequestError(
                "skip_cross_attention cannot be combined with token_ids, output_length or a mask"
            )
        return b""
    require_range("encoder_input.output_length", encoder_input.output_length, 1, num_rows)
    length = encoder_input.output_length or num_rows
    if mask is None:
        return (b"\1" * length).ljust(num_rows, b"\0")
    if len(mask) != length:
        raise InvalidRequestError(
            f"cross_attention_mask has {len(mask)} entries for the encoder's {length} rows"
        )
    if not any(mask):
        raise InvalidRequestError("cross_attention_mask hides every row")
    return bytes(map(bool, mask)).ljust(num_rows, b"\0")
