"""Prompts and chat messages as token IDs."""

import json
from functools import partial
from typing import Any

from tokenizers import Tokenizer

from baton.errors import InvalidRequestError
from baton.request import Request
from orchestrator.inputs.chat.encoder import ChatEncoder
from orchestrator.inputs.chat.template import ChatTemplate
from orchestrator.outputs.detokenizer import TokenTexts
from orchestrator.outputs.parsers.tool_formats import TAGS

# up to here a text is tokenised though it cannot fit, so that /tokenize can count it
MAX_COUNTED_TOKENS = 1 << 18
_USUAL_CHARS_PER_TOKEN = 4
_PIECE_CHARS = 1 << 15
_TOKENS_PER_CUT = 16  # more than cutting a text in two adds to its tokens


class PromptTokenizer:
    """Wraps a transformers tokenizer. Any thread may call it."""

    def __init__(
        self,
        tokenizer: Any,
        chat_template: str | None,
        tool_call_format: str = "auto",
        reasoning_format: str = "auto",
    ) -> None:
        self.chat = ChatTemplate(tokenizer, chat_template, tool_call_format, reasoning_format)
        self.backend = _with_visible_tags(tokenizer.backend_tokenizer)
        self.backend.no_truncation()
        self.backend.no_padding()
        self.token_texts = TokenTexts(self.backend)
        self._chat_encoder = ChatEncoder(
            self.backend, self.chat.control_tokens, tokenizer.unk_token_id
        )
        self._longest_token = max(map(len, self.backend.get_vocab()))
        self._leading_ids, self._trailing_ids = added_ids(self.backend)

    def encode(
        self, request: Request, max_seq_len: int, add_special_tokens: bool = True
    ) -> list[int]:
        """The tokens of a request's prompt or chat. There may be more than `max_seq_len`, but far more are refused."""
        if request.prompt is None:
            self._check_length(_count_characters(request.messages or []), max_seq_len)
            # A chat template writes its own special tokens.
            return self._chat_encoder.encode(
                self.chat.render(request), partial(self._encode, max_seq_len=max_seq_len)
            )
        self._check_length(len(request.prompt), max_seq_len)
        token_ids = self._encode(self.backend, request.prompt, max_seq_len)
        return self._with_special_tokens(token_ids) if add_special_tokens else token_ids

    def _check_length(self, num_characters: int, max_seq_len: int) -> None:
        if num_characters > max_seq_len * self._longest_token:
            raise InvalidRequestError(
                f"This model's maximum context length is {max_seq_len} tokens, "
                f"which a prompt of {num_characters} characters cannot fit"
            )

    def _encode(self, tokenizer: Tokenizer, text: str, max_seq_len: int) -> list[int]:
        """Counts a huge text's tokens piece by piece first. Millions of them would hold the GIL for seconds."""
        limit = max(max_seq_len, MAX_COUNTED_TOKENS)
        if len(text) > limit * _USUAL_CHARS_PER_TOKEN:
            count = 0
            for start in range(0, len(text), _PIECE_CHARS):
                count += (
                    len(_encode_whole(tokenizer, text[start : start + _PIECE_CHARS]))
                    - _TOKENS_PER_CUT
                )
                if count > limit:
                    raise InvalidRequestError(
                        f"This model's maximum context length is {max_seq_len} tokens, "
                        f"and the prompt has more than {limit}"
                    )
        return _encode_whole(tokenizer, text)

    def _with_special_tokens(self, token_ids: list[int]) -> list[int]:
        """Adds the tokenizer's BOS and EOS, unless the text has them already."""
        leading = self._leading_ids
        trailing = self._trailing_ids
        if token_ids[: len(leading)] != leading:
            token_ids = leading + token_ids
        if token_ids[len(leading) :][-len(trailing) :] != trailing:
            token_ids = token_ids + trailing
        return token_ids


def _encode_whole(tokenizer: Tokenizer, text: str) -> list[int]:
    # the batch call releases the GIL
    return tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids


def _count_characters(messages: list[dict[str, Any]]) -> int:
    """Counts the contents that are strings, without checking the messages."""
    contents = (message.get("content") for message in messages)
    return sum(len(content) for content in contents if isinstance(content, str))


def added_ids(backend: Tokenizer) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before a text, and those that it puts after it."""
    sample = backend.encode("a")
    places = [at for at, is_added in enumerate(sample.special_tokens_mask) if not is_added]
    if not places:
        return sample.ids, []
    return sample.ids[: places[0]], sample.ids[places[-1] + 1 :]


def _with_visible_tags(backend: Tokenizer) -> Tokenizer:
    """Special tokens are left out of an answer's text, and some tokenizers count the tags of calls among them."""
    if not any(
        token.special and token.content in TAGS
        for token in backend.get_added_tokens_decoder().values()
    ):
        return backend
    description = json.loads(backend.to_str())
    for token in description["added_tokens"]:
        token["special"] &= token["content"] not in TAGS
    return Tokenizer.from_str(json.dumps(description))
