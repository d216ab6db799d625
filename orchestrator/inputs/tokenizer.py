"""Tokenises a request's text prompt or chat messages."""

import json
from functools import partial
from typing import Any

from tokenizers import Tokenizer

from baton.errors import InvalidRequestError
from baton.request import Request
from orchestrator.inputs.chat.encoder import ChatEncoder
from orchestrator.inputs.chat.template import ChatTemplate
from orchestrator.outputs.detokenizer import TokenTexts
from orchestrator.outputs.parsers.tool_formats import OUTPUT_TAGS

# Up to this length a text is tokenised even if it cannot fit, so that /tokenize can count it.
MAX_COUNTED_TOKENS = 1 << 18
_USUAL_CHARS_PER_TOKEN = 4
_SLICE_CHARS = 1 << 15  # a huge text is counted in slices of this length
_TOKENS_PER_CUT = 16  # more than the extra tokens that come of cutting a text in two


class PromptTokenizer:
    """The model's tokenizer and chat template, made from a transformers tokenizer. Thread-safe.

    `backend` is the underlying tokenizer of the `tokenizers` library.
    """

    def __init__(
        self,
        tokenizer: Any,
        chat_template: str | None,
        tool_call_format: str = "auto",
        reasoning_format: str = "auto",
    ) -> None:
        self.chat = ChatTemplate(tokenizer, chat_template, tool_call_format, reasoning_format)
        self.backend = _make_tags_visible(tokenizer.backend_tokenizer)
        self.backend.no_truncation()
        self.backend.no_padding()
        self.token_texts = TokenTexts(self.backend)
        self._chat_encoder = ChatEncoder(
            self.backend, self.chat.control_tokens, tokenizer.unk_token_id
        )
        self._max_token_chars = max(map(len, self.backend.get_vocab()))
        self._leading_ids, self._trailing_ids = find_added_ids(self.backend)

    def encode(
        self, request: Request, max_seq_len: int, add_special_tokens: bool = True
    ) -> list[int]:
        """Returns the token IDs of a request's prompt or chat.

        There may be more than `max_seq_len`, which the caller must check. Only a text that is far
        too long is refused here, to save the work of tokenising it.
        """
        if request.prompt is None:
            self._check_length(_count_characters(request.messages or []), max_seq_len)
            encode_text = partial(self._encode, max_seq_len=max_seq_len)
            # A chat template writes its own special tokens, so none are added.
            return self._chat_encoder.encode(self.chat.render(request), encode_text)
        self._check_length(len(request.prompt), max_seq_len)
        token_ids = self._encode(self.backend, request.prompt, max_seq_len)
        return self._add_special_tokens(token_ids) if add_special_tokens else token_ids

    def _check_length(self, num_characters: int, max_seq_len: int) -> None:
        """Refuses a text that would not fit even if every token were the vocabulary's longest."""
        if num_characters > max_seq_len * self._max_token_chars:
            raise InvalidRequestError(
                f"This model's maximum context length is {max_seq_len} tokens, "
                f"which a prompt of {num_characters} characters cannot fit"
            )

    def _encode(self, tokenizer: Tokenizer, text: str, max_seq_len: int) -> list[int]:
        """Tokenises a text without special tokens.

        A huge text is first counted slice by slice, and refused as soon as the count is too high,
        because a list of millions of tokens would hold the GIL for seconds.
        """
        max_tokens = max(max_seq_len, MAX_COUNTED_TOKENS)
        if len(text) > max_tokens * _USUAL_CHARS_PER_TOKEN:
            num_tokens = 0  # a lower bound
            for start in range(0, len(text), _SLICE_CHARS):
                slice_ids = _encode_whole(tokenizer, text[start : start + _SLICE_CHARS])
                num_tokens += len(slice_ids) - _TOKENS_PER_CUT
                if num_tokens > max_tokens:
                    raise InvalidRequestError(
                        f"This model's maximum context length is {max_seq_len} tokens, "
                        f"and the prompt has more than {max_tokens}"
                    )
        return _encode_whole(tokenizer, text)

    def _add_special_tokens(self, token_ids: list[int]) -> list[int]:
        """Adds the tokenizer's BOS and EOS, unless the text has them already."""
        leading = self._leading_ids
        trailing = self._trailing_ids
        if token_ids[: len(leading)] != leading:
            token_ids = leading + token_ids
        if token_ids[len(leading) :][-len(trailing) :] != trailing:
            token_ids = token_ids + trailing
        return token_ids


def find_added_ids(backend: Tokenizer) -> tuple[list[int], list[int]]:
    """Returns the special tokens that the tokenizer puts before a text, and those after it."""
    sample = backend.encode("a")
    text_positions = [
        position for position, is_added in enumerate(sample.special_tokens_mask) if not is_added
    ]
    if not text_positions:
        return sample.ids, []
    return sample.ids[: text_positions[0]], sample.ids[text_positions[-1] + 1 :]


def _encode_whole(tokenizer: Tokenizer, text: str) -> list[int]:
    """Tokenises a text in one go. It uses the batch call, which alone releases the GIL."""
    return tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids


def _count_characters(messages: list[dict[str, Any]]) -> int:
    """Counts the characters of the contents that are strings, without validating the messages."""
    contents = (message.get("content") for message in messages)
    return sum(len(content) for content in contents if isinstance(content, str))


def _make_tags_visible(backend: Tokenizer) -> Tokenizer:
    """Returns a tokenizer in which the tags that the output parsers look for are not special.

    Special tokens are left out of the output text, and some tokenizers mark tool-call tags so.
    """
    added_tokens = backend.get_added_tokens_decoder().values()
    if not any(token.special and token.content in OUTPUT_TAGS for token in added_tokens):
        return backend
    description = json.loads(backend.to_str())
    for token in description["added_tokens"]:
        if token["content"] in OUTPUT_TAGS:
            token["special"] = False
    return Tokenizer.from_str(json.dumps(description))
